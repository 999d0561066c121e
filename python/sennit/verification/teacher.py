"""A small Llama with random weights, which stands in for the teacher of a job that distils."""

import json
from pathlib import Path

import numpy as np

from sennit._core import SafetensorsWriter
from sennit.hf.folder import SETTINGS
from sennit.hf.names import counterparts
from sennit.hf.settings import write_settings
from sennit.hf.tensors import WEIGHTS
from sennit.models.llama import Llama
from sennit.models.shape import complete_shape

_HEAD_DIM = 128  # one of FP8's blocks


def write_teacher(folder: Path, vocab: int, tensor_ranks: int, random: np.random.Generator) -> None:
    width = _HEAD_DIM * tensor_ranks
    sizes = {"layers": 2, "hidden": width, "heads": tensor_ranks, "ffn": width, "vocab": vocab}
    shape = complete_shape(sizes | {"max_positions": 1}, gated=True)
    shapes = {name: parameter.shape for name, parameter in Llama(shape).parameters().items()}
    dims = {name: tensor.dims for name, tensor in counterparts("llama", shapes).items()}
    folder.mkdir(exist_ok=True)
    (folder / SETTINGS).write_text(json.dumps(write_settings("llama", shape, {}, "float32", {})))
    writer = SafetensorsWriter(str(folder / WEIGHTS), list(dims.items()), "float32", {})
    for each in dims.values():
        is_gain = len(each) == 1
        writer.write((is_gain + random.normal(0, width**-0.5, each)).astype(np.float32))
    writer.close()
