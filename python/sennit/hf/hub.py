"""Downloads from the hub, and the names of what its cache holds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sennit._core import Error, Refusal
from sennit.job import asked_once

_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/?")


def download(name: str, patterns: list[str], not_local: str, revision: str | None = None) -> Path:
    """The cache's folder of those of a repository's files that match.

    `not_local` begins a refusal, by saying what else `name` might have been.
    """
    folder, files = _first_download(name, patterns, not_local, revision)
    if all(Path(folder, file).exists() for file in files):
        return Path(folder)
    # This host does not share rank 0's cache. The folder is named for the revision.
    return _download(name, not_local, allow_patterns=patterns, revision=Path(folder).name)


@asked_once
def _first_download(
    name: str, patterns: list[str], not_local: str, revision: str | None
) -> tuple[str, list[str]]:
    pinned = {"revision": revision} if revision else {}
    folder = _download(name, not_local, allow_patterns=patterns, **pinned)
    return str(folder), [str(file.relative_to(folder)) for file in folder.rglob("*")]


def _download(name: str, not_local: str, **options: Any) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, **options))
    except Exception as error:  # Its HTTP client's errors share no narrower base with its own.
        raise _explain(error, name, not_local) from None


def _explain(error: Exception, name: str, not_local: str) -> Error:
    from huggingface_hub import constants, errors

    # It reports some answers as a file that its cache lacks, with the answer as the cause.
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(answer, "response", None), "status_code", 0)
    cause = str(answer or error).strip().partition("\n")[0]
    if isinstance(answer, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        return Refusal(f"{name} is a gated repository; ask for access at {page}, then {_LOG_IN}")
    if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
        return Refusal(
            f"{not_local}, and HF_HUB_OFFLINE is set, but {constants.HF_HUB_CACHE} does not have "
            "it; download it where there is a network"
        )
    is_unreachable = not status and isinstance(error, errors.LocalEntryNotFoundError)
    if is_unreachable or status == 429 or status >= 500:
        return Error(f"{not_local}, and the hub is not answering ({cause}); try again later")
    if status in (401, 403, 404):
        return Refusal(
            f"{not_local}, and the hub did not supply it ({cause}); check the name, or if it is "
            f"private or gated, {_LOG_IN}"
        )
    return Refusal(f"{not_local}, and the hub did not supply it: {cause}")


@contextmanager
def without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def name_and_revision(model: str) -> tuple[str, str | None]:
    """For a folder of the cache, which means nothing on another machine, what was downloaded."""
    found = _SNAPSHOT.fullmatch(model)
    return (found[1].replace("--", "/"), found[2]) if found else (model, None)
