"""`sennit export`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit._core import Checkpoint, Error, Refusal, SafetensorsWriter
from sennit.description import Description
from sennit.hf.names import Counterpart, counterparts
from sennit.hf.peft import SavedWeights
from sennit.hf.settings import write_settings
from sennit.models.families import FAMILIES

_BAND_ELEMENTS = 1 << 24
# The weights and the settings of each kind of folder.
_MODEL = ("model.safetensors", "config.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")


def export(run: str, folder: Path, dtype: str | None, adapter: bool = False) -> str:
    """Writes a checkpoint's weights or adapter as a Hugging Face folder, and says what it did."""
    checkpoint = Checkpoint(run)
    described = Description.from_json(checkpoint.model)
    dtype = dtype or {"fp32": "float32", "bf16": "bfloat16"}[checkpoint.precision]
    family, shape, lora = described.family or "", described.shape, described.lora
    files, weights = checkpoint.attachments, SavedWeights(checkpoint, described)
    settings = None
    if family in FAMILIES and shape is not None:
        settings = write_settings(family, shape, dtype, described.token_ids)
    done = f"step {checkpoint.step} to {folder}, in {dtype}"

    if adapter:
        if lora is None:
            raise Refusal(f"{checkpoint.path} was trained without lora, so it has no adapter")
        if settings is None:
            raise Refusal("transformers has no such model to adapt; export it without --adapter")
        factors = weights.adapter_tensors()
        files[_ADAPTER[1]] = _as_json(weights.adapter_settings())
        shapes = {name: factor.shape for name, factor in factors.items()}
        _write(folder, _ADAPTER, dtype, shapes, factors.values(), files)
        return (
            f"exported the adapter of {done}; it is for {lora.base or 'the weights it began from'}"
        )

    if settings is not None:
        files[_MODEL[1]] = _as_json(settings)
    tensors = counterparts(family, weights.shapes)
    bands = (band for tensor in tensors.values() for band in _bands(weights, tensor))
    _write(folder, _MODEL, dtype, {name: each.dims for name, each in tensors.items()}, bands, files)
    done = f"exported {done}{', with its adapter merged' if lora else ''}"
    if settings is None:
        return f"{done}; transformers has no such model, so these are the weights alone"
    return done


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def _write(
    folder: Path,
    kind: tuple[str, str],
    dtype: str,
    shapes: Mapping[str, Sequence[int]],
    values: Iterable[NDArray[np.float32]],
    files: Mapping[str, bytes],
) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make the folder {folder}: {error.strerror}") from None
    earlier = _earlier_export(folder, kind)

    metadata = {"format": "pt", "exported_by": "sennit", "beside": json.dumps(sorted(files))}
    writer = SafetensorsWriter(str(folder / kind[0]), list(shapes.items()), dtype, metadata)
    for each in values:
        writer.write(np.ascontiguousarray(each))
    writer.close()
    try:
        for file in folder.iterdir():
            if file.name in earlier and file.name not in files:
                file.unlink()
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _earlier_export(folder: Path, kind: tuple[str, str]) -> list[str]:
    """The files that one wrote beside its weights. A model from elsewhere is never replaced."""
    present = [name for name in (*_MODEL, *_ADAPTER) if (folder / name).exists()]
    if not present:
        return []
    if other := [name for name in present if name not in kind]:
        raise Refusal(f"{folder} has {other[0]}; a model and an adapter need a folder each")
    try:
        with (folder / kind[0]).open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 1 << 26))
        metadata = json.loads(header)["__metadata__"]
        if metadata["exported_by"] == "sennit":
            return list(json.loads(metadata["beside"]))
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise Refusal(f"{folder} holds a model that Sennit did not export; choose another folder")


def _bands(weights: SavedWeights, tensor: Counterpart) -> Iterator[NDArray[np.float32]]:
    """A tensor in bands of its rows, so that no large one is ever whole in memory."""
    height = tensor.dims[0] if len(tensor.dims) == 2 else 1
    band = max(1, _BAND_ELEMENTS // tensor.dims[-1])
    for first in range(0, height, band):
        rows, parts = (first, min(first + band, height)), []
        for name in tensor.parts:
            cols = (0, tensor.dims_of(name)[-1])
            if tensor.transposed:
                parts.append(weights.read(name, cols, rows).T)
            else:
                parts.append(weights.read(name, rows, cols))
        yield np.hstack(parts)
