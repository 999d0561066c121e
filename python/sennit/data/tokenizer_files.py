"""A tokenizer's files, settled: as transformers reads them together, and as an export has them.

transformers lets the settings beside tokenizer.json add tokens to it and change how it splits text.
Here they are written into tokenizer.json once, so that it alone decides the ids from then on: in
training, in a checkpoint, and in any reader of an export.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sennit._core import Refusal

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/"
OLDER_SETTINGS = "special_tokens_map.json"
_OLDER_TOKENS = "added_tokens.json"
_MODEL_SETTINGS = "config.json"
PATTERNS = (
    *(DEFINITION, SETTINGS, TEMPLATE, OLDER_SETTINGS, _OLDER_TOKENS, _MODEL_SETTINGS),
    f"{NAMED_TEMPLATES}*.jinja",
)

# In the order in which transformers gives them ids, if they have none.
NAMED_TOKENS = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"}
_INFILLING = {"prefix": "▁<PRE>", "middle": "▁<MID>", "suffix": "▁<SUF>", "eot": "▁<EOT>"}
# What each of transformers' classes takes for a setting that is left out.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA | {f"{name}_token": text for name, text in _INFILLING.items()},
    "GemmaTokenizer": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad")},
    "GPT2Tokenizer": _END_OF_TEXT,
    "GPTNeoXTokenizer": _END_OF_TEXT,
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
# Where no class is named, transformers gives these a byte-level one, which heeds add_prefix_space.
_BYTE_LEVEL_MODELS = (
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "codegen", "dbrx", "mpt", "olmo", "olmoe", "opt"),
    *("phi", "starcoder2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
)
_UNNAMED_BYTE_LEVEL = "byte-level"
# An export leaves these out: they are in its tokenizer.json already, or name code or other files.
_SPENT_SETTINGS = (
    *("legacy", "add_bos_token", "add_eos_token", "from_slow", "auto_map", "backend"),
    *("tokenizer_file", "vocab_file", "merges_file", "fast_tokenizer_files", "name_or_path"),
    *("model_specific_special_tokens", *_TOKEN_LISTS),
)

_Json = dict[str, Any]


def read_object(name: str, files: Mapping[str, bytes], file: str) -> _Json:
    """One of the tokenizer's JSON files, or nothing if it lacks that."""
    try:
        content = json.loads(files.get(file, b"{}"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the tokenizer {name} has a damaged {file}: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(f"the tokenizer {name} has a damaged {file}: it is not a JSON object")
    return content


def settle(name: str, files: Mapping[str, bytes]) -> tuple[dict[str, bytes], int]:
    """The files that a checkpoint keeps, and how many tokens tokenizer.json had by itself."""
    invalid = f"the tokenizer {name} is not a valid {DEFINITION}"
    try:
        definition = json.loads(files[DEFINITION])
        tokens = _Tokens(definition)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{invalid}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise Refusal(f"{invalid}: its model.vocab or added_tokens is missing or damaged") from None
    settings, own_size = read_object(name, files, SETTINGS), tokens.size
    try:
        kind = _class_of(definition, settings, read_object(name, files, _MODEL_SETTINGS))
        settings = _CLASS_DEFAULTS.get(kind, {}) | settings
        if "added_tokens_decoder" not in settings:
            settings |= read_object(name, files, OLDER_SETTINGS)
            tokens.add_older(read_object(name, files, _OLDER_TOKENS), settings)
        tokens.add_declared(settings)
        changes = {"added_tokens": tokens.added} | _splitting(kind, definition, settings)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"the tokenizer {name} has damaged settings: {error}") from None

    settled = {DEFINITION: files[DEFINITION]}
    is_plain = json.detect_encoding(files[DEFINITION]) == "utf-8"
    if not is_plain or any(definition.get(key) != value for key, value in changes.items()):
        settled[DEFINITION] = json.dumps(definition | changes).encode()
    settled[SETTINGS] = _as_json(settings)
    templates = _read_templates(name, files)
    return with_templates(name, settled, templates) if templates else settled, own_size


def with_tokens(name: str, files: Mapping[str, bytes], texts: Sequence[str]) -> dict[str, bytes]:
    """Settled files, in which each of these texts is one token."""
    definition = read_object(name, files, DEFINITION)
    tokens = _Tokens(definition)
    tokens.add_plain(texts)
    return {**files, DEFINITION: json.dumps(definition | {"added_tokens": tokens.added}).encode()}


def with_templates(
    name: str, files: Mapping[str, bytes], templates: Mapping[str, str]
) -> dict[str, bytes]:
    """Settled files that have these chat templates, by their names, and no others."""
    settings = {k: v for k, v in read_object(name, files, SETTINGS).items() if k != "chat_template"}
    others = {file: content for file, content in files.items() if file != TEMPLATE}
    if list(templates) == ["default"]:
        others[TEMPLATE] = templates["default"].encode()
    else:  # A checkpoint's attachments have no folders.
        settings["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    return others | {SETTINGS: _as_json(settings)}


def _class_of(definition: _Json, settings: _Json, model: _Json) -> str:
    """The class whose habits apply. Many models only borrow the name of Llama's."""
    named = settings.get("tokenizer_class") or model.get("tokenizer_class") or ""
    if named and not re.fullmatch(r"\w*(Tokenizer|Backend)\w*", str(named), re.ASCII):
        raise ValueError(f"tokenizer_class is {named!r}, which is not the name of a class")
    if not named and model.get("model_type") in _BYTE_LEVEL_MODELS:
        # Earlier exports name no class, and must not get its default tokens in place of theirs.
        return _UNNAMED_BYTE_LEVEL
    kind = str(named).removesuffix("Fast")
    if kind != "LlamaTokenizer":
        return kind
    parts = json.dumps([definition.get(part) for part in ("pre_tokenizer", "decoder")])
    return kind if model.get("model_type", "llama") == "llama" and "ByteLevel" not in parts else ""


def _splitting(kind: str, definition: _Json, settings: _Json) -> _Json:
    """The parts of tokenizer.json that the settings replace."""
    for key in ("legacy", "add_prefix_space", "split_special_tokens"):
        if not isinstance(settings.get(key), bool | None):
            raise ValueError(f"{key} is {settings[key]!r}, which is neither true nor false")
    prefix, splitter = settings.get("add_prefix_space"), definition.get("pre_tokenizer") or {}
    if kind in ("LlamaTokenizer", "CodeLlamaTokenizer"):
        # Text gets a space before it. In the legacy way, so does the text after each added token.
        is_legacy = kind == "LlamaTokenizer" and settings.get("legacy")
        scheme = "never" if prefix is False else "always" if is_legacy else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        steps: list[_Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefix is not False:
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        decoder = {"type": "Sequence", "decoders": steps}
        return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}
    if kind in (*_CLASS_DEFAULTS, _UNNAMED_BYTE_LEVEL) and splitter.get("type") == "ByteLevel":
        return {"pre_tokenizer": splitter | {"add_prefix_space": bool(prefix)}}
    return {}


class _Tokens:
    """The added tokens of a tokenizer.json. A new one takes the next id, as in transformers."""

    def __init__(self, definition: _Json) -> None:
        vocab = definition["model"]["vocab"]
        pieces = vocab if isinstance(vocab, dict) else {x[0]: i for i, x in enumerate(vocab)}
        self._added = {token["content"]: token for token in definition.get("added_tokens", [])}
        self._ids = pieces | {text: token["id"] for text, token in self._added.items()}
        self.size: int = max(self._ids.values(), default=-1) + 1

    @property
    def added(self) -> list[_Json]:
        return sorted(self._added.values(), key=lambda token: token["id"])

    def add_older(self, ids: Mapping[str, int], settings: _Json) -> None:
        special = {token["content"] for token in _special_tokens(settings)}
        for text in sorted(ids, key=ids.__getitem__):
            if text not in self._added:
                self._add({"content": text, "special": text in special})

    def add_declared(self, settings: _Json) -> None:
        declared = settings.get("added_tokens_decoder", {})
        for key in sorted(declared, key=int):
            self._add(_as_token(declared[key], f"added_tokens_decoder's {key}"))
        for token in _special_tokens(settings):
            if token["content"] not in self._added:
                self._add(token)

    def add_plain(self, texts: Sequence[str]) -> None:
        for text in texts:
            if text not in self._added:
                self._add({"content": text, "normalized": False})

    def _add(self, token: _Json) -> None:
        if not (text := token["content"]):
            return
        token = {"normalized": not token.get("special")} | token
        index = self._ids.setdefault(text, self.size)
        self.size = max(self.size, index + 1)
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
        self._added[text] = {"id": index, "content": text, **flags}


def _as_token(value: Any, key: str) -> _Json:
    match value:
        case str(text):
            return {"content": text}
        case {"content": str()}:
            return dict(value)
    raise ValueError(f"{key} is {value!r}, which is not a token")


def _special_tokens(settings: _Json) -> Iterator[_Json]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    # transformers takes those that are objects first, and then those that are strings.
    own = [k for k, v in named.items() if isinstance(v, dict) and v.get("__type") == "AddedToken"]
    own += [k for k, v in named.items() if isinstance(v, str)]
    found = [(key, settings.get(key)) for key in dict.fromkeys([*NAMED_TOKENS, *own])]
    for key in _TOKEN_LISTS:
        listed = settings.get(key) or []
        if not isinstance(listed, list | dict):
            raise ValueError(f"{key} is {listed!r}, which is not a list")
        found += listed.items() if isinstance(listed, dict) else [(key, x) for x in listed]
    return (_as_token(value, key) | {"special": True} for key, value in found if value is not None)


def _read_templates(name: str, files: Mapping[str, bytes]) -> dict[str, str]:
    """Those that have files of their own. They win over any in the settings."""
    templates = {}
    for file in sorted(file for file in files if file.endswith(".jinja")):
        key = "default" if file == TEMPLATE else file.removeprefix(NAMED_TEMPLATES)
        try:
            templates[key.removesuffix(".jinja")] = files[file].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Refusal(f"the tokenizer {name} has a damaged {file}: {error}") from None
    return templates


def for_export(name: str, files: Mapping[str, bytes], eos_id: int | None) -> dict[str, bytes]:
    """Files from which transformers 4 and 5 both make the tokenizer that tokenizer.json defines."""
    definition = read_object(name, files, DEFINITION)
    # Only older checkpoints have the second file, and there the first one won.
    named = {k: v for k, v in read_object(name, files, SETTINGS).items() if v is not None}
    settings = read_object(name, files, OLDER_SETTINGS) | named
    added = {token["id"]: token for token in definition.get("added_tokens", [])}
    texts = {token["content"] for token in added.values()}
    special = [token["content"] for token in _special_tokens(settings)]

    kept = {key: value for key, value in settings.items() if key not in _SPENT_SETTINGS}
    if isinstance(settings.get("extra_special_tokens"), dict):
        kept["extra_special_tokens"] = settings["extra_special_tokens"]
    for key in NAMED_TOKENS:
        if key in kept:
            kept[key] = _as_token(kept[key], key)["content"]
    if eos_id in added:
        kept["eos_token"] = added[eos_id]["content"]
    rest = [text for text in dict.fromkeys(special) if text in texts and text not in kept.values()]
    splitter = definition.get("pre_tokenizer") or {}
    kept |= {
        # Every other class rebuilds parts of the tokenizer in its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Without this, transformers 4 gives token_type_ids too, which `generate` rejects.
        "model_input_names": ["input_ids", "attention_mask"],
        "add_prefix_space": splitter.get("add_prefix_space", False),
        "additional_special_tokens": rest,
        "added_tokens_decoder": {
            str(index): {key: token[key] for key in ("content", *_FLAGS) if key in token}
            for index, token in added.items()
        },
    }
    templates = _take_templates(kept, files)
    return {DEFINITION: files[DEFINITION], SETTINGS: _as_json(kept), **templates}


def _take_templates(settings: _Json, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Named templates leave the settings for files, as transformers saves them."""
    if TEMPLATE in files:
        settings.pop("chat_template", None)
        return {TEMPLATE: files[TEMPLATE]}
    listed, taken = settings.get("chat_template"), {}
    for each in listed if isinstance(listed, list) else ():
        match each:
            case {"name": str(key), "template": str(text)} if re.fullmatch(r"[\w-]+", key):
                file = TEMPLATE if key == "default" else f"{NAMED_TEMPLATES}{key}.jinja"
                taken[file] = text.encode()
            case _:  # This name cannot be a file's, so all of them stay where they are.
                return {}
    if taken:
        del settings["chat_template"]
    return taken


def files_of_bytes() -> dict[str, bytes]:
    """Our `bytes` tokenizer in Hugging Face's form."""
    # The byte-level scheme spells a printable byte as itself, and the others from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    vocab = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    end = {"id": 256, "content": "<end>"} | {flag: flag == "special" for flag in _FLAGS}
    definition = {
        "version": "1.0",
        "added_tokens": [end],
        "pre_tokenizer": as_bytes | {"use_regex": False},
        "decoder": as_bytes | {"use_regex": False},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    # Its end token cannot be spelled in a text.
    settings = {"eos_token": end["content"], "split_special_tokens": True}
    return {DEFINITION: _as_json(definition), SETTINGS: _as_json(settings)}


def _as_json(content: _Json) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
