"""Small files that the user names, read and written whole. A failure is a refusal."""

import json
from pathlib import Path
from typing import Any

from sennit._core import Refusal


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(file))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(f"{file} is not a JSON object")
    return content


def write_text(file: Path, text: str) -> None:
    try:
        file.write_text(text)
    except OSError as error:
        raise Refusal(f"cannot write {file}: {error.strerror}") from None
