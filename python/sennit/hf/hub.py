"""Downloads from the hub."""

from pathlib import Path

from sennit._core import Refusal


def download(name: str, patterns: list[str], not_local: str) -> Path:
    """The cache's folder of those of a repository's files that match.

    `not_local` begins a refusal, by saying what else `name` might have been.
    """
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Its HTTP client's errors share no narrower base with its own.
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"{not_local}, and the hub did not supply it: {cause}") from None
