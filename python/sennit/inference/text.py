"""A model's tokens as text for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from sennit.data.tokenizer import Tokenizer


def stream_text(tokenizer: Tokenizer, start: Sequence[int], new: Iterable[int]) -> Iterator[str]:
    """The text of `start` and then of the new tokens, in pieces, as they come."""
    ids, shown = list(start), ""
    for token in new:
        ids.append(token)
        # A character may span tokens, so text is held back until it decodes.
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):
            yield text[len(shown) :]
            shown = text
    yield tokenizer.decode(ids)[len(shown) :]


def printable(text: str) -> str:
    """A model's output is text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c.isspace() else "\ufffd" for c in text)
