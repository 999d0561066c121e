"""`sennit export`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sennit._core import Checkpoint, Error, Refusal, SafetensorsWriter
from sennit.data.tokenizer_files import DEFINITION, NAMED_TEMPLATES
from sennit.description import Description
from sennit.hf import stop_tokens
from sennit.hf.carried import Surroundings
from sennit.hf.folder import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, DESCRIPTION, SETTINGS
from sennit.hf.mean_weights import MeanWeights
from sennit.hf.names import Floats
from sennit.hf.peft import SavedWeights
from sennit.hf.pretrained import predicts
from sennit.hf.settings import write_settings
from sennit.hf.tensors import WEIGHTS
from sennit.models.families import FAMILIES
from sennit.saved import open_checkpoint, read_checkpoint, saved_tokenizer

# The weights and the settings of each kind of folder.
_MODEL = (WEIGHTS, SETTINGS)
_ADAPTER = (ADAPTER_WEIGHTS, ADAPTER_SETTINGS)


def export(
    run: str,
    folder: Path,
    dtype: str | None,
    adapter: bool = False,
    *,
    base: str | None = None,
    text_only: bool = False,
    ema: bool = False,
    others: Sequence[str] = (),
) -> str:
    """Writes a checkpoint's weights or adapter as a Hugging Face folder, and says what it did.

    `base` is where the model that the run began from is now, if the export needs that.
    With `others`, the weights are the mean of those checkpoints' and this one's.
    """
    if adapter and others:
        raise Refusal(
            "the mean of adapters' factors is not the mean of their updates; export one step, or "
            "leave out --adapter"
        )

    def write(checkpoint: Checkpoint) -> str:
        weights = MeanWeights([checkpoint, *map(open_checkpoint, others)], ema, base)
        return _export(checkpoint, weights, folder, dtype, adapter, base, text_only)

    return read_checkpoint(run, write)


def _export(
    checkpoint: Checkpoint,
    mean: MeanWeights,
    folder: Path,
    dtype: str | None,
    adapter: bool,
    base: str | None,
    text_only: bool,
) -> str:
    described = Description.from_json(checkpoint.model)
    dtype = dtype or {"fp32": "float32", "bf16": "bfloat16"}[checkpoint.precision]
    family, lora = described.exported_as, described.lora
    weights = mean.first
    files, token_ids = _text_files(checkpoint, described)
    settings = around = None
    if family is not None and described.shape is not None:
        args = {k: v for k, v in described.args.items() if k in FAMILIES[family].keywords}
        settings = write_settings(family, described.shape, args, dtype, token_ids)
        if described.carried and not text_only and not adapter:
            around = Surroundings.open(described.carried, base, predicts(weights.shapes))
    began_from = described.base_weights if checkpoint.names_base else None
    if began_from and folder.resolve() == Path(base or began_from.folder).resolve():
        raise Refusal(
            f"{folder} has the run's frozen weights, which it needs; choose another folder"
        )
    if base is not None and around is None and not checkpoint.names_base:
        raise Refusal("--base is given, but this export takes nothing from it; remove it")
    done = f"{mean} to {folder}, in {dtype}"

    if adapter:
        if lora is None:
            raise Refusal(f"{checkpoint.path} was trained without lora, so it has no adapter")
        if settings is None:
            raise Refusal("transformers has no such model to adapt; export it without --adapter")
        target = _write_adapter(folder, weights, dtype, files) or "the weights it began from"
        return f"exported the adapter of {done}; it is for {target}"

    dims = {name: tensor.dims for name, tensor in weights.counterparts.items()}
    values = (band for each in weights.counterparts.values() for band in each.values(mean.read))
    done = f"exported {done}{', with its adapter merged' if lora else ''}"
    if around is not None and settings is not None:
        settings, files = around.around(settings), around.files() | files
        dims = {around.spelling(name): each for name, each in dims.items()}
        dims |= {tensor.name: tensor.dims for tensor in around.tensors}
        done += f", and {len(around.tensors)} untrained tensors from {around.folder}"
    if settings is not None:
        files[SETTINGS] = _as_json(settings)
    description = {} if settings else {DESCRIPTION: checkpoint.model}
    _write(
        folder,
        _MODEL,
        dtype,
        dims,
        chain(values, around.values() if around else ()),
        files,
        **description,
    )
    if settings is None:
        return f"{done}; transformers has no such model, so these are the weights alone"
    if family == "qwen2" and DEFINITION in files and not _splits_as_qwen(files[DEFINITION]):
        return (
            f"{done}\nwarning: for any qwen2 model, transformers 5's AutoTokenizer splits text as "
            "Qwen does, and this tokenizer does not; load it with PreTrainedTokenizerFast"
        )
    return done


def _write_adapter(
    folder: Path, weights: SavedWeights, dtype: str, text_files: dict[str, bytes]
) -> str | None:
    """Returns the name of the model that it is for."""
    factors, settings = weights.adapter_tensors(), weights.adapter_settings()
    whole = weights.whole_tensors()
    shapes = {name: list(factor.shape) for name, factor in factors.items()}
    shapes |= {f"base_model.model.{name}": tensor.dims for name, tensor in whole.items()}
    bands = (band for tensor in whole.values() for band in tensor.values(weights.read))
    files = text_files | {ADAPTER_SETTINGS: _as_json(settings)}
    _write(folder, _ADAPTER, dtype, shapes, chain(factors.values(), bands), files)
    base: str | None = settings["base_model_name_or_path"]
    return base


def _text_files(
    checkpoint: Checkpoint, described: Description
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The tokenizer's files and the generation settings, and the token ids for config.json."""
    tokenizer, attached = saved_tokenizer(checkpoint), checkpoint.attachments
    files = tokenizer.exported_files() if tokenizer else {}
    stops = stop_tokens.of_checkpoint(described.token_ids, tokenizer, attached)
    if published := attached.get(stop_tokens.GENERATION_SETTINGS):
        generation = stop_tokens.including(json.loads(published), stops)
        files[stop_tokens.GENERATION_SETTINGS] = _as_json(generation)
    return files, stop_tokens.including(described.token_ids, stops)


def _splits_as_qwen(definition: bytes) -> bool:
    """Its pattern is known by how it takes digits: one at a time."""
    return r"\\p{L}+|\\p{N}| " in json.dumps(json.loads(definition).get("pre_tokenizer"))


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def _write(
    folder: Path,
    kind: tuple[str, str],
    dtype: str,
    shapes: Mapping[str, Sequence[int]],
    values: Iterable[Floats],
    files: Mapping[str, bytes],
    **metadata: str,
) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make the folder {folder}: {error.strerror}") from None
    earlier = _earlier_export(folder, kind)

    metadata |= {"format": "pt", "exported_by": "sennit", "beside": json.dumps(sorted(files))}
    writer = SafetensorsWriter(str(folder / kind[0]), list(shapes.items()), dtype, metadata)
    for each in values:
        writer.write(np.ascontiguousarray(each))
    writer.close()
    try:
        for file in [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}*")]:
            if (name := str(file.relative_to(folder))) in earlier and name not in files:
                file.unlink()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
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
