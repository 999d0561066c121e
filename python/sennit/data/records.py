"""Brings the records of OpenAI, TRL, ShareGPT and Alpaca to one form, which is OpenAI's.

A field to which those tools, axolotl or LLaMA-Factory give a meaning is honoured, or the record is
refused with a ValueError. The names of all others are collected, to be listed as unused.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sennit.data.chat_template import Message
from sennit.data.corpus import checked_string, names_in
from sennit.data.pairs import SIDES

MOST_MESSAGES = 4096
THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read, so a message with reasoning has it in all."""

_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_TOKENIZED = ("input_ids", "completion_mask", "assistant_masks")
_VERDICTS = ("label", "kto_tag")
_FALSE = ("false", "no", "0", "0.0", "-1")
"""A verdict that has been through a table may be a number or a word."""
_TEXTS = ("prompt", "completion", "instruction", "input", "output")
FIELDS = frozenset(
    (
        *("messages", "conversations", "history", "system", *_TEXTS, *SIDES),
        *("tools", "functions", "parallel_tool_calls", "chat_template_kwargs"),
        *("role", "content", "from", "value", *_MEDIA, *_TOKENIZED, *_VERDICTS),
    )
)
"""Those whose values are needed, and which an object may not have twice."""

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_CALLERS = ("function_call", "tool_call")
"""Speakers whose content is the assistant's calls."""
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_results"), "tool"),
}
RESULT_ROLES = ("tool", "function", "ipython")
_FLAGS = ("weight", "loss_weight", "train", "training", "loss", "masked")
"""Whether a message counts in the loss. The last says the opposite."""
_SPAN_FLAGS = ("train_detail", "training_detail", "train_details", "reasoning_training_detail")
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS}
SPOKEN_FIELDS = ("content", "value", "refusal", "tool_calls", "function_call", *REASONING_FIELDS)
"""Those of a message, as it is given, that hold what is said."""
_PART_TEXTS = ("text", "value", "content", "refusal")
_PART_FIELDS = {"type", "cache_control", *_PART_TEXTS, *_FLAGS}
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]
    """The indices of the messages that count in the loss, in order. There is at least one."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, such as enable_thinking."""
    is_plain: bool = False
    """Whether it was only a prompt and a completion, as two strings."""


def read_conversation(record: dict[str, Any]) -> tuple[Conversation, list[str]]:
    """The conversation, and the record's fields that have no part in it."""
    given = {name: _as_text(value) if name in _TEXTS else value for name, value in record.items()}
    left = {name: value for name, value in given.items() if value is not None}
    _refuse_other_kinds(left)
    is_sharegpt = "conversations" in left
    is_plain = all(isinstance(left.get(name), str) for name in ("prompt", "completion"))
    turns = list(_take_turns(left, record))
    if len(turns) > MOST_MESSAGES:
        raise ValueError(f"the record has {len(turns)} messages, and the most is {MOST_MESSAGES}")
    if system := checked_string(left.pop("system", ""), "'system'"):
        turns = _with_system(turns, system)
    messages = [message for message, _ in turns]
    answers = [i for i, (_, counts) in enumerate(turns) if counts]
    if not answers:
        raise ValueError("there is no message of the assistant to learn; remove the record")
    tools, variables = _take_tools(left, is_sharegpt), _take_variables(left)
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    if left.pop("parallel_tool_calls", True) is False and any(len(each) > 1 for each in calls):
        raise ValueError("'parallel_tool_calls' is false, but a message has several calls")
    for each in calls:
        each[:] = [_with_parsed_arguments(_without_fillers(call, tools or [])) for call in each]
    is_plain = is_plain and not system and not tools
    unread = [name for name in record if name not in FIELDS or left.get(name) not in (None, "", [])]
    return Conversation(messages, answers, tools, variables, is_plain), unread


def template_fields(conversation: Conversation) -> list[str]:
    """The names in it that only a template can give a meaning."""
    names = (name for message in conversation.messages for name in message)
    return [*(name for name in names if name not in _MESSAGE_FIELDS), *conversation.variables]


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """Templates take both with and without OpenAI's envelope, so each stays as it was given."""
    function: dict[str, Any] = call_or_tool.get("function", call_or_tool)
    return function


def with_function(call_or_tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    changed = function_of(call_or_tool) | changes
    return call_or_tool | {"function": changed} if "function" in call_or_tool else changed


def enveloped(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in call_or_tool:
        return {"type": "function"} | call_or_tool
    outer = {name: value for name, value in call_or_tool.items() if name in ("id", "type")}
    inner = {name: value for name, value in call_or_tool.items() if name not in outer}
    return {"type": "function", **outer, "function": inner}


def _refuse_other_kinds(fields: dict[str, Any]) -> None:
    for name in _MEDIA:
        if fields.get(name):
            raise ValueError(f"the record has '{name}', and only text can be trained on")
    for name in _TOKENIZED:
        if name in fields:
            raise ValueError(f"the record has '{name}', so it is tokenized already; give its text")
    for name in _VERDICTS:
        if str(fields.get(name)).strip().lower() in _FALSE:
            raise ValueError(f"'{name}' is false, so the answer is one to avoid; remove it")
    # Sets such as UltraFeedback repeat the chosen conversation as 'messages', for SFT.
    is_repeated = fields.get("chosen") and fields["chosen"] == fields.get("messages")
    if (names := [name for name in SIDES if fields.get(name)]) and not is_repeated:
        raise ValueError(
            f"the record has {names_in(names)}; set data.format to preference, or else make the "
            "chosen answer its last message, and remove both fields"
        )


def _as_text(value: object) -> object:
    """Tables turn a text such as 4 into a number, and pandas writes a missing one as NaN."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return json.dumps(value) if type(value) in (int, float) else value


_Turn = tuple[Message, bool]
"""A message, and whether it counts in the loss."""


def _take_turns(fields: dict[str, Any], record: dict[str, Any]) -> Iterator[_Turn]:
    """Removes from `fields` those of the record's form."""
    # A table that mixes forms gives each row the columns of all, so the values decide.
    is_trl = "completion" in fields or ("prompt" in fields and "output" not in fields)
    if "messages" in fields or "conversations" in fields:
        name = "messages" if "messages" in fields else "conversations"
        if "completion" in fields:
            raise ValueError(f"the record has both '{name}' and 'completion'; keep one form")
        yield from _turns_of(fields.pop(name), name)
    elif is_trl and "prompt" in record and "completion" in record:
        yield from _take_trl_turns(fields)
    elif "instruction" in record and "output" in record:
        yield from _take_alpaca_turns(fields)
    else:
        raise ValueError(
            "the record needs a value for 'messages' or 'conversations', for 'prompt' and "
            f"'completion', or for 'instruction' and 'output'; it has {names_in(record)}"
            + (", and plain text goes through `sennit prepare`" if "text" in record else "")
        )


def _take_trl_turns(fields: dict[str, Any]) -> list[_Turn]:
    def take(name: str, role: str) -> list[_Turn]:
        if (value := fields.pop(name, None)) is None:
            raise ValueError(f"'{name}' is null")
        messages = [{"role": role, "content": value}] if isinstance(value, str) else value
        return _turns_of(messages, name)

    prompt, completion = take("prompt", "user"), take("completion", "assistant")
    if [message["role"] for message, _ in prompt[-1:] + completion[:1]] == ["assistant"] * 2:
        raise ValueError(
            "'prompt' ends within the assistant's answer (a prefill), and an answer counts only "
            "as a whole; move its beginning to 'completion'"
        )
    return prompt + completion


def _take_alpaca_turns(fields: dict[str, Any]) -> Iterator[_Turn]:
    asked = [checked_string(fields.pop(n, ""), f"'{n}'") for n in ("instruction", "input")]
    last = ["\n".join(filter(None, asked)), fields.pop("output", "")]
    for pair in [*_list_of(fields.pop("history", None) or [], "'history'"), last]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("'history' is not a list of pairs of a question and its answer")
        names = ["'instruction'", "'output'"] if pair is last else ["a text of 'history'"] * 2
        for role, value, what in zip(("user", "assistant"), pair, names, strict=True):
            if not (text := checked_string(_as_text(value), what)).strip():
                raise ValueError(f"{what} is empty; fill it in, or remove the record")
            yield {"role": role, "content": text}, role == "assistant"


def _with_system(turns: list[_Turn], system: str) -> list[_Turn]:
    if not turns or turns[0][0]["role"] != "system":
        return [({"role": "system", "content": system}, False), *turns]
    if turns[0][0]["content"] != system:
        raise ValueError("the record has 'system', and another system message; keep one")
    return turns


def _turns_of(value: object, name: str) -> list[_Turn]:
    turns: dict[str, _Turn] = {}
    for number, given in enumerate(_objects_of(value, f"'{name}'"), 1):
        what = f"message {number} of '{name}'"
        # Tables give every message each field that any has, and templates ask which are there.
        fields = {key: value for key, value in given.items() if value is not None}
        message = _message_of(fields, what, has_content="content" in given or "value" in given)
        counts = _take_flags(message, fields, what) and name != "prompt"
        before, counted = next(reversed(turns.values()), ({}, False))
        if _speaker_of(fields) in _CALLERS and before.get("role") == "assistant":
            # ms-swift gives each call of one answer a message of its own.
            if counts != counted:
                raise ValueError(f"{what} is flagged unlike the rest of its answer; flag all alike")
            calls = before.get("tool_calls", []) + message.get("tool_calls", [])
            before |= message | before | ({"tool_calls": calls} if calls else {})
        else:
            turns[what] = message, counts
    for what, (message, counts) in turns.items():
        if counts and says_nothing(message):
            raise ValueError(
                f"{what} is an answer with no text, tool calls or reasoning{_strays_in(message)}; "
                "fill it in, or remove the record"
            )
    return list(turns.values())


def says_nothing(answer: Message) -> bool:
    """Training on such an answer would teach a model to stop at once."""
    text = answer["content"] + answer.get(REASONING_FIELDS[0], "")
    words = text.replace(THINK, "").replace(END_THINK, "")
    return not words.strip() and "tool_calls" not in answer


def _strays_in(message: Message) -> str:
    """A misspelled field is the usual cause of a missing one."""
    names = [name for name in message if name not in _MESSAGE_FIELDS]
    return f" (it has {names_in(names)})" if names else ""


def _speaker_of(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).lower()


def _message_of(fields: dict[str, Any], what: str, has_content: bool) -> Message:
    """With `has_content`, the message has that field, even if only as a null."""
    message, speaker = dict(fields), _speaker_of(fields)
    named = message.pop("role" if "role" in message else "from", None)
    role = _OTHER_ROLES.get(speaker, speaker)
    if role not in _ROLES:
        given = "no role" if named is None else f"the role {str(named)[:40]!r}"
        raise ValueError(f"{what} has {given}; roles are {', '.join(_ROLES)}")
    for name in _MEDIA:
        if message.get(name):
            raise ValueError(f"{what} has '{name}', and only text can be trained on")
    content = _as_text(message.pop("content" if "content" in message else "value", None))
    calls = _objects_of(message.pop("tool_calls", None) or [], f"'tool_calls' of {what}")
    if older := message.pop("function_call", None):
        calls += map(enveloped, _objects_of(older, f"'function_call' of {what}"))
    if speaker in _CALLERS:
        calls, content = [*calls, *map(enveloped, _objects_of(content, f"the call of {what}"))], ""
    if refusal := message.pop("refusal", None):
        content = _text_of(content or "", what) + checked_string(refusal, f"the refusal of {what}")
    thoughts = dict.fromkeys(_text_of(message.pop(name, ""), what) for name in REASONING_FIELDS)
    if reasoning := "".join(thoughts):
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if calls:
        message["tool_calls"] = [_checked_call(call, what) for call in calls]
    if (calls or reasoning) and role != "assistant":
        raise ValueError(f"{what} has tool calls or reasoning, but is not the assistant's")
    if content is None:
        # A tool may return null, which a table cannot tell from nothing.
        if role in RESULT_ROLES and (has_content or not _strays_in(message)):
            content = "null"
        elif calls or reasoning:
            content = ""
        else:
            raise ValueError(f"{what} has no 'content'{_strays_in(message)}; give it its text")
    return {"role": role, **_content_of(content, role, what), **message}


def _content_of(content: object, role: str, what: str) -> Message:
    """The fields of a message that its content gives."""
    parts = _parts_of(content)
    if role in RESULT_ROLES and not parts and not isinstance(content, str):
        return {"content": json.dumps(content) if isinstance(content, bool) else content}
    text = _text_of(content, what)
    others = [
        name
        for part in parts
        for name, value in part.items()
        if name not in _PART_FIELDS and value not in (None, "", [], {})
    ]
    if others and role in RESULT_ROLES:
        return {"content": content}  # They are part of what the tool returned.
    # No template reads fields of these names, so they are listed as unused.
    return {"content": text} | dict.fromkeys(f"content[].{name}" for name in others)


def _parts_of(content: object) -> list[dict[str, Any]]:
    """Empty unless `content` is a list of parts, as opposed to a list that a tool returned."""
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image")
    if not isinstance(content, list):
        return []
    return [part for part in content if isinstance(part, dict) and part.get("type") in kinds]


def _text_of(content: object, what: str) -> str:
    if not isinstance(content, list):
        return checked_string(content, f"the content of {what}")
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text" | "refusal"}:
                values = (part.get(name) for name in _PART_TEXTS)
                texts.append(next((value for value in values if value is not None), None))
            case _:
                raise ValueError(f"{what} has content that is not text")
    return "".join(checked_string(text, f"a part of {what}") for text in texts)


def _take_flags(message: Message, fields: dict[str, Any], what: str) -> bool:
    """Whether the message counts in the loss. Its flags are removed from it."""

    def verdicts_of(flagged: dict[str, Any]) -> set[bool]:
        flags = {name: flagged[name] for name in _FLAGS if flagged.get(name) is not None}
        for name, value in flags.items():
            if value not in (0, 1):
                raise ValueError(f"{what} has a {name} that is neither 0 nor 1, false nor true")
        return {bool(value) != (name == "masked") for name, value in flags.items()}

    is_assistant = message["role"] == "assistant"
    own = verdicts_of(fields)
    parts = _parts_of(fields.get("content")) + _parts_of(fields.get("reasoning_content"))
    verdicts = own.union(*(verdicts_of(part) or own or {is_assistant} for part in parts))
    if len(verdicts) > 1 or any(fields.get(name) for name in _SPAN_FLAGS):
        raise ValueError(f"{what} is flagged to count in part; flag it as a whole")
    if True in verdicts and not is_assistant:
        raise ValueError(f"{what} is flagged to count in the loss, but is not the assistant's")
    for name in (*_FLAGS, *_SPAN_FLAGS):
        message.pop(name, None)
    return is_assistant and False not in verdicts


def _checked_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    call = _without_nulls(call, spared=("arguments",))
    function = function_of(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{what} has a tool call without a function's name")
    if others := function.keys() - {"name", "arguments", "id", "type", "index"}:
        names = names_in(sorted(others))
        if function.get("arguments") is None:
            raise ValueError(f"a call in {what} has {names} in place of 'arguments'; rename it")
        raise ValueError(f"a call in {what} has {names} beside its 'arguments'; remove that")
    return with_function(call, arguments=function.get("arguments") or {})


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Many templates would write a string as it is, whatever it holds."""
    function = function_of(call)
    what = f"'arguments' of the call of {function['name'][:40]!r}"
    arguments = _parsed(function["arguments"], what)
    if isinstance(arguments, str):
        raise ValueError(f"{what} is encoded as JSON twice; encode the object once")
    if not isinstance(arguments, dict | None):
        raise ValueError(f"{what} is not an object; give each argument its name")
    return with_function(call, arguments=arguments or {})


def _without_fillers(call: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """JSON that was saved from a table has every tool's arguments in each call, as nulls."""
    called = function_of(call)
    for tool in tools:
        match function_of(tool), called["arguments"]:
            case {"name": name, "parameters": {"properties": dict(own)}}, dict(given):
                if name == called["name"]:
                    kept = {k: v for k, v in given.items() if v is not None or k in own}
                    return with_function(call, arguments=kept)
    return call


def _take_tools(fields: dict[str, Any], is_sharegpt: bool) -> list[dict[str, Any]] | None:
    tools = _objects_of(fields.pop("tools", None) or [], "'tools'")
    if is_sharegpt:
        tools = [enveloped(tool) for tool in tools]
    tools += map(enveloped, _objects_of(fields.pop("functions", None) or [], "'functions'"))
    for i, tool in enumerate(tools):
        # A null that is no value of a schema was put there by a table that had other tools too.
        tools[i] = _without_nulls(tool, spared=("default", "const", "examples"))
        if not isinstance(function := function_of(tools[i]), dict) or not function:
            raise ValueError(f"tool {i + 1} is not an object that describes a function")
        if isinstance(parameters := function.get("parameters"), str):
            parsed = _parsed(parameters or "{}", f"'parameters' of tool {i + 1}")
            tools[i] = with_function(tools[i], parameters=parsed)
    return tools or None


def _take_variables(fields: dict[str, Any]) -> dict[str, Any]:
    what = "'chat_template_kwargs'"
    variables = _parsed(fields.pop("chat_template_kwargs", None) or {}, what)
    if not isinstance(variables, dict) or any(name in variables for name in _RESERVED_VARIABLES):
        raise ValueError(f"{what} has to be an object without {names_in(_RESERVED_VARIABLES)}")
    return {name: value for name, value in variables.items() if value is not None}


def _without_nulls(fields: dict[str, Any], spared: tuple[str, ...]) -> dict[str, Any]:
    return {
        name: _without_nulls(value, spared)
        if isinstance(value, dict) and name not in spared
        else value
        for name, value in fields.items()
        if value is not None or name in spared
    }


def _parsed(value: object, what: str) -> Any:
    """Tables keep whatever has no fixed shape as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is a string, but not one of JSON ({error})") from None


def _list_of(value: object, what: str) -> list[Any]:
    if not isinstance(value := _parsed(value, what), list):
        raise ValueError(f"{what} is not a list")
    return value


def _objects_of(value: object, what: str) -> list[dict[str, Any]]:
    """One object stands for a list of one."""
    value = _parsed(value, what) or []
    listed = [value] if isinstance(value, dict) else _list_of(value, what)
    objects = [_parsed(each, what) for each in listed]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError(f"{what} is not a list of objects")
    return objects
