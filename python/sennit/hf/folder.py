"""A published model's folder, and its small files."""

import json
from pathlib import Path

from sennit._core import Refusal, SafetensorsFile
from sennit.files import read_json, refuse_lfs_pointer
from sennit.hf.hub import download
from sennit.hf.stop_tokens import GENERATION_SETTINGS
from sennit.hf.tensors import WEIGHTS

SETTINGS = "config.json"
ADAPTER_WEIGHTS, ADAPTER_SETTINGS = "adapter_model.safetensors", "adapter_config.json"
DESCRIPTION = "sennit_model"
"""In the metadata of an export that has no config.json."""


def find_folder(name: str, key: str, with_weights: bool, revision: str | None = None) -> Path:
    """`name` is a folder, or a hub name, which is downloaded."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or Path(name).exists():
        raise Refusal(f"{key}: {name} is not a folder")
    patterns = ["*.json", "*.jinja", *(["model*.safetensors"] if with_weights else [])]
    if key == "lora.adapter":
        patterns.append(ADAPTER_WEIGHTS)
    return download(name, patterns, f"{key}: '{name}' is not a folder", revision)


def carried_files(folder: Path) -> dict[str, bytes]:
    """Without its generation settings, a chat model may not know the token that ends its turn."""
    file = folder / GENERATION_SETTINGS
    if not file.exists():
        return {}
    return {file.name: (json.dumps(read_json(file), indent=2) + "\n").encode()}


def exported_description(folder: Path) -> str | None:
    """If the folder is our export of weights alone, what it says of their model, as JSON."""
    if (folder / SETTINGS).exists() or not (folder / WEIGHTS).exists():
        return None
    refuse_lfs_pointer(folder / WEIGHTS)
    metadata = SafetensorsFile(str(folder / WEIGHTS)).metadata
    return metadata.get(DESCRIPTION, "{}") if metadata.get("exported_by") == "sennit" else None
