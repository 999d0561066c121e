"""What a config adds to its tokenizer: new tokens, and a chat template."""

from pathlib import Path

from sennit._core import Refusal
from sennit.config import Config
from sennit.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_from_files
from sennit.data.tokenizer_files import files_of_bytes, with_templates, with_tokens
from sennit.files import read_bytes

_MOST_TEMPLATE_BYTES = 1 << 20


def has_additions(config: Config) -> bool:
    return bool(config["data.add_tokens"] or config["data.chat_template"])


def with_additions(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    if not has_additions(config):
        return tokenizer
    name, files = tokenizer.name, tokenizer.files()
    if not files:  # `bytes` has none, and is known by its name
        name, files = f"{name}, with additions", files_of_bytes()
    if config["data.add_tokens"]:
        files = with_tokens(name, files, config["data.add_tokens"])
    if config["data.chat_template"]:
        files = with_templates(name, files, _templates_in(config["data.chat_template"]))
    extended = tokenizer_from_files(name, files)
    extended.new_tokens = extended.vocab_size - tokenizer.vocab_size
    extended.declared_tokens = 0 if extended.new_tokens else tokenizer.declared_tokens
    return extended


def _templates_in(source: str) -> dict[str, str]:
    from sennit.data.chat_template import find_template_source

    if _is_template(source):
        return {"default": source}
    if is_template_file(source):
        try:
            text = read_bytes(Path(source), _MOST_TEMPLATE_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Refusal(f"data.chat_template: {source} is not UTF-8 ({error.reason})") from None
        if not _is_template(text):
            raise Refusal(f"data.chat_template: {source} is not a Jinja template")
        return {"default": text}
    if source.endswith((".jinja", ".j2")):
        raise Refusal(f"data.chat_template: {source} does not exist")
    try:
        templates = find_template_source(load_tokenizer(source)).texts
    except Refusal as refusal:
        raise Refusal(f"data.chat_template: {refusal}") from None
    if not templates:
        raise Refusal(f"data.chat_template: the tokenizer {source} has no chat template")
    return templates


def is_template_file(source: str) -> bool:
    return not _is_template(source) and Path(source).is_file() and not source.endswith(".json")


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
