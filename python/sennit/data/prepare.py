"""Turns text, JSONL and Parquet into Megatron's token files."""

import json
import os
import shutil
import signal
import struct
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sennit._core import Error, Refusal
from sennit.data import corpus
from sennit.data.token_files import describe_data, prefix_of, tokenizer_of_data
from sennit.data.tokenizer import Tokenizer, load_tokenizer

_OUTPUTS = (".bin", ".idx", ".json")
_PIECE_CHARACTERS = 1 << 22
_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 20, 4096


@dataclass(frozen=True)
class Summary:
    prefix: str
    tokenizer: str
    documents: int
    tokens: int
    skipped: int
    """Blank lines, empty records and empty files."""

    def __str__(self) -> str:
        documents = f"{self.documents:,} document{'' if self.documents == 1 else 's'}"
        skipped = f"; skipped {self.skipped:,} empty" if self.skipped else ""
        return f"{self.prefix}: {documents}, {self.tokens:,} tokens ({self.tokenizer}){skipped}"


class _Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True


class _Encoded(NamedTuple):
    """A batch of pieces, as the files have it."""

    tokens: bytes
    lengths: list[int]
    is_last: list[bool]
    skipped: int


def prepare(
    inputs: Sequence[str], prefix: str, tokenizer: str = "bytes", field: str = "text"
) -> Summary:
    """Writes PREFIX.bin, PREFIX.idx and PREFIX.json from files, folders and globs."""
    prefix = prefix_of(prefix)
    _check_prefix(prefix)
    files = corpus.find_files(inputs, {Path(prefix + suffix).resolve() for suffix in _OUTPUTS})
    encoder = load_tokenizer(tokenizer)
    try:
        # Older output is replaced only once all of the new is on the disk.
        with _scratch_in(Path(prefix).parent) as scratch:
            drafts = {suffix: scratch / f"draft{suffix}" for suffix in _OUTPUTS}
            with _create(drafts[".bin"]) as data, _progress(files) as advance:
                writer = _Writer(encoder, data, scratch)
                for batch in _on_all_cores(writer.encode, _batches(_read(files, field, advance))):
                    writer.add(batch)
            if writer.documents == 0:
                raise Refusal(f"there is no text in {', '.join(inputs)}")
            with _create(drafts[".idx"]) as index:
                writer.write_index(index)
            with _create(drafts[".json"]) as description:
                description.write(describe_data(encoder).encode())
            for suffix, draft in drafts.items():
                draft.replace(prefix + suffix)
    except OSError as error:
        raise Error(f"cannot write {prefix}.bin and its index: {error.strerror}") from None
    return Summary(prefix, encoder.name, writer.documents, writer.tokens, writer.skipped)


def _check_prefix(prefix: str) -> None:
    if prefix.rpartition("/")[2] in ("", ".", ".."):
        raise Refusal(f"the output '{prefix}' is a folder; give a prefix such as data/train")
    for suffix in _OUTPUTS:
        if Path(prefix + suffix).is_dir():
            raise Refusal(f"{prefix}{suffix} is a folder; choose another prefix")
    if tokenizer_of_data(prefix) is None and Path(prefix + ".json").exists():
        raise Refusal(f"the output would replace your file {prefix}.json; choose another prefix")


def _read(files: Sequence[Path], field: str, advance: corpus.Advance) -> Iterator[_Piece]:
    for file in files:
        if not corpus.holds_records(file):
            yield from _read_text(file, field, advance)
            continue
        for place, values in corpus.read_records(file, [field], advance):
            try:
                yield _Piece(_text_of(values, field))
            except ValueError as error:
                raise Refusal(f"{place}: {error}") from None


def _read_text(file: Path, field: str, advance: corpus.Advance) -> Iterator[_Piece]:
    with corpus.open_text(file, advance) as stream:

        def read_piece() -> str:
            return stream.read(_PIECE_CHARACTERS) + stream.readline(_PIECE_CHARACTERS)

        text, line, is_first = read_piece(), 1, True
        if _starts_with_record(text, field):
            raise Refusal(f"{file} holds JSON records, not plain text; give it the suffix .jsonl")
        while text or is_first:
            corpus.check_text(text, file, line)
            following = read_piece()
            yield _Piece(text, is_first, is_last=not following)
            text, line, is_first = following, line + text.count("\n"), False


def _starts_with_record(text: str, field: str) -> bool:
    try:
        record = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and field in record


def _text_of(record: dict[str, Any], field: str) -> str:
    if record and field not in record:
        names = corpus.names_in(record)
        raise ValueError(f"the record has no '{field}', only {names}; choose one with --field")
    text = record.get(field)
    return "" if text is None else corpus.checked_string(text, f"'{field}'")


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def _on_all_cores(
    encode: Callable[[list[_Piece]], _Encoded], batches: Iterable[list[_Piece]]
) -> Iterator[_Encoded]:
    """In order, with a batch in hand for each core. Tokenizers release the interpreter's lock."""
    cores = len(os.sched_getaffinity(0))
    pending: deque[Future[_Encoded]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Writer:
    """Each piece is one of the format's sequences, and a document is a run of them."""

    def __init__(self, tokenizer: Tokenizer, data: BinaryIO, scratch: Path) -> None:
        if tokenizer.eos_id is None:
            raise Refusal(
                f"the tokenizer {tokenizer.name} has no token to end documents with; name one of "
                "its tokens as eos_token in a tokenizer_config.json beside its tokenizer.json"
            )
        self._tokenizer, self._data = tokenizer, data
        # The threshold and the codes are Megatron's.
        self._dtype, self._code = ("<u2", 8) if tokenizer.vocab_size < 65_500 else ("<i4", 4)
        self._start = self._pack(tokenizer.start_ids)
        self._end = self._pack([tokenizer.eos_id])
        # The index's arrays grow on the disk, since they have an entry for each document.
        self._arrays = [scratch / name for name in ("lengths", "starts", "boundaries")]
        self._arrays[2].write_bytes(bytes(8))
        self._sequences = self.documents = self.tokens = self.skipped = 0

    def _pack(self, ids: Sequence[int]) -> bytes:
        return np.asarray(ids, self._dtype).tobytes()

    def encode(self, batch: list[_Piece]) -> _Encoded:
        """Any thread may call it."""
        pieces = [p for p in batch if p.text.strip() or not (p.is_first and p.is_last)]
        encoded = self._tokenizer.encode_pieces([piece.text for piece in pieces])
        sequences = [
            self._start * piece.is_first + self._pack(ids) + self._end * piece.is_last
            for piece, ids in zip(pieces, encoded, strict=True)
        ]
        lengths = [len(sequence) // len(self._end) for sequence in sequences]
        is_last = [piece.is_last for piece in pieces]
        return _Encoded(b"".join(sequences), lengths, is_last, len(batch) - len(pieces))

    def add(self, batch: _Encoded) -> None:
        self._data.write(batch.tokens)
        lengths = np.array(batch.lengths, "<i4")
        starts = (self.tokens + np.cumsum(lengths, dtype="<i8") - lengths) * len(self._end)
        boundaries = self._sequences + 1 + np.flatnonzero(batch.is_last).astype("<i8")
        for path, values in zip(self._arrays, (lengths, starts, boundaries), strict=True):
            with path.open("ab") as file:
                file.write(values.tobytes())
        self._sequences += len(lengths)
        self.documents += len(boundaries)
        self.tokens += sum(batch.lengths)
        self.skipped += batch.skipped

    def write_index(self, index: BinaryIO) -> None:
        counts = self._sequences, self.documents + 1
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, self._code, *counts))
        for path in self._arrays:
            with path.open("rb") as file:
                shutil.copyfileobj(file, index)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A folder that is removed at the end, even if that comes as a scheduler's SIGTERM."""
    folder.mkdir(parents=True, exist_ok=True)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".prepare-") as scratch:
            yield Path(scratch)
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _create(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _progress(files: Sequence[Path]) -> Iterator[corpus.Advance]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        total = sum(file.stat().st_size for file in files if file.exists())
        task = bar.add_task("Tokenizing", total=total or None)
        yield lambda count: bar.advance(task, count)
