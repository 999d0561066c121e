"""From conversations (SFT), or pairs of them, to tokens. Only the answers count in the loss."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from sennit._core import Refusal
from sennit.data import streams
from sennit.data.corpus import Advance
from sennit.data.record_files import Record, read_records
from sennit.data.records import FIELDS, SPOKEN_FIELDS
from sennit.data.renderer import Rendered, Renderers
from sennit.data.tokenizer import Tokenizer
from sennit.data.transcripts import Transcript

_MOST_RECORD_CHARACTERS = 1 << 24
_MOST_UNUSED_FIELDS = 32
_BATCH_RECORDS = 256
# This process reads and tokenizes for all of them, and could not keep more busy.
_MOST_RENDERERS = 8
_NO_ANSWER = "there is no answer here to learn; remove the record"

_Tokens = tuple[Sequence[int], bytearray]
"""Those of a text, and which of them count."""


class ChatSettings(NamedTuple):
    """The keys of `data` that decide what becomes of records."""

    seq_len: int
    overlong: str = "error"
    bad_records: str = "error"
    format: str = "chat"

    @property
    def in_pairs(self) -> bool:
        return self.format == "preference"


@dataclass
class TokenBatch:
    """Conversations end to end, and what there is to say of their records."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    is_answer: bytearray = field(default_factory=bytearray)
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    counts: Counter[str] = field(default_factory=Counter)
    unused_fields: dict[str, None] = field(default_factory=dict)
    faults: list[tuple[str, str]] = field(default_factory=list)


class _Line(NamedTuple):
    place: str
    json: str
    fault: str = ""


class ChatReader:
    """Tokenizes the records at one path as a stream, and keeps count."""

    def __init__(self, tokenizer: Tokenizer, renderers: Renderers, settings: ChatSettings) -> None:
        self._tokenizer, self._renderers, self._settings = tokenizer, renderers, settings
        self._delimiters = None
        if not renderers.source.texts:
            if tokenizer.eos_id is None:
                raise Refusal(f"the tokenizer {tokenizer.name} has no chat template or eos_token")
            self._delimiters = streams.Delimiters(tokenizer, tokenizer.eos_id)
        self._record = "pair" if settings.in_pairs else "conversation"
        self._counts = Counter({f"{self._record}s": 0, "truncated": 0, "dropped": 0})
        self._unused_fields: dict[str, None] = {}
        self._bad = streams.BadRecords(settings.bad_records, "data.bad_records=skip")

    def read(self, path: str, files: Sequence[Path], advance: Advance) -> Iterator[TokenBatch]:
        lines = (
            _as_line(record)
            for file in files
            for record in read_records(file, FIELDS, advance, _MOST_RECORD_CHARACTERS)
            if record.values or record.fault
        )
        batches = streams.batches(lines, lambda line: len(line.json), _BATCH_RECORDS)
        kept = 0
        for batch in streams.on_all_cores(self._tokenize, batches, _MOST_RENDERERS):
            for place, fault in batch.faults:
                self._bad.add(place, fault)
            self._counts.update(batch.counts)
            if len(self._unused_fields) <= _MOST_UNUSED_FIELDS:
                self._unused_fields |= batch.unused_fields
            kept += len(batch.lengths)
            yield batch
        if not self._counts[f"{self._record}s"]:
            cause = f" that can be used; {self._bad}" if self._bad.count else ""
            raise Refusal(f"{path} has no records{cause}")
        if not kept:
            seq_len = self._settings.seq_len
            raise Refusal(
                f"{path} has no {self._record} that fits data.seq_len, which is {seq_len}"
            )

    def description(self) -> str:
        counts = {**self._counts, "skipped as bad": self._bad.count}
        text = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"{text}, joined without a chat template" if self._delimiters else text

    def warnings(self) -> list[str]:
        lines = [str(self._bad)] if self._bad.count else []
        if names := [repr(name[:40]) for name in self._unused_fields]:
            more = " and more" if len(names) > _MOST_UNUSED_FIELDS else ""
            lines.append(f"unused fields: {', '.join(names[:_MOST_UNUSED_FIELDS])}{more}")
        closing = self._renderers.after_answer
        if not self._delimiters and self._tokenizer.end_token_in(closing) is None:
            lines.append(_never_stops(closing, self._tokenizer))
        return lines

    def _tokenize(self, lines: list[_Line]) -> TokenBatch:
        """Any thread may call it."""
        batch = TokenBatch()
        # A template may write far more than it is given, so its texts are batched anew.
        for group in streams.batches(self._render(lines), _characters_of, len(lines)):
            texts = [t for _, each in group for whole in each.transcripts for t in _pieces(whole)]
            encoded = iter(self._tokenizer.encode_pieces(texts))
            for place, rendered in group:
                sequences = [self._sequence(each, encoded) for each in rendered.transcripts]
                if fault := rendered.fault or _fault_of(sequences):
                    batch.faults.append((place, fault))
                    if self._settings.bad_records == "error":
                        return batch
                    continue
                batch.counts[f"{self._record}s"] += 1
                batch.counts["cut after their last answer"] += rendered.has_tail
                batch.unused_fields |= dict.fromkeys(rendered.unused_fields)
                for together in [sequences] if self._settings.in_pairs else zip(sequences):
                    self._add(batch, place, together)
        return batch

    def _render(self, lines: list[_Line]) -> Iterator[tuple[str, Rendered]]:
        records = [(line.place, line.json) for line in lines]
        all_rendered = self._renderers.render(records, self._settings.overlong == "error")
        for line, rendered in zip(lines, all_rendered, strict=True):
            if line.fault:
                yield line.place, Rendered(fault=line.fault)
            elif rendered.is_preview and self._fits(rendered):  # Otherwise it is refused as it is.
                [whole] = self._renderers.render([(line.place, line.json)])
                yield line.place, whole
            elif self._delimiters and rendered.transcripts:
                yield line.place, _trimmed(rendered, self._delimiters)
            else:
                yield line.place, rendered

    def _fits(self, preview: Rendered) -> bool:
        [tokens] = self._tokenizer.encode_pieces([preview.transcripts[0].text])
        return len(tokens) <= self._settings.seq_len + 1

    def _sequence(self, transcript: Transcript, encoded: Iterator[Sequence[int]]) -> _Tokens:
        """It takes the transcript's pieces from `encoded`."""
        tokens, *pieces = islice(encoded, len(transcript.cuts))
        cuts = [*self._token_cuts(transcript, tokens, pieces), len(tokens)]
        is_answer = bytearray(len(tokens))
        for begin, end in zip(cuts[::2], cuts[1::2], strict=True):
            is_answer[begin:end] = b"\1" * (end - begin)
        if self._delimiters:  # as a base model knows documents
            start, stop = self._delimiters.before(tokens), self._delimiters.after(tokens[cuts[0] :])
            tokens = [*start, *tokens, *stop]
            is_answer = bytearray(len(start)) + is_answer + b"\1" * len(stop)
        is_answer[:1] = bytes(min(len(tokens), 1))  # nothing predicts it
        return tokens, is_answer

    def _token_cuts(
        self, transcript: Transcript, tokens: Sequence[int], pieces: list[Sequence[int]]
    ) -> Iterator[int]:
        """For each cut, how many tokens the text before it shares with the whole text.

        Mostly the pieces' tokens are the whole's, which spares tokenizing every beginning.
        """
        shared, is_aligned = 0, True
        for cut, piece in zip(transcript.cuts, pieces, strict=False):
            if is_aligned and tokens[shared : shared + len(piece)] == piece:
                shared += len(piece)
            else:
                [before] = self._tokenizer.encode_pieces([transcript.text[:cut]])
                pairs = enumerate(zip(tokens, before, strict=False))
                shared = next((i for i, (a, b) in pairs if a != b), min(len(tokens), len(before)))
                is_aligned = shared == len(before)
            yield shared

    def _add(self, batch: TokenBatch, place: str, sequences: Sequence[_Tokens]) -> None:
        """A conversation, or the two of a pair, which have to fit one sample."""
        seq_len, overlong, *_ = self._settings
        # The last token is only a target, so it takes no space in a sample.
        sizes = [len(tokens) - 1 for tokens, _ in sequences]
        # In a pair that is too long, each side keeps half of the sample, or what the other leaves.
        spaces = [max(seq_len // len(sizes), seq_len - sum(sizes) + size) for size in sizes]
        lengths = [
            is_answer.rfind(1, 0, space + 1) + 1
            for (_, is_answer), space in zip(sequences, spaces, strict=True)
        ]
        if sum(sizes) > seq_len:
            if overlong == "error":
                count = sum(sizes) + len(sizes)
                both = ", with its prompt twice" * self._settings.in_pairs
                raise Refusal(
                    f"{place}: the {self._record} has {count} tokens{both}, and data.seq_len is "
                    f"{seq_len}; raise it, or set data.overlong to truncate or drop"
                )
            if overlong == "drop" or not all(lengths):
                batch.counts["dropped"] += 1
                return
            batch.counts["truncated"] += 1
        for (tokens, is_answer), length in zip(sequences, lengths, strict=True):
            batch.tokens.extend(tokens[:length])
            batch.is_answer += is_answer[:length]
            batch.lengths.append(length)


def _never_stops(closing: str, tokenizer: Tokenizer) -> str:
    """The warning for a template whose `closing` of an answer has no token to stop at."""
    cause, remedy = "which has no special or added token", "the eos_token, or with a new token"
    if tokenizer.setting("split_special_tokens"):  # as `bytes` and its exports do
        cause = "but the tokenizer encodes its eos_token and other special tokens as plain text"
        remedy = "a new token"
    return (
        f"the chat template ends an answer with {closing[:40]!r}, {cause}, so generation will not "
        f"stop there; end answers with {remedy}, such as <|eot|>, that you list in data.add_tokens"
    )


def _trimmed(rendered: Rendered, delimiters: streams.Delimiters) -> Rendered:
    """Without the end tokens that plain completions spell themselves."""
    transcripts, fault = [], ""
    for text, (begin, _) in rendered.transcripts:
        trimmed = text[:begin] + delimiters.trimmed(text[begin:])
        transcripts.append(Transcript(trimmed, [begin, len(trimmed)]))
        if delimiters.is_only_end(trimmed[begin:]):
            fault = _NO_ANSWER
    return rendered._replace(transcripts=transcripts, fault=fault)


def _as_line(record: Record) -> _Line:
    """A bad record keeps its turn, so that faults are met in the order of the file."""
    place, values, fault = record
    try:
        needed = {name: value if name in FIELDS else None for name, value in values.items()}
        try:
            text = json.dumps(needed, ensure_ascii=False)
        except TypeError:
            text = json.dumps(_with_notes_as_text(needed), ensure_ascii=False)
    except TypeError as error:
        cause = f"the row holds what is neither text nor a number ({error}); store it as a string"
        return _Line(place, "{}", cause)
    except RecursionError:
        return _Line(place, "{}", "the record nests too deep")
    if len(text) > _MOST_RECORD_CHARACTERS:
        return _Line(place, "{}", "the record has over 16 Mi characters; split it")
    return _Line(place, text, fault)


def _with_notes_as_text(row: dict[str, Any]) -> dict[str, Any]:
    """A table's messages may carry timestamps and the like.

    Within what is said they stay, to be refused, since the table has lost how they were spelled.
    """

    def plain(message: object) -> object:
        if not isinstance(message, dict):
            return message
        notes = {name: value for name, value in message.items() if name not in SPOKEN_FIELDS}
        return message | json.loads(json.dumps(notes, default=str))

    names = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
    return row | {n: list(map(plain, row[n])) for n in names if isinstance(row.get(n), list)}


def _characters_of(record: tuple[str, Rendered]) -> int:
    return sum(len(transcript.text) for transcript in record[1].transcripts)


def _pieces(transcript: Transcript) -> list[str]:
    """The whole text, and then what lies before each cut but the last."""
    text, cuts = transcript
    return [text, *(text[begin:end] for begin, end in pairwise([0, *cuts[:-1]]))]


def _fault_of(sequences: list[_Tokens]) -> str:
    is_sound = all(1 in is_answer for _, is_answer in sequences)
    return "" if is_sound else _NO_ANSWER
