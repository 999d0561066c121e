"""Brings TRL's forms of a preference record to two records of a prompt and a completion."""

import json
from itertools import takewhile
from typing import Any

from sennit.data.corpus import names_in

SIDES = ("chosen", "rejected")


def split_pair(record: dict[str, Any], has_template: bool) -> list[dict[str, Any]]:
    """The chosen record, and the rejected one. Raises a ValueError for any other kind of record."""
    if any(record.get(side) is None for side in SIDES):
        raise ValueError(f"the record needs 'chosen' and 'rejected'; it has {names_in(record)}")
    chosen, rejected = (_as_messages(record[side]) for side in SIDES)
    prompt = _as_messages(record.get("prompt"))
    if _is_conversation(chosen) and _is_conversation(rejected):
        # Sets such as UltraFeedback give the prompt again beside them, as a string.
        prompt, chosen, rejected = _without_common_start(chosen, rejected)
    elif (
        prompt is None
        and isinstance(chosen, str)
        and isinstance(rejected, str)
        and not has_template
    ):
        prompt, chosen, rejected = _without_common_start(chosen, rejected)
    elif prompt is None:
        raise ValueError(
            "the record has no 'prompt'; give one, or give 'chosen' and 'rejected' as whole "
            "conversations, which are lists of messages"
        )
    others = {name: value for name, value in record.items() if name not in SIDES}
    if others.get("messages") in (None, record["chosen"]):
        others.pop("messages", None)
    elif "messages" in others:
        raise ValueError("the record has 'messages' that are not 'chosen' again; remove them")
    return [others | {"prompt": prompt, "completion": answer} for answer in (chosen, rejected)]


def _as_messages(value: object) -> Any:
    """A table may keep a list of messages as a string of JSON."""
    if isinstance(value, str) and value.startswith("[{"):
        try:
            listed = json.loads(value)
        except ValueError:
            return value
        return (
            listed if all(isinstance(each, dict) and "role" in each for each in listed) else value
        )
    return value


def _is_conversation(value: object) -> bool:
    """And not just its end."""
    match value:
        case [{"role": str(speaker)} | {"from": str(speaker)}, _, *_]:
            return speaker.lower() in ("system", "developer", "user", "human")
    return False


def _without_common_start(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    shared = len(list(takewhile(lambda x: x[0] == x[1], zip(chosen, rejected, strict=False))))
    if shared in (0, len(chosen), len(rejected)):
        raise ValueError(
            "'chosen' and 'rejected' have to begin alike, with the prompt, and each go on in its "
            "own way; or else give a 'prompt'"
        )
    if chosen[shared - 1] == " ":  # it belongs to the next word's token
        shared -= 1
    return chosen[:shared], chosen[shared:], rejected[shared:]
