"""`sennit export`."""

import json
from pathlib import Path

import numpy as np

from sennit._core import Checkpoint, Error, Refusal, SafetensorsWriter
from sennit.description import Description
from sennit.hf.names import Counterpart, counterparts
from sennit.hf.settings import write_settings
from sennit.models.families import FAMILIES

_BAND_ELEMENTS = 1 << 24


def export(run: str, folder: Path, dtype: str | None) -> str:
    """Writes a checkpoint's weights as a Hugging Face folder, and says what it did."""
    checkpoint = Checkpoint(run)
    described = Description.from_json(checkpoint.model)
    dtype = dtype or {"fp32": "float32", "bf16": "bfloat16"}[checkpoint.precision]
    family, shape = described.family or "", described.shape
    files = checkpoint.attachments
    if family in FAMILIES and shape is not None:
        settings = write_settings(family, shape, dtype, described.token_ids)
        files["config.json"] = (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make the folder {folder}: {error.strerror}") from None
    earlier = _earlier_export(folder)

    tensors = counterparts(family, checkpoint.shapes)
    shapes = [(name, tensor.dims) for name, tensor in tensors.items()]
    metadata = {"format": "pt", "exported_by": "sennit", "beside": json.dumps(sorted(files))}
    writer = SafetensorsWriter(str(folder / "model.safetensors"), shapes, dtype, metadata)
    for tensor in tensors.values():
        _copy(checkpoint, tensor, writer)
    writer.close()
    try:
        for file in folder.iterdir():
            if file.name in earlier and file.name not in files:
                file.unlink()
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None

    done = f"exported step {checkpoint.step} to {folder}, in {dtype}"
    if "config.json" not in files:
        return f"{done}; transformers has no such model, so these are the weights alone"
    return done


def _earlier_export(folder: Path) -> list[str]:
    """The files that one wrote beside its weights. A model from elsewhere is never replaced."""
    if not (folder / "model.safetensors").exists() and not (folder / "config.json").exists():
        return []
    try:
        with (folder / "model.safetensors").open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 1 << 26))
        metadata = json.loads(header)["__metadata__"]
        if metadata["exported_by"] == "sennit":
            return list(json.loads(metadata["beside"]))
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise Refusal(f"{folder} holds a model that Sennit did not export; choose another folder")


def _copy(checkpoint: Checkpoint, tensor: Counterpart, writer: SafetensorsWriter) -> None:
    """Streams a tensor in bands of its rows, so that no large one is ever whole in memory."""
    height = tensor.dims[0] if len(tensor.dims) == 2 else 1
    band = max(1, _BAND_ELEMENTS // tensor.dims[-1])
    for first in range(0, height, band):
        rows, parts = (first, min(first + band, height)), []
        for name in tensor.parts:
            cols = (0, tensor.dims_of(name)[-1])
            if tensor.transposed:
                parts.append(checkpoint.read(name, cols, rows).T)
            else:
                parts.append(checkpoint.read(name, rows, cols))
        writer.write(np.ascontiguousarray(np.hstack(parts)))
