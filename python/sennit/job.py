"""This process as one rank of a job."""

from collections.abc import Callable
from typing import TypeVar

from sennit import _core

T = TypeVar("T")


def together(work: Callable[[], T], run: _core.Trainer | None = None) -> T:
    """Runs `work` on every rank. If it is refused on any, it is refused on all.

    The watchdog of `run` then sees the wait.
    """
    results: list[T] = []
    faults: list[Exception] = []

    def attempt() -> None:
        try:
            results.append(work())
        except Exception as fault:
            faults.append(fault)
            raise

    try:
        (run or _core).together(attempt)
    except _core.Error:
        # A fault in the user's own code keeps its type and its traceback.
        if faults and not isinstance(faults[0], _core.Error):
            raise faults[0] from None
        raise
    return results[0]
