"""`data.format: chat`: from records of conversations to tokens, of which the answers count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit._core import Refusal
from sennit.data.chat_template import ChatTemplate, Message, find_chat_template
from sennit.data.corpus import checked_string, find_files, holds_records, names_in, read_records
from sennit.data.tokenizer import Tokenizer

_FIELDS = ("messages", "prompt", "completion", "tools")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


@dataclass
class _Transcript:
    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)
    """Where in the text each begins and ends."""


class Conversations:
    """Those at a path, tokenized and end to end."""

    def __init__(self, path: str, tokenizer: Tokenizer, seq_len: int, overlong: str) -> None:
        self.tokens, self.is_answer = bytearray(), bytearray()
        self.ends: list[int] = []
        self._tokenizer, self._template = tokenizer, find_chat_template(tokenizer)
        self._seq_len, self._overlong = seq_len, overlong
        self._counts = dict.fromkeys(("conversations", "truncated", "dropped"), 0)
        for file in find_files([path]):
            if not holds_records(file):
                raise Refusal(f"{file} is neither .jsonl nor .parquet, as data.format chat needs")
            for place, values in read_records(file, _FIELDS, advance=lambda _: None):
                try:
                    self._add_record(values)
                except ValueError as error:
                    raise Refusal(f"{place}: {error}") from None
        if not self._counts["conversations"]:
            raise Refusal(f"{path} has no records")
        if not self.ends:
            raise Refusal(f"{path} has no conversation that fits data.seq_len, which is {seq_len}")

    def __str__(self) -> str:
        text = ", ".join(f"{count} {what}" for what, count in self._counts.items() if count)
        return text if self._template else f"{text}, joined without a chat template"

    def _add_record(self, record: dict[str, Any]) -> None:
        if not record:
            return
        self._counts["conversations"] += 1
        messages, first_answer = _messages_of(record)
        if self._template is not None:
            for each in _transcribe(self._template, messages, first_answer, record.get("tools")):
                self._add(*self._tokenize(each))
        elif isinstance(record.get("prompt"), str) and isinstance(record["completion"], str):
            self._add(*self._join(record["prompt"], record["completion"]))
        else:
            raise ValueError(
                f"messages need a chat template, and the tokenizer {self._tokenizer.name} has "
                "none; set data.tokenizer to a copy of it with a chat_template.jinja"
            )

    def _tokenize(self, transcript: _Transcript) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The text is tokenized whole, and an answer begins where it parts from its prompt."""
        text = checked_string(transcript.text, "the conversation")
        cuts = [cut for answer in transcript.answers for cut in answer]
        prefixes = self._tokenizer.encode_pieces([text[:cut] for cut in cuts])
        tokens = np.asarray(prefixes[-1], np.int32)
        shared = [_common_length(tokens, prefix) for prefix in prefixes]
        is_answer = np.zeros(len(tokens), np.bool_)
        for begin, end in zip(shared[::2], shared[1::2], strict=True):
            is_answer[begin:end] = True
        return tokens, is_answer

    def _join(self, prompt: str, completion: str) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """As a base model knows documents."""
        start, end = self._tokenizer.start_ids, self._tokenizer.eos_id
        if end is None:
            raise ValueError(f"{self._tokenizer.name} has no chat template, and no eos_token")
        text = prompt + completion
        tokens, is_answer = self._tokenize(_Transcript(text, [(len(prompt), len(text))]))
        return (
            np.array([*start, *tokens, end], np.int32),
            np.array([*(False for _ in start), *is_answer, True]),
        )

    def _add(self, tokens: NDArray[np.int32], is_answer: NDArray[np.bool_]) -> None:
        is_answer[:1] = False  # nothing predicts it
        if not is_answer.any():
            raise ValueError("there is no answer here to learn; remove the record")
        # The last token is only a target, so it takes no room in a sample.
        if len(tokens) > (room := self._seq_len + 1):
            if self._overlong == "error":
                raise ValueError(
                    f"the conversation has {len(tokens)} tokens, and data.seq_len is "
                    f"{self._seq_len}; raise it, or set data.overlong to truncate or drop"
                )
            if self._overlong == "drop" or not is_answer[:room].any():
                self._counts["dropped"] += 1
                return
            self._counts["truncated"] += 1
        length = int(np.flatnonzero(is_answer[:room])[-1]) + 1
        self.tokens += tokens[:length].tobytes()
        self.is_answer += is_answer[:length].tobytes()
        self.ends.append(len(self.is_answer))


def _common_length(tokens: NDArray[np.int32], other: Sequence[int]) -> int:
    length = min(len(tokens), len(other))
    differences = np.flatnonzero(tokens[:length] != np.asarray(other)[:length])
    return int(differences[0]) if len(differences) else length


def _transcribe(
    template: ChatTemplate, messages: Sequence[Message], first_answer: int, tools: object
) -> Iterator[_Transcript]:
    """Each answer follows the very prompt that the model would be given for it.

    Mostly that is one text. A template that rewrites earlier turns, as Qwen3's does, gives several.
    """
    transcript = _Transcript()
    for i, message in enumerate(messages):
        if i < first_answer or message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt = template.render(messages[:i], tools, as_prompt=True) if i else ""
        answered = template.render(messages[: i + 1], tools, as_prompt=False)
        if not answered.startswith(prompt):
            raise ValueError(
                f"the chat template's prompt for message {i + 1} is not how it begins that "
                "message, so the answer cannot be told from it; use another template"
            )
        if not prompt.startswith(transcript.text):
            yield transcript
            transcript = _Transcript()
        transcript.text = answered
        transcript.answers.append((len(prompt), len(answered)))
    if not transcript.answers:
        raise ValueError("there is no message of the assistant to learn; remove the record")
    yield transcript


def _messages_of(record: dict[str, Any]) -> tuple[list[Message], int]:
    """The messages, and how many of them are only a prompt."""
    if record.get("messages") is not None:
        if record.get("completion") is not None:
            raise ValueError("the record has both 'messages' and 'completion'; keep one form")
        return _checked_messages(record, "messages"), 0
    if "prompt" not in record or "completion" not in record:
        raise ValueError(
            f"the record needs a value for 'messages', or for 'prompt' and 'completion'; "
            f"it has {names_in(record)}"
        )
    prompt = _checked_messages(record, "prompt", text_role="user")
    return prompt + _checked_messages(record, "completion", text_role="assistant"), len(prompt)


def _checked_messages(record: dict[str, Any], name: str, text_role: str = "") -> list[Message]:
    value = record[name]
    if value is None:
        raise ValueError(f"'{name}' is null")
    if text_role and isinstance(value, str):
        return [{"role": text_role, "content": value}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(f"'{name}' is not a list of objects with a role and a content")
    return [_checked_message(each, f"message {i} of '{name}'") for i, each in enumerate(value, 1)]


def _checked_message(message: Message, what: str) -> Message:
    # Tables give every message each field that any has, and templates ask which are there.
    message = {name: value for name, value in message.items() if value is not None}
    if message.get("role") not in _ROLES:
        role = f"the role {str(message['role'])[:40]!r}" if "role" in message else "no role"
        raise ValueError(f"{what} has {role}; roles are {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{what} has a weight that is neither 0 nor 1")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        content = "".join(_text_of(part, what) for part in content)
    return message | {"content": checked_string(content, f"the content of {what}")}


def _text_of(part: object, what: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"{what} has content that is not text")
