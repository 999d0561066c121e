"""Tokenizers: plain bytes, and Hugging Face's tokenizer.json."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sennit._core import Refusal
from sennit.data.tokenizer_files import (
    DEFINITION,
    NAMED_TOKENS,
    OLDER_SETTINGS,
    PATTERNS,
    SETTINGS,
    files_of_bytes,
    for_export,
    read_object,
    settle,
)
from sennit.files import read_bytes
from sennit.hf.hub import download, without_progress_bars

_BYTES = "bytes"
# For tokenizers whose settings name none, as GPT-2's do not.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer(ABC):
    name: str
    vocab_size: int
    eos_id: int | None
    """The token that ends a document."""
    start_ids: Sequence[int]
    """The tokens that begin a document, such as Llama's BOS."""
    declared_tokens = 0
    """How many of the last ids only its settings declare. A model may lack their rows."""
    new_tokens = 0
    """How many of the last ids `data.add_tokens` has made."""

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`, which may spell its own start."""
        ids, start = list(self.encode_pieces([text])[0]), list(self.start_ids)
        return ids if ids[: len(start)] == start else start + ids

    @abstractmethod
    def encode_pieces(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        """The tokens of each text, with nothing added."""

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text, with or without special tokens."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What `tokenizer_from_files` needs, under the names that Hugging Face uses."""

    @abstractmethod
    def exported_files(self) -> dict[str, bytes]:
        """What transformers needs to give the same ids."""

    def end_token_in(self, closing: str) -> int | None:
        """The token at which to stop, in what a chat template writes after an answer."""
        [ids] = self.encode_pieces([closing])
        for each in ids:
            if each == self.eos_id or not self.decode([each]):
                return each
        # Some add their end of turn without calling it special. Gemma's adds line breaks too.
        added = read_object(self.name, self.files(), DEFINITION).get("added_tokens", [])
        markers = {token["id"] for token in added if token["content"].strip()}
        return next((each for each in ids if each in markers), None)

    def setting(self, name: str) -> Any:
        """From the files beside tokenizer.json. None if they lack it."""
        for file in (SETTINGS, OLDER_SETTINGS):
            if (value := read_object(self.name, self.files(), file).get(name)) is not None:
                return value
        return None

    def special_tokens(self) -> dict[str, str]:
        """The text of each that the settings name, by names such as eos_token."""
        texts: dict[str, str] = {}
        for name in NAMED_TOKENS:
            match self.setting(name):
                case str(text) | {"content": str(text)}:
                    texts[name] = text
                case None:
                    pass
                case _:
                    raise Refusal(f"the tokenizer {self.name} has a damaged {name} in its settings")
        return texts


class _Bytes(Tokenizer):
    name = _BYTES
    vocab_size = 257
    eos_id = 256
    start_ids = ()

    def encode_pieces(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return [memoryview(text.encode(errors="surrogateescape")) for text in texts]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        # No UTF-8 has the byte 255, so a token beyond the vocabulary shows as U+FFFD.
        end = b"<end>" if special else b""
        pieces = (end if i == self.eos_id else bytes([min(i, 255)]) for i in ids)
        return b"".join(pieces).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {}

    def exported_files(self) -> dict[str, bytes]:
        return for_export(self.name, files_of_bytes(), self.eos_id)


class _HuggingFace(Tokenizer):
    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        self.name = name
        self._files = dict(files)
        try:
            self._open(files[DEFINITION].decode("utf-8-sig"))
            plain, whole = (self._coder.encode("a 1", add_special_tokens=x) for x in (False, True))
        except (Refusal, ImportError):
            raise
        except Exception as error:  # Before its version 1, the library raises nothing narrower.
            raise Refusal(f"the tokenizer {name} is not a valid {DEFINITION}: {error}") from None
        self.vocab_size = max(self._coder.get_vocab().values(), default=-1) + 1
        self.eos_id = self._find_eos()
        text, ids = plain.ids, whole.ids
        start = next((i for i in range(len(ids)) if ids[i : i + len(text)] == text), 0)
        self.start_ids = ids[:start]

    def _open(self, definition: str) -> None:
        """transformers holds the library below its version 1, whose interface differs."""
        import tokenizers

        source: Any = tokenizers.Tokenizer.from_str(definition)
        splits_special = bool(self.setting("split_special_tokens"))
        if hasattr(source, "compile"):
            source.truncation = source.padding = None
            self._coder = source.compile()
            encode = partial(self._coder.encode_batch, encode_special_tokens=splits_special)
        else:
            source.no_truncation()
            source.no_padding()
            source.encode_special_tokens = splits_special
            self._coder, encode = source, source.encode_batch_fast
        self._encode_batch = partial(encode, add_special_tokens=False)

    def _find_eos(self) -> int | None:
        named = self.special_tokens().get("eos_token")
        ids = map(self._coder.token_to_id, [named] if named else _USUAL_END_TOKENS)
        return next((i for i in ids if i is not None), None)

    def encode_pieces(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return [each.ids for each in self._encode_batch(list(texts))]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        text: str = self._coder.decode(ids, skip_special_tokens=not special)
        return text

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def exported_files(self) -> dict[str, bytes]:
        return for_export(self.name, self._files, self.eos_id)


def tokenizer_from_files(name: str, files: Mapping[str, bytes]) -> Tokenizer:
    """The tokenizer whose `name` and `files()` these are."""
    if name == _BYTES:
        return _Bytes()
    _require_definition(name, files)
    return _HuggingFace(name, files)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a hub name, a folder or a tokenizer.json."""
    if name == _BYTES:
        return _Bytes()
    path = Path(name)
    try:
        if name and path.exists():
            return _as_published(str(path.absolute()), _read_files(path))
    except OSError as error:
        raise Refusal(f"cannot read the tokenizer {error.filename}: {error.strerror}") from None
    if name.startswith(("/", ".")) or name.endswith(".json"):
        raise Refusal(f"the tokenizer {name} does not exist")
    return _as_published(name, _read_files(_download(name)))


def _as_published(name: str, files: Mapping[str, bytes]) -> Tokenizer:
    _require_definition(name, files)
    settled, own_size = settle(name, files)
    tokenizer = _HuggingFace(name, settled)
    tokenizer.declared_tokens = max(tokenizer.vocab_size - own_size, 0)
    return tokenizer


def _require_definition(name: str, files: Mapping[str, bytes]) -> None:
    if DEFINITION not in files:
        raise Refusal(
            f"{name} has no {DEFINITION}; transformers writes one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)"
        )


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        found = (file for pattern in PATTERNS for file in path.glob(pattern))
        return {str(file.relative_to(path)): read_bytes(file) for file in found}
    if path.name == DEFINITION:
        return _read_files(path.parent)
    return {DEFINITION: read_bytes(path)}


def _download(name: str) -> Path:
    not_local = f"the tokenizer '{name}' is not `bytes`, a folder or a file"
    with without_progress_bars():  # The files are small, and every rank would draw its own.
        return download(name, list(PATTERNS), not_local)
