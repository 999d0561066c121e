"""Users' files of text and of records: finding them, and reading them as streams."""

import glob
import gzip
import io
import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from sennit._core import Refusal

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_ZSTANDARD = (".zst", ".zstd")
_OTHER_FORMATS = {
    *(".csv", ".tsv", ".arrow", ".npy", ".bin", ".idx", ".warc", ".wet"),
    *(".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"),
    *(".pdf", ".doc", ".docx", ".rtf", ".epub", ".xlsx"),
}
_MOST_LINE_CHARACTERS = 1 << 28

Advance = Callable[[int], None]
"""Is told how many bytes of a file have been read."""


class Record(NamedTuple):
    place: str
    """Such as corpus.jsonl:12."""
    values: dict[str, Any]
    """Empty for a blank line."""


def find_files(inputs: Sequence[str], left_out: Collection[Path] = ()) -> list[Path]:
    """The files that paths, folders and globs name: each once, in sorted order."""
    seen = set(left_out)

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
                "convert it to text, JSONL or Parquet, or leave it out with a glob"
            )
    return sorted(files)


def _format_of(file: Path) -> str:
    name = Path(file.name.lower())
    return Path(name.stem).suffix if name.suffix in (".gz", *_ZSTANDARD) else name.suffix


def holds_records(file: Path) -> bool:
    return _format_of(file) in (*_JSON_LINES, ".parquet")


class _Watched(io.FileIO):
    def __init__(self, file: Path, advance: Advance) -> None:
        super().__init__(file)
        self._advance = advance

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._advance(count)
        return count


@contextmanager
def open_text(file: Path, advance: Advance) -> Iterator[TextIO]:
    """Bad bytes pass as surrogates, so that `check_text` can report them with their line."""
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        with io.BufferedReader(_Watched(file, advance), 1 << 20) as raw:
            source: Any = raw
            if file.suffix.lower() == ".gz":
                source = gzip.GzipFile(fileobj=raw)
            elif file.suffix.lower() in _ZSTANDARD:
                source, fault = _open_zstandard(raw)
                faults += (fault,)
            with io.TextIOWrapper(source, "utf-8-sig", errors="surrogateescape") as stream:
                yield stream
    except faults as error:
        raise Refusal(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def _open_zstandard(raw: IO[bytes]) -> tuple[io.BufferedIOBase, type[Exception]]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large corpora are often packed with --long=31.
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    return zstd.ZstdFile(raw, options=options), zstd.ZstdError


def check_text(text: str, file: Path, line: int) -> None:
    """`text` starts on `line` of `file`."""
    bad = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        cause = ", since it has a NUL" if text[bad] == "\0" else ""
        raise Refusal(
            f"{file}:{line}: this is not UTF-8 text{cause}; convert the file, or leave it out"
        )


def checked_string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} has half of a surrogate pair; remove that escape") from None
    return value


def names_in(values: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(values)[:12])


def read_records(file: Path, fields: Collection[str], advance: Advance) -> Iterator[Record]:
    """The records of JSONL or Parquet. Values other than those of `fields` may be None."""
    read = _read_parquet if _format_of(file) == ".parquet" else _read_json_lines
    return read(file, fields, advance)


def _read_json_lines(file: Path, fields: Collection[str], advance: Advance) -> Iterator[Record]:
    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            for name, count in Counter(name for name, _ in pairs).items():
                if count > 1 and name in fields:
                    raise ValueError(f"the record has '{name}' twice; keep one")
        return values

    decoder = json.JSONDecoder(object_pairs_hook=as_object, strict=False)
    with open_text(file, advance) as stream:
        lines = iter(lambda: stream.readline(_MOST_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            place = f"{file}:{number}"
            if len(line) > _MOST_LINE_CHARACTERS:
                raise Refusal(f"{place}: the line has over 256 Mi characters; split the record")
            check_text(line, file, number)
            text = line.lstrip("\ufeff").strip()  # Files that were joined keep their BOMs.
            if text.startswith("["):
                raise Refusal(
                    f"{place}: this is a JSON array, and JSONL has one object on each line; "
                    "convert it, as with jq -c '.[]'"
                )
            try:
                values = decoder.decode(text) if text else {}
            except json.JSONDecodeError as error:
                raise Refusal(
                    f"{place}: invalid JSON at column {error.colno} ({error.msg}); "
                    "JSONL has one whole object on each line"
                ) from None
            except RecursionError:
                raise Refusal(f"{place}: the record nests too deep") from None
            except ValueError as error:
                raise Refusal(f"{place}: {error}") from None
            if not isinstance(values, dict):
                raise Refusal(f"{place}: this is not an object; JSONL has one object on each line")
            yield Record(place, values)


def _read_parquet(file: Path, fields: Collection[str], advance: Advance) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Refusal(f"{file}: Parquet needs pyarrow; pip install 'sennit[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(
            file.absolute(), buffer_size=1 << 20, pre_buffer=False
        ) as table:
            unread = dict.fromkeys(table.schema_arrow.names)
            columns = [name for name in unread if name in fields] or list(unread)[:1]
            size, rows, done = file.stat().st_size, table.metadata.num_rows, 0
            for batch in table.iter_batches(batch_size=256, columns=columns):
                for row, values in enumerate(batch.to_pylist(), done + 1):
                    yield Record(f"{file}, row {row}", unread | values)
                advance(size * (done + len(batch)) // rows - size * done // rows)
                done += len(batch)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Refusal(f"cannot read {file}: {error}") from None
