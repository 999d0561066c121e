"""Keeps tokenized conversations on disk, under a digest of all that went into them.

A file appears whole or not at all, and never changes. So jobs need no lock: two that start together
do the same work, and the first to finish is kept.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from sennit._core import ConversationFile, ConversationWriter, Error, Refusal
from sennit.config import Config
from sennit.data.chat import ChatReader, ChatSettings
from sennit.data.chat_template import find_template_source
from sennit.data.corpus import find_files
from sennit.data.record_files import holds_records
from sennit.data.renderer import Renderers
from sennit.data.streams import progress
from sennit.data.tokenizer import Tokenizer
from sennit.output import warn

_SUFFIX, _DRAFT_SUFFIX = ".chats", ".chats-draft"
_ABANDONED_SECONDS = 3600
_SLOW_BYTES = 10 << 20
"""From this size on, tokenizing is announced."""


class ChatCache:
    """The conversations at `paths`."""

    def __init__(self, config: Config, tokenizer: Tokenizer, paths: Sequence[str]) -> None:
        self._tokenizer, self._paths = tokenizer, paths
        self._settings = ChatSettings(*(config[f"data.{key}"] for key in ChatSettings._fields))
        self._is_chosen = config["data.cache"] is not None
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self._folder = Path(config["data.cache"] or Path(home, "sennit", "chats"))
        self.files: dict[str, ConversationFile] = {}

    def load(self) -> list[str]:
        """Opens them all, tokenizes those that the cache lacks, and returns their keys."""
        source = find_template_source(self._tokenizer)
        with closing(Renderers(source, self._settings.in_pairs)) as renderers:
            return [self._load(path, renderers) for path in self._paths]

    def adopt(self, keys: Sequence[str]) -> None:
        """The same for a rank that is told the keys. If it finds them, it reads no record."""
        for path, key in zip(self._paths, keys, strict=True):
            if path not in self.files and not self._open(path, self._folder, key):
                self.load()

    def print_warnings(self) -> None:
        for path, file in self.files.items():
            for warning in json.loads(file.warnings):
                warn(f"{path}: {warning}")

    def _load(self, path: str, renderers: Renderers) -> str:
        files = find_files([path])
        _require_records(files)
        key = self._key(files)
        if path in self.files or self._open(path, self._folder, key):
            return key
        if obstacle := _obstacle_to_writing(self._folder):
            if self._is_chosen:
                raise Refusal(f"cannot write to data.cache, {self._folder}: {obstacle}")
            warn(
                f"cannot write to {self._folder}: {obstacle}; every start has to tokenize {path}, "
                "until data.cache names another folder"
            )
            with tempfile.TemporaryDirectory() as scratch:  # A mapped file outlives its name.
                self._make(path, files, renderers, Path(scratch), key)
        else:
            _remove_abandoned_drafts(self._folder)
            self._make(path, files, renderers, self._folder, key)
        return key

    def _open(self, path: str, folder: Path, key: str) -> bool:
        """False for a file that is absent, and for one that is damaged, which is then made anew."""
        with suppress(Error):
            self.files[path] = ConversationFile(os.fsencode(folder / f"{key}{_SUFFIX}"))
        return path in self.files

    def _make(
        self, path: str, files: list[Path], renderers: Renderers, folder: Path, key: str
    ) -> None:
        if sum(file.stat().st_size for file in files) >= _SLOW_BYTES:
            print(f"sennit: tokenizing {path}, to be kept in {folder}", file=sys.stderr, flush=True)
        draft = folder / f"{uuid.uuid4().hex}{_DRAFT_SUFFIX}"
        reader = ChatReader(self._tokenizer, renderers, self._settings)
        try:
            packing = self._settings.seq_len, self._settings.in_pairs
            writer = ConversationWriter(os.fsencode(draft), os.fsencode(folder), *packing)
            with progress(files) as advance:
                for batch in reader.read(path, files, advance):
                    writer.add(batch.tokens, batch.is_answer, batch.lengths)
            writer.finish(reader.description(), json.dumps(reader.warnings()))
            if self._key(files) != key:
                raise Error(f"{path} changed while it was being read; start again")
            # To replace another job's file would take it from that job's ranks on other hosts.
            if not self._open(path, folder, key):
                kept = draft.replace(folder / f"{key}{_SUFFIX}")
                self.files[path] = ConversationFile(os.fsencode(kept))
        except OSError as error:
            raise Error(f"cannot tokenize {path} into {folder}: {error}") from None
        finally:
            with suppress(OSError):
                draft.unlink()

    def _key(self, files: Sequence[Path]) -> str:
        digest = hashlib.sha256(self._recipe)
        for file in files:
            # A name says how the file is read, and is in the warnings.
            digest.update(os.fsencode(file) + b"\0" + _digest_of_records(file))
        return digest.hexdigest()[:32]

    @cached_property
    def _recipe(self) -> bytes:
        """All but the records. With this package's own code in it, no change can be forgotten."""
        code = {file.name: file.read_bytes() for file in Path(__file__).parent.glob("*.py")}
        contents = sorted((code | self._tokenizer.files()).items())
        digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents]
        libraries = [version(name) for name in ("jinja2", "tokenizers")]
        return json.dumps([digests, libraries, self._settings]).encode()


def _require_records(files: Sequence[Path]) -> None:
    if stray := next((file for file in files if not holds_records(file)), None):
        remedy = "convert it"
        if kept := next(filter(holds_records, files), None):
            remedy = f"leave it out with a glob, such as '{kept.with_name('*' + kept.suffix)}'"
        raise Refusal(
            f"{stray} is not .jsonl, .json or .parquet, as conversations have to be; {remedy}"
        )


def _digest_of_records(file: Path) -> bytes:
    """Of the contents, since a time and a size may stay the same through an edit."""
    try:
        if file.is_fifo():
            raise Refusal(f"{file} is a pipe, and conversations are read more than once")
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None


def _obstacle_to_writing(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return None


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of killed jobs. A live job writes to its own many times a second."""
    for draft in folder.glob(f"*{_DRAFT_SUFFIX}"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
