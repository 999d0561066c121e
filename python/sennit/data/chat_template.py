"""A tokenizer's chat template, rendered as Hugging Face's transformers renders it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from sennit._core import Refusal
from sennit.data.tokenizer import Tokenizer

Message = dict[str, Any]

# Some templates write today's date, but a run has to meet the same tokens when it resumes.
_TODAY = datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, sources: Mapping[str, str]) -> None:
        self._special_tokens = tokenizer.special_tokens()
        # A template comes with a download, so it may not reach beyond its arguments.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_reject, strftime_now=_TODAY.strftime)
        try:
            self._templates = {
                name: environment.from_string(_GENERATION_TAG.sub(_as_plain_block, source))
                for name, source in sources.items()
            }
        except (jinja2.TemplateError, RecursionError) as error:
            raise Refusal(f"the chat template of {tokenizer.name} is invalid: {error}") from None

    def render(self, messages: Sequence[Message], tools: object, as_prompt: bool) -> str:
        """With `as_prompt`, the text ends where the model's next answer would begin."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        try:
            return self._templates[name].render(
                self._special_tokens,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=as_prompt,
            )
        except Exception as error:  # A template is a program, and fails in any of Python's ways.
            raise ValueError(f"the chat template rejects this conversation: {error}") from None


def find_chat_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    file = tokenizer.files().get("chat_template.jinja")
    try:
        match tokenizer.setting("chat_template") if file is None else file.decode("utf-8-sig"):
            case None:
                return None
            case str(source):
                sources = {"default": source}
            case named:
                sources = {each["name"]: str(each["template"]) for each in named}
        return ChatTemplate(tokenizer, {"default": sources["default"], **sources})
    except (UnicodeDecodeError, LookupError, TypeError) as error:
        raise Refusal(f"{tokenizer.name} has a damaged chat template: {error!r}") from None


def _as_plain_block(tag: re.Match[str]) -> str:
    """{% generation %} marks answers, which are found without it."""
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
