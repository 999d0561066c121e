"""Reads the records of JSONL, JSON and Parquet files, as streams."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from sennit._core import Refusal
from sennit.data.corpus import Advance, fault_in_text, format_of, open_text

_CHUNK_CHARACTERS = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their BOMs.
_IF_NOT_LINES = "; JSONL has one whole object on each line, and other JSON is named .json"
_IF_LINES = "; fix it, or name the file .jsonl if it has a record on each line"


class Record(NamedTuple):
    place: str
    """Such as corpus.jsonl:12."""
    values: dict[str, Any]
    """Empty for a blank line, and with a fault."""
    fault: str = ""
    """Why it cannot be read. The next one may well be."""


def holds_records(file: Path) -> bool:
    return format_of(file) in (".jsonl", ".ndjson", ".json", ".parquet")


def read_records(
    file: Path, fields: Collection[str], advance: Advance, most_characters: int
) -> Iterator[Record]:
    """Values other than those of `fields` may be None.

    Damage after which the next record cannot be found is a refusal.
    """
    if format_of(file) == ".parquet":
        yield from _read_parquet(file, fields, advance)
        return
    with open_text(file, advance) as stream:
        reader = _JsonFile(file, stream, fields, most_characters)
        yield from reader.values() if format_of(file) == ".json" else reader.lines()


class _JsonFile:
    """Python's parser reads each record, from a window that moves through the file."""

    def __init__(
        self, file: Path, stream: TextIO, fields: Collection[str], most_characters: int
    ) -> None:
        self._file, self._stream = file, stream
        self._fields, self._most = fields, most_characters
        self._decoder = json.JSONDecoder(object_pairs_hook=self._as_object, strict=False)
        self._too_long = f"the record has over {most_characters >> 20} Mi characters; split it"
        self._window, self._at, self._line = "", 0, 1
        self._doubled: str | None = None

    def lines(self) -> Iterator[Record]:
        """A record on each line, so that a damaged one harms no other."""
        while text := self._stream.readline(self._most + 1):
            yield self._line_as_record(text)
            while len(text) > self._most and not text.endswith("\n"):
                text = self._stream.readline(self._most + 1)
            self._line += 1

    def _line_as_record(self, text: str) -> Record:
        place = f"{self._file}:{self._line}"
        if len(text) > self._most:
            return Record(place, {}, self._too_long)
        text, self._doubled = text.lstrip("\ufeff").strip(), None
        try:
            return self._record(place, self._decoder.decode(text) if text else {}, text)
        except (ValueError, RecursionError) as error:
            column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            return Record(place, {}, _fault_of(error, text, column, _IF_NOT_LINES))

    def values(self) -> Iterator[Record]:
        """Records and arrays of them, however they lie on lines."""
        numbers = count(1)
        while self._peek():
            if not self._takes("["):
                yield self._value(next(numbers))
                continue
            while not self._takes("]"):
                yield self._value(next(numbers))
                if not self._takes(",") and self._peek() != "]":
                    raise Refusal(
                        f"{self._file}:{self._line}: invalid JSON (the array lacks a comma, or "
                        "its closing bracket)"
                    )

    def _value(self, number: int) -> Record:
        self._peek()
        # A whole array may be one line.
        place = f"{self._file}:{self._line}, record {number}"
        while True:
            self._doubled = None
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
                return self._record(place, value, self._advance_to(end))
            except json.JSONDecodeError as error:
                # The window may end within a string, a word or an escape.
                is_cut = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._window)
                if is_cut and len(self._window) - self._at > self._most:
                    raise Refusal(f"{place}: {self._too_long}") from None
                if not is_cut or not self._widen():
                    line = self._line + self._window.count("\n", self._at, error.pos)
                    fault = _fault_of(
                        error, self._window[self._at :], f" on line {line}", _IF_LINES
                    )
                    raise Refusal(f"{place}: {fault}") from None
            except (ValueError, RecursionError) as error:
                raise Refusal(f"{place}: {_fault_of(error, '', '')}") from None

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the file's end."""
        while not (found := _NOT_SPACE.search(self._window, self._at)):
            self._advance_to(len(self._window))
            if not self._widen():
                return ""
        self._advance_to(found.start())
        return found[0]

    def _takes(self, character: str) -> bool:
        return self._peek() == character and bool(self._advance_to(self._at + 1))

    def _advance_to(self, end: int) -> str:
        passed, self._at = self._window[self._at : end], end
        self._line += passed.count("\n")
        return passed

    def _widen(self) -> bool:
        """By as much as it holds, so that a long record is parsed only a few times."""
        more = self._stream.read(max(_CHUNK_CHARACTERS, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _as_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            counts = Counter(name for name, _ in pairs if name in self._fields)
            self._doubled = next((name for name in counts if counts[name] > 1), self._doubled)
        return values

    def _record(self, place: str, value: object, text: str) -> Record:
        if found := fault_in_text(text):
            return Record(place, {}, found[1])
        if self._doubled:
            return Record(place, {}, f"the record has '{self._doubled}' twice; keep one")
        if not isinstance(value, dict):
            remedy = _IF_NOT_LINES if format_of(self._file) != ".json" else ""
            return Record(place, {}, f"this is not an object, as a record has to be{remedy}")
        return Record(place, value)


def _fault_of(error: Exception, text: str, where: str, remedy: str = "") -> str:
    if found := fault_in_text(text):
        return found[1]
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON{where} ({error.msg}){remedy}"
    return "the record nests too deep" if isinstance(error, RecursionError) else str(error)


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
            row_type = pyarrow.struct([table.schema_arrow.field(name) for name in columns])
            size, rows, done = file.stat().st_size, table.metadata.num_rows, 0
            for batch in table.iter_batches(batch_size=256, columns=columns):
                for row, values in enumerate(batch.to_pylist(), done + 1):
                    yield Record(f"{file}, row {row}", unread | _as_json(values, row_type))
                advance(size * (done + len(batch)) // rows - size * done // rows)
                done += len(batch)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Refusal(f"cannot read {file}: {error}") from None


def _as_json(value: Any, arrow_type: Any) -> Any:
    """The value as JSON would have had it before it became a table."""
    from pyarrow import types

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", "").endswith("json"):
        return json.loads(value)
    if types.is_map(arrow_type):
        return {key: _as_json(item, arrow_type.item_type) for key, item in value}
    if types.is_struct(arrow_type):
        # A struct has the fields of all rows, and nulls in those that its own row lacked.
        given = (field for field in arrow_type if value[field.name] is not None)
        return {field.name: _as_json(value[field.name], field.type) for field in given}
    if isinstance(value, list):
        return [_as_json(item, arrow_type.value_type) for item in value]
    return value
