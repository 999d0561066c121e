"""Turns text and JSONL into Megatron's token files."""

import glob
import gzip
import io
import json
import os
import struct
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

import numpy as np

from sennit._core import Error, Refusal
from sennit.tokenizer import Tokenizer, describe_data, load_tokenizer, prefix_of, tokenizer_of_data

_OUTPUTS = (".bin", ".idx", ".json")
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_OTHER_FORMATS = {
    *(".csv", ".tsv", ".parquet", ".arrow", ".npy", ".bin", ".idx", ".warc", ".wet"),
    *(".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"),
    *(".pdf", ".doc", ".docx", ".rtf", ".epub", ".xlsx"),
}
_PIECE_CHARACTERS = 1 << 22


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


def prepare(
    inputs: Sequence[str], prefix: str, tokenizer: str = "bytes", field: str = "text"
) -> Summary:
    """Writes PREFIX.bin, PREFIX.idx and PREFIX.json from files, folders and globs."""
    prefix = prefix_of(prefix)
    _check_prefix(prefix)
    files = _find_files(inputs, outputs={Path(prefix + suffix).resolve() for suffix in _OUTPUTS})
    encoder = load_tokenizer(tokenizer)
    try:
        folder = Path(prefix).parent
        folder.mkdir(parents=True, exist_ok=True)
        # Older output is replaced only once all of the new is on the disk.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".prepare-") as scratch:
            drafts = {suffix: Path(scratch, "draft" + suffix) for suffix in _OUTPUTS}
            with _create(drafts[".bin"]) as data, _progress(files) as advance:
                writer = _Writer(encoder, data)
                for batch in _batches(_read(files, field, advance)):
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
    return Summary(prefix, encoder.name, writer.documents, sum(writer.lengths), writer.skipped)


def _check_prefix(prefix: str) -> None:
    if prefix.rpartition("/")[2] in ("", ".", ".."):
        raise Refusal(f"the output '{prefix}' is a folder; give a prefix such as data/train")
    for suffix in _OUTPUTS:
        if Path(prefix + suffix).is_dir():
            raise Refusal(f"{prefix}{suffix} is a folder; choose another prefix")
    if tokenizer_of_data(prefix) is None and Path(prefix + ".json").exists():
        raise Refusal(f"the output would replace your file {prefix}.json; choose another prefix")


def _find_files(inputs: Sequence[str], outputs: set[Path]) -> list[Path]:
    """Each file once, in sorted order."""
    seen = set(outputs)

    def files_at(path: Path) -> Iterator[Path]:
        real = Path(os.path.realpath(path))
        if real in seen:
            return
        seen.add(real)
        if not path.is_dir():
            yield path
            return
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name != "__pycache__":
                yield from files_at(child)

    files: list[Path] = []
    for name in inputs:
        matches = glob.glob(glob.escape(name)) or glob.glob(name, recursive=True)  # noqa: PTH207
        if not matches:
            raise Refusal(f"no file or folder matches '{name}'")
        try:
            files += (file for match in sorted(matches) for file in files_at(Path(match)))
        except OSError as error:
            raise Refusal(f"cannot read {error.filename}: {error.strerror}") from None
    for file in files:
        if _format_of(file) in _OTHER_FORMATS:
            raise Refusal(
                f"{file}: {_format_of(file)} files are not read; "
                "convert it to text or JSONL, or leave it out with a glob"
            )
    return sorted(files)


def _format_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read(files: Sequence[Path], field: str, advance: Callable[[int], None]) -> Iterator[_Piece]:
    for file in files:
        read_pieces = _read_records if _format_of(file) in _JSON_LINES else _read_text
        try:
            with file.open("rb") as raw:
                source = gzip.GzipFile(fileobj=raw) if file.suffix.lower() == ".gz" else raw
                # Bad bytes pass as surrogates, so that they are reported with their line.
                with io.TextIOWrapper(source, "utf-8-sig", errors="surrogateescape") as stream:
                    done = 0
                    for piece in read_pieces(file, stream, field):
                        position = raw.tell() if raw.seekable() else 0
                        if position > done:
                            advance(position - done)
                            done = position
                        yield piece
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise Refusal(f"cannot read {file}: {cause}") from None


def _check_text(text: str, file: Path, line: int) -> None:
    """`text` starts on `line` of `file`."""
    bad = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise Refusal(f"{file}:{line}: this is not UTF-8 text; convert the file, or leave it out")


def _read_text(file: Path, stream: TextIO, field: str) -> Iterator[_Piece]:
    def read_piece() -> str:
        return stream.read(_PIECE_CHARACTERS) + stream.readline(_PIECE_CHARACTERS)

    text, line, is_first = read_piece(), 1, True
    if _starts_with_record(text, field):
        raise Refusal(f"{file} holds JSON records, not plain text; give it the suffix .jsonl")
    while text or is_first:
        _check_text(text, file, line)
        following = read_piece()
        yield _Piece(text, is_first, is_last=not following)
        text, line, is_first = following, line + text.count("\n"), False


def _starts_with_record(text: str, field: str) -> bool:
    try:
        record = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and field in record


def _read_records(file: Path, stream: TextIO, field: str) -> Iterator[_Piece]:
    # Pairs show a repeated field, which a dict would hide.
    decoder = json.JSONDecoder(object_pairs_hook=tuple, strict=False)
    for number, line in enumerate(stream, 1):
        _check_text(line, file, number)
        record = line.lstrip("\ufeff").strip()  # Files that were joined keep their BOMs.
        try:
            yield _Piece(_text_of(decoder.decode(record), field) if record else "")
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{file}:{number}: invalid JSON at column {error.colno} ({error.msg}); "
                "JSONL has one whole object on each line"
            ) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{file}:{number}: {error}") from None


def _text_of(record: object, field: str) -> str:
    if not isinstance(record, tuple):
        raise ValueError("this is not an object; JSONL has one object on each line")
    values = [value for name, value in record if name == field]
    if not values and record:
        names = ", ".join(repr(name[:40]) for name, _ in record[:12])
        raise ValueError(f"the record has no '{field}', only {names}; choose one with --field")
    if len(values) > 1:
        raise ValueError(f"the record has '{field}' twice; keep one")
    text = values[0] if values else None
    if text is None:
        return ""
    if not isinstance(text, str):
        raise ValueError(f"'{field}' is not a string; choose another field with --field")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"'{field}' has half of a surrogate pair; remove that escape") from None
    return text


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Enough text at a time to occupy the tokenizer's threads."""
    batch: list[_Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _PIECE_CHARACTERS or len(batch) >= 4096:
            yield batch
            batch, characters = [], 0
    yield batch


class _Writer:
    """Each piece is one of the format's sequences, and a document is a run of them."""

    def __init__(self, tokenizer: Tokenizer, data: BinaryIO) -> None:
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
        self._boundaries = array("q", [0])
        self.lengths = array("i")
        self.skipped = 0

    @property
    def documents(self) -> int:
        return len(self._boundaries) - 1

    def _pack(self, ids: Sequence[int]) -> bytes:
        return np.asarray(ids, self._dtype).tobytes()

    def add(self, batch: Sequence[_Piece]) -> None:
        pieces = [p for p in batch if p.text.strip() or not (p.is_first and p.is_last)]
        self.skipped += len(batch) - len(pieces)
        encoded = self._tokenizer.encode_pieces([piece.text for piece in pieces])
        for piece, ids in zip(pieces, encoded, strict=True):
            tokens = self._start * piece.is_first + self._pack(ids) + self._end * piece.is_last
            self._data.write(tokens)
            self.lengths.append(len(tokens) // len(self._end))
            if piece.is_last:
                self._boundaries.append(len(self.lengths))

    def write_index(self, index: BinaryIO) -> None:
        lengths = np.asarray(self.lengths, "<i4")
        starts = (np.cumsum(lengths, dtype="<i8") - lengths) * len(self._end)
        counts = len(lengths), len(self._boundaries)
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, self._code, *counts))
        for values in (lengths, starts, np.asarray(self._boundaries, "<i8")):
            index.write(values.data)


@contextmanager
def _create(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _progress(files: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes read."""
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
