"""A published model: its settings, and its weights, read a box at a time."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sennit._core import Refusal, SafetensorsFile
from sennit.files import read_json
from sennit.hf.hub import download
from sennit.hf.names import Counterpart, counterparts

_WEIGHTS = "model.safetensors"
# Tensors that published files hold, and that are no parameters.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


def find_folder(name: str, key: str, with_weights: bool) -> Path:
    """`name` is a folder, or a hub name, which is downloaded."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or Path(name).exists():
        raise Refusal(f"{key}: {name} is not a folder")
    patterns = ["*.json", "*.jinja", *(["model*.safetensors"] if with_weights else [])]
    return download(name, patterns, f"{key}: '{name}' is not a folder")


def carried_files(folder: Path) -> dict[str, bytes]:
    """Without its generation settings, a chat model may not know the token that ends its turn."""
    file = folder / "generation_config.json"
    if not file.exists():
        return {}
    return {file.name: (json.dumps(read_json(file), indent=2) + "\n").encode()}


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{_WEIGHTS}.index.json"
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if not index.exists():
        raise Refusal(f"{folder} has no {_WEIGHTS}; weights in other formats are not read")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise Refusal(f"{index} has no weight_map from tensors to files")
    return [folder / each for each in sorted(set(files.values()))]


class PretrainedWeights:
    """Refuses a folder that does not hold exactly the parameters of `shapes`."""

    def __init__(self, folder: Path, family: str, shapes: Mapping[str, Sequence[int]]) -> None:
        # A file saved from the bare model, without its head, lacks the first part of each name.
        stored: dict[str, tuple[SafetensorsFile, str, list[int]]] = {}
        for path in _weight_files(folder):
            file = SafetensorsFile(str(path))
            stored |= {_bare(name): (file, name, dims) for name, dims in file.shapes.items()}

        self._sources: dict[str, tuple[SafetensorsFile, str, Counterpart]] = {}
        for name, tensor in counterparts(family, shapes).items():
            if _bare(name) not in stored:
                raise Refusal(f"{folder} has no tensor {name}, which the model needs")
            file, stored_name, dims = stored.pop(_bare(name))
            if dims != tensor.dims:
                raise Refusal(f"{folder}: {name} is {dims}, but the model needs {tensor.dims}")
            self._sources |= dict.fromkeys(tensor.parts, (file, stored_name, tensor))
        if head := stored.pop("lm_head.weight", None):  # a tied head may be stored all the same
            self._check_tied(folder, *head)
        if extra := [name for name in stored if not name.endswith(_BUFFERS)]:
            raise Refusal(f"{folder} has the tensor {extra[0]}, for which the model has no place")

    def _check_tied(self, folder: Path, file: SafetensorsFile, name: str, dims: list[int]) -> None:
        """A head that has learned by itself differs in every row, so a few tell."""
        embedding, (_, _, tensor) = next(iter(self._sources.items()))
        box = (0, min(tensor.dims[0], 16)), (0, tensor.dims[1])
        if dims != tensor.dims or (file.read(name, *box) != self.read(embedding, *box)).any():
            raise Refusal(
                f"{folder}: {name} differs from the embedding, to which it is to be tied; set "
                "model.tie_embeddings=false"
            )

    def read(self, name: str, rows: tuple[int, int], cols: tuple[int, int]) -> NDArray[np.float32]:
        file, stored_name, tensor = self._sources[name]
        if tensor.transposed:
            rows, cols = cols, rows
        start = tensor.start_of(name)
        values = file.read(stored_name, rows, (start + cols[0], start + cols[1]))
        return values.T if tensor.transposed else values


def _bare(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")
