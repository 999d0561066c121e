"""What the core cannot tell of a config's data by itself, since that takes a tokenizer."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sennit import _core
from sennit._core import Refusal, Tokenized
from sennit.config import Config
from sennit.data.additions import has_additions, with_additions
from sennit.data.corpus import format_of
from sennit.data.token_files import prefix_of, tokenizer_of_data
from sennit.data.tokenizer import Tokenizer, load_tokenizer
from sennit.data.tokenizer_files import DEFINITION
from sennit.job import asked_once, on_first_rank, together

_NO_TOKENIZER = "data.format is {}, which needs a tokenizer; set data.tokenizer"
_TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".md", ".csv")
# From this length on, a model's tables of positions take seconds to make.
_LONG_SEQUENCE = 1 << 17


def paths_in(value: Any) -> list[str]:
    """Of the value of `data.train` or `data.validation`."""
    if isinstance(value, dict):
        return [path for sources in value.values() for path in paths_in(sources)]
    if isinstance(value, list):
        return [source["path"] for source in value]
    return [value] if isinstance(value, str) else []


def agreed_tokenizer(config: Config, *folders: Path | None) -> Tokenizer | None:
    """The one tokenizer that the config, the model and the data name, if they name any.

    The model's is that of the first of its `folders` that has one.
    """
    folder = next((each for each in folders if each and (each / DEFINITION).exists()), None)
    users: dict[str, str] = {}
    for user, name in _named_tokenizers(config, folder):
        if name:
            users.setdefault(name, user)
    if not users:
        if has_additions(config):
            raise Refusal(
                "there is no tokenizer to add tokens or a template to; set data.tokenizer"
            )
        if config["model.family"] and config["model.vocab"] is None:
            _explain_lack_of_tokenizer(config)
        return None

    def load(name: str) -> Tokenizer:
        try:
            return with_additions(load_tokenizer(name), config)
        except Refusal as refusal:
            raise Refusal(f"{refusal} (it is named by {users[name]})") from None

    first, *others = users
    tokenizer = load(first)
    for name in others:
        if _vocabulary(load(name)) != _vocabulary(tokenizer):
            raise Refusal(
                f"{users[first]} has the tokenizer {first}, but {users[name]} has {name}; prepare "
                "the data again with --tokenizer"
            )
    return tokenizer


def _named_tokenizers(config: Config, folder: Path | None) -> Iterator[tuple[str, str | None]]:
    # This comes first, since it may bring a chat template that the model's own lacks.
    yield "data.tokenizer", config["data.tokenizer"]
    if folder is not None:
        yield "the model", str(folder)
    if config["data.format"] != "tokens":
        return
    for key in ("data.train", "data.validation"):
        for path in paths_in(config[key]):
            for file, name in _tokenizers_beside(path):
                yield f"{key} ({file})", name


@asked_once
def _tokenizers_beside(path: str) -> list[list[str]]:
    """Each tokenizer that the descriptions of these token files name, after the first that does."""
    files: dict[str, str] = {}
    matches = sorted(glob.glob(prefix_of(path) + ".json"))  # noqa: PTH207
    for prefix in (prefix_of(path), *(match.removesuffix(".json") for match in matches)):
        if name := tokenizer_of_data(prefix + ".bin"):
            files.setdefault(name, f"{prefix}.json")
    return [[file, name] for name, file in files.items()]


def _explain_lack_of_tokenizer(config: Config) -> None:
    """The model is about to miss its vocabulary, and the cause may be in the data's keys."""
    if config["data.format"] != "tokens":
        raise Refusal(_NO_TOKENIZER.format(config["data.format"]))
    for key in ("data.train", "data.validation"):
        for path in paths_in(config[key]):
            names = (f"{prefix_of(path)}.bin", path)
            patterns = (pattern for name in names for pattern in (glob.escape(name), name))
            found = next((Path(m) for each in patterns for m in glob.iglob(each)), None)  # noqa: PTH207
            if found is None:
                raise Refusal(
                    f"{key}: no file matches {path} or {path}.bin; check the path, or make it "
                    "with `sennit prepare`"
                )
            if found.is_dir() or format_of(found) in _TEXT_FORMATS:
                raise Refusal(
                    f"{key}: {found} is not a token file; turn text into one with `sennit "
                    "prepare`, or set data.format to chat and data.tokenizer for conversations"
                )


def require_long_samples(config: Config) -> None:
    """Called by every rank. Refuses too few tokens before the model's tables are made for them."""
    has_tokens = config["data.format"] == "tokens" and config["data.train"]
    if has_tokens and config["data.seq_len"] >= _LONG_SEQUENCE:
        # Only sizes are in question, so any token may end a document.
        data = Tokenized(None, 0)
        together(lambda: _core.TrainingData(config._core, data) if _core.rank() == 0 else None)


def _vocabulary(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers that give ids the same meaning, however their files are written."""
    return tokenizer.decode(list(range(tokenizer.vocab_size)))


def tokenize(
    config: Config, tokenizer: Tokenizer | None, training: bool, on_all_ranks: bool = False
) -> Tokenized:
    """Opens the conversations that training, or else evaluation, takes.

    With `on_all_ranks`, every rank of a job makes this call, and they share the work.
    """
    data = Tokenized(None, None)
    if tokenizer is not None:
        data = Tokenized(next(iter(tokenizer.start_ids), None), tokenizer.eos_id)
    if config["data.format"] == "tokens":
        return data
    if tokenizer is None:
        raise Refusal(_NO_TOKENIZER.format(config["data.format"]))
    from sennit.data.chat_cache import ChatCache

    paths = paths_in(config["data.validation"])
    if training or isinstance(config["data.validation"], float):
        paths = paths_in(config["data.train"]) + paths
    cache = ChatCache(config, tokenizer, list(dict.fromkeys(paths)))

    def load() -> str:
        keys = cache.load()
        cache.print_warnings()
        return " ".join(keys)

    if on_all_ranks:
        keys = on_first_rank(load).split()
        # A host that does not see rank 0's cache fills its own, and only one of its ranks does.
        together(lambda: cache.adopt(keys) if _core.local_rank() == 0 else None)
        together(lambda: cache.adopt(keys))
    else:
        load()
    for path, file in cache.files.items():
        data.add_conversations(path, file)
    return data
