"""PREFIX.json, which lies beside a token file's .bin and .idx and names its tokenizer."""

import json
from pathlib import Path

from sennit._core import Refusal
from sennit.data.tokenizer import Tokenizer

_FORMAT = "sennit-tokens"
_VERSION = 1


def prefix_of(path: str) -> str:
    """What a token file's .bin, .idx and .json have in common."""
    return path[:-4] if path.endswith((".bin", ".idx")) else path


def describe_data(tokenizer: Tokenizer) -> str:
    """The contents of PREFIX.json."""
    description = {
        "format": _FORMAT,
        "version": _VERSION,
        "tokenizer": tokenizer.name,
        "vocab_size": tokenizer.vocab_size,
        "eos_id": tokenizer.eos_id,
    }
    return json.dumps(description, indent=2) + "\n"


def tokenizer_of_data(path: str) -> str | None:
    """The tokenizer that PREFIX.json names, if `sennit prepare` wrote such a file."""
    file = Path(prefix_of(path) + ".json")
    try:
        with file.open("rb") as stream:
            start = stream.read(1 << 16)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None
    # A file of that name may well be the corpus from which another tool made the tokens.
    if f'"{_FORMAT}"'.encode() not in start:
        return None
    try:
        description = json.loads(start)
    except ValueError:
        description = None
    match description:
        case {"version": int(version)} if version > _VERSION:
            raise Refusal(f"{file} is of version {version}; upgrade Sennit to read it")
        case {"tokenizer": str(name)}:
            return name
    raise Refusal(f"{file} is damaged; remove it, or prepare the data again")
