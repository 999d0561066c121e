"""Turns text, JSON and Parquet into Megatron's token files."""

import json
import os
import shutil
import signal
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sennit._core import Error, Refusal
from sennit.data import corpus, streams
from sennit.data.record_files import holds_records, read_records
from sennit.data.token_files import describe_data, prefix_of, tokenizer_of_data
from sennit.data.tokenizer import Tokenizer, load_tokenizer
from sennit.output import warn

_OUTPUTS = (".bin", ".idx", ".json")
_PIECE_CHARACTERS = 1 << 22
_BATCH_PIECES = 4096
_MOST_RECORD_CHARACTERS = 1 << 28


@dataclass(frozen=True)
class Summary:
    prefix: str
    tokenizer: str
    documents: int
    tokens: int
    skipped: int
    """Blank lines, empty records and empty files."""
    bad_records: int = 0
    """Those that were skipped."""

    def __str__(self) -> str:
        documents = f"{self.documents:,} document{'' if self.documents == 1 else 's'}"
        skipped = f"; skipped {self.skipped:,} empty" if self.skipped else ""
        skipped += f"; skipped {self.bad_records:,} bad" if self.bad_records else ""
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
    inputs: Sequence[str],
    prefix: str,
    tokenizer: str = "bytes",
    field: str = "text",
    bad_records: str = "error",
) -> Summary:
    """Writes PREFIX.bin, PREFIX.idx and PREFIX.json from files, folders and globs."""
    prefix = prefix_of(prefix)
    _check_prefix(prefix)
    files = corpus.find_files(inputs, {Path(prefix + suffix).resolve() for suffix in _OUTPUTS})
    encoder = load_tokenizer(tokenizer)
    bad = streams.BadRecords(bad_records, "--bad-records skip")
    try:
        # Older output is replaced only once all of the new is on the disk.
        with _scratch_in(Path(prefix).parent) as scratch:
            drafts = {suffix: scratch / f"draft{suffix}" for suffix in _OUTPUTS}
            with _create(drafts[".bin"]) as data, streams.progress(files) as advance:
                writer = _Writer(encoder, data, scratch)
                pieces = _read(files, field, bad, advance)
                batches = streams.batches(pieces, lambda piece: len(piece.text), _BATCH_PIECES)
                for batch in streams.on_all_cores(writer.encode, batches):
                    writer.add(batch)
            if bad.count:
                warn(str(bad))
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
    return Summary(prefix, encoder.name, writer.documents, writer.tokens, writer.skipped, bad.count)


def _check_prefix(prefix: str) -> None:
    if prefix.rpartition("/")[2] in ("", ".", ".."):
        raise Refusal(f"the output '{prefix}' is a folder; give a prefix such as data/train")
    for suffix in _OUTPUTS:
        if Path(prefix + suffix).is_dir():
            raise Refusal(f"{prefix}{suffix} is a folder; choose another prefix")
    if tokenizer_of_data(prefix) is None and Path(prefix + ".json").exists():
        raise Refusal(f"the output would replace your file {prefix}.json; choose another prefix")


def _read(
    files: Sequence[Path], field: str, bad: streams.BadRecords, advance: corpus.Advance
) -> Iterator[_Piece]:
    for file in files:
        if not holds_records(file):
            yield from _read_text(file, field, advance)
            continue
        for place, values, fault in read_records(file, [field], advance, _MOST_RECORD_CHARACTERS):
            if fault:
                bad.add(place, fault)
                continue
            try:
                yield _Piece(_text_of(values, field))
            except ValueError as error:
                bad.add(place, str(error))


def _read_text(file: Path, field: str, advance: corpus.Advance) -> Iterator[_Piece]:
    with corpus.open_text(file, advance) as stream:

        def read_piece() -> str:
            return stream.read(_PIECE_CHARACTERS) + stream.readline(_PIECE_CHARACTERS)

        text, line, is_first = read_piece(), 1, True
        if _starts_with_record(text, field):
            raise Refusal(f"{file} holds JSON records, not plain text; give it the suffix .jsonl")
        while text or is_first:
            if found := corpus.fault_in_text(text):
                line += text.count("\n", 0, found[0])
                raise Refusal(f"{file}:{line}: {found[1]}")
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
        self._width = np.dtype(self._dtype).itemsize
        self._delimiters = streams.Delimiters(tokenizer, tokenizer.eos_id)
        # The index's arrays grow on the disk, since they have an entry for each document.
        self._arrays = [scratch / name for name in ("lengths", "starts", "boundaries")]
        self._arrays[2].write_bytes(bytes(8))
        self._sequences = self.documents = self.tokens = self.skipped = 0

    def _sequence(self, piece: _Piece, ids: Sequence[int]) -> bytes:
        start = self._delimiters.before(ids) if piece.is_first else []
        end = self._delimiters.after(ids) if piece.is_last else []
        return b"".join(np.asarray(each, self._dtype).tobytes() for each in (start, ids, end))

    def encode(self, batch: list[_Piece]) -> _Encoded:
        """Any thread may call it."""
        pieces = [p for p in batch if p.text.strip() or not (p.is_first and p.is_last)]
        texts = [self._delimiters.trimmed(p.text) if p.is_last else p.text for p in pieces]
        sequences = list(map(self._sequence, pieces, self._tokenizer.encode_pieces(texts)))
        lengths = [len(sequence) // self._width for sequence in sequences]
        is_last = [piece.is_last for piece in pieces]
        return _Encoded(b"".join(sequences), lengths, is_last, len(batch) - len(pieces))

    def add(self, batch: _Encoded) -> None:
        self._data.write(batch.tokens)
        lengths = np.array(batch.lengths, "<i4")
        starts = (self.tokens + np.cumsum(lengths, dtype="<i8") - lengths) * self._width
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
