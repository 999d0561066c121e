"""A tokenizer's chat template, rendered as Hugging Face's transformers renders it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.sandbox

from sennit._core import Refusal
from sennit.data.tokenizer import Tokenizer
from sennit.data.tokenizer_files import TEMPLATE

Message = dict[str, Any]

PLACEHOLDER = "4628195037000000"
"""Stands for a text whose place is wanted. Digits pass through every filter that a template has."""
SOME_ANSWER: Message = {"role": "assistant", "content": PLACEHOLDER}

# Some templates write today's date, but a run has to meet the same tokens when it resumes.
_TODAY = datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MOST_CHARACTERS = 1 << 25


class TemplateSource(NamedTuple):
    """All that rendering needs of a tokenizer, as plain data."""

    tokenizer: str
    texts: dict[str, str]
    """The templates, by name. One is the default, unless the tokenizer has no template."""
    special_tokens: dict[str, str]


class Rejection(ValueError):
    """The template itself says what it has against a conversation."""


class ChatTemplate:
    def __init__(self, source: TemplateSource) -> None:
        self._special_tokens = source.special_tokens
        self._text = "".join(source.texts.values())
        # A template comes with a download, so it may not reach beyond its arguments.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_reject, strftime_now=_TODAY.strftime)
        try:
            self._templates = {
                name: environment.from_string(_GENERATION_TAG.sub(_as_plain_block, text))
                for name, text in source.texts.items()
            }
        # Jinja leaves some faults, such as a break outside a loop, for Python's compiler to find.
        except (jinja2.TemplateError, SyntaxError, ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, SyntaxError) else error
            raise Refusal(f"the chat template of {source.tokenizer} is invalid: {cause}") from None

    def mentions(self, word: str) -> bool:
        return word in self._text and bool(
            re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self._text)
        )

    def names_role(self, role: str) -> bool:
        """Whether it compares a role with this one. The bare word may well be a field's name."""
        compared = r"""role['"\])\s]*(==|!=|(not\s+)?in)[\s\[(]*(['"]\w+['"],\s*)*"""
        return bool(re.search(rf"""{compared}['"]{role}['"]""", self._text))

    def closing(self) -> str:
        """What the template writes after an answer's own words."""
        return self._example().partition(PLACEHOLDER)[2]

    def end_of_turn(self) -> str:
        """The token that closes an answer, such as <|im_end|>. Empty if none is to be seen."""
        end = re.match(r"\s*(<[^<>\s]+>)", self.closing())
        return end[1] if end else ""

    def start_of_text(self) -> str:
        """The BOS, if the template writes it first, and there alone."""
        start, text = self._special_tokens.get("bos_token", ""), self._example()
        return start if text.startswith(start) and text.count(start) == 1 else ""

    def _example(self) -> str:
        try:
            return self.render([{"role": "user", "content": "Hello"}, SOME_ANSWER], None, False)
        except ValueError:
            return ""

    def render(
        self,
        messages: Sequence[Message],
        tools: object,
        as_prompt: bool,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """With `as_prompt`, the text ends where the model's next answer would begin."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        try:
            text = self._templates[name].render(
                {**self._special_tokens, "documents": None, **(variables or {})},
                messages=messages,
                tools=tools,
                add_generation_prompt=as_prompt,
            )
        except (Rejection, MemoryError):
            raise
        except Exception as error:  # A template is a program, and fails in any of Python's ways.
            cause = f"{error!s:.300}"
            raise ValueError(f"the chat template fails on this conversation: {cause}") from None
        if len(text) > _MOST_CHARACTERS:
            raise Refusal("the chat template writes over 32 Mi characters; use another template")
        return text


def find_template_source(tokenizer: Tokenizer) -> TemplateSource:
    file = tokenizer.files().get(TEMPLATE)
    try:
        match tokenizer.setting("chat_template") if file is None else file.decode("utf-8-sig"):
            case None:
                texts = {}
            case str(text):
                texts = {"default": text}
            case named:
                texts = {str(each["name"]): str(each["template"]) for each in named}
                texts = {"default": texts["default"], **texts}
    except (UnicodeDecodeError, LookupError, TypeError) as error:
        raise Refusal(f"{tokenizer.name} has a damaged chat template: {error!r}") from None
    return TemplateSource(tokenizer.name, texts, tokenizer.special_tokens())


def _as_plain_block(tag: re.Match[str]) -> str:
    """{% generation %} marks answers, which are found without it."""
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _reject(message: str) -> NoReturn:
    raise Rejection(f"the chat template rejects this conversation: {message!s:.300}")
