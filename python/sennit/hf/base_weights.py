"""The frozen weights that a LoRA checkpoint names, and does not hold."""

from pathlib import Path

from sennit import _core
from sennit._core import Checkpoint, Error, Refusal
from sennit.config import Config
from sennit.description import BaseWeights, Description
from sennit.hf.folder import find_folder
from sennit.hf.hub import name_and_revision
from sennit.hf.origin import Origin
from sennit.hf.pretrained import PretrainedWeights
from sennit.hf.tensors import weight_files
from sennit.job import asked_once
from sennit.models.shape import keys_of
from sennit.nn.digest import digest_of
from sennit.saved import open_checkpoint

_READERS = 8


def describe(folder: Path) -> BaseWeights:
    return BaseWeights(str(folder.absolute()), _digest_of_weights(str(folder)))


@asked_once
def _digest_of_weights(folder: str) -> str:
    """Of every byte, since a model that was tuned from this one may differ in few."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_READERS) as pool:
        files = map(str, weight_files(Path(folder)))
        return digest_of(list(pool.map(_core.checksum_of_file, files)))


def may_name_base(config: Config) -> bool:
    """A run that takes its base from a checkpoint keeps it: no folder is known to have the same."""
    if config["lora.save_base"] or not config["model.pretrained"]:
        return False
    start = _core.continued_run(config._core) or config["checkpoint.load"]
    return start is None or _names_base(start)


@asked_once
def _names_base(run: str) -> bool:
    try:
        return open_checkpoint(run).names_base
    except Error:  # The resume says what is wrong, and may find an older step.
        return False


def open_base(
    checkpoint: Checkpoint, described: Description, elsewhere: str | None
) -> PretrainedWeights:
    """`elsewhere` is where the model is now. One from the hub is fetched again if it is gone."""
    base, shape = described.base_weights, described.shape
    if base is None:
        raise Refusal(f"{checkpoint.path} lacks some weights, and does not say where they are")
    name, revision = name_and_revision(base.folder)
    folder = Path(base.folder)
    if elsewhere is not None:
        folder = find_folder(elsewhere, "--base", True)
    elif revision is not None and not any(folder.glob("*.safetensors")):
        folder = find_folder(name, "the run's base", True, revision)
    if not folder.is_dir() or describe(folder).digest != base.digest:
        fault = "has other weights" if folder.is_dir() else "does not exist"
        raise Refusal(
            f"{checkpoint.path} has adapters for the weights that were in {name}, and {folder} "
            f"{fault}; give a copy of that model with --base"
        )
    origin = Origin.read(folder, keys_of(shape) if shape else {})
    return origin.weights(folder, checkpoint.shapes, shape.experts if shape else 0, is_exact=False)
