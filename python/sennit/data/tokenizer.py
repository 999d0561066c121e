"""Tokenizers: plain bytes, and Hugging Face's tokenizer.json."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit._core import Refusal
from sennit.hf.hub import download

_BYTES = "bytes"
_MAIN_FILE = "tokenizer.json"
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_FILES = (_MAIN_FILE, *_SETTINGS_FILES, "chat_template.jinja")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")
# For tokenizers whose settings name none, as GPT-2's do not.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer(ABC):
    name: str
    vocab_size: int
    eos_id: int | None
    """The token that ends a document."""
    start_ids: Sequence[int]
    """The tokens that begin a document, such as Llama's BOS."""

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`."""
        return [*self.start_ids, *self.encode_pieces([text])[0]]

    @abstractmethod
    def encode_pieces(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        """The tokens of each text, with nothing added."""

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text, with or without special tokens."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What `tokenizer_from_files` needs, under the names that Hugging Face uses."""

    def setting(self, name: str) -> Any:
        """From the files beside tokenizer.json. None if they lack it."""
        for file in _SETTINGS_FILES:
            try:
                value = json.loads(self.files().get(file, b"{}")).get(name)
            except (ValueError, AttributeError, RecursionError) as error:
                raise Refusal(f"the tokenizer {self.name} has a damaged {file}: {error}") from None
            if value is not None:
                return value
        return None

    def special_tokens(self) -> dict[str, str]:
        """The text of each that the settings name, by names such as eos_token."""
        texts: dict[str, str] = {}
        for name in _SPECIAL_TOKENS:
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


class _HuggingFace(Tokenizer):
    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        import tokenizers

        self.name = name
        self._files = dict(files)
        try:
            source = tokenizers.Tokenizer.from_str(files[_MAIN_FILE].decode("utf-8-sig"))
            source.truncation = source.padding = None
            self._compiled = source.compile()
        except ValueError as error:
            raise Refusal(f"the tokenizer {name} is not a valid {_MAIN_FILE}: {error}") from None
        self.vocab_size = max(self._compiled.get_vocab().values(), default=-1) + 1
        self.eos_id = self._find_eos()
        self.start_ids = [i for i in self._compiled.encode("").ids if i != self.eos_id]

    def _find_eos(self) -> int | None:
        if token := self.special_tokens().get("eos_token"):
            return self._compiled.token_to_id(token)
        usual = map(self._compiled.token_to_id, _USUAL_END_TOKENS)
        return next((i for i in usual if i is not None), None)

    def encode_pieces(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return [each.ids for each in self._compiled.encode_batch(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._compiled.decode(ids, skip_special_tokens=not special)

    def files(self) -> dict[str, bytes]:
        return dict(self._files)


def tokenizer_from_files(name: str, files: Mapping[str, bytes]) -> Tokenizer:
    """The tokenizer whose `name` and `files()` these are."""
    if name == _BYTES:
        return _Bytes()
    if _MAIN_FILE not in files:
        raise Refusal(
            f"{name} has no {_MAIN_FILE}; transformers writes one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)"
        )
    return _HuggingFace(name, files)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a hub name, a folder or a tokenizer.json."""
    if name == _BYTES:
        return _Bytes()
    path = Path(name)
    try:
        if name and path.exists():
            return tokenizer_from_files(str(path.absolute()), _read_files(path))
    except OSError as error:
        raise Refusal(f"cannot read the tokenizer {error.filename}: {error.strerror}") from None
    if name.startswith(("/", ".")) or name.endswith(".json"):
        raise Refusal(f"the tokenizer {name} does not exist")
    return tokenizer_from_files(name, _read_files(_download(name)))


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {file: (path / file).read_bytes() for file in _FILES if (path / file).exists()}
    if path.name == _MAIN_FILE:
        return _read_files(path.parent)
    return {_MAIN_FILE: path.read_bytes()}


def _download(name: str) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    not_local = f"the tokenizer '{name}' is not `bytes`, a folder or a file"
    with disable_progress_bars():  # The files are small, and every rank would draw its own.
        return download(name, list(_FILES), not_local)
