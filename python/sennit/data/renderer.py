"""Turns records into texts in processes of their own, which run render_worker.py.

A chat template is a program that came with a download. Only the system can hold all of its loops
and allocations to a limit, and only in a process that may die. Both ways, each line is JSON, and
a reply that is a string is a refusal.
"""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from sennit._core import Error, Refusal
from sennit.data.chat_template import TemplateSource
from sennit.data.transcripts import Transcript
from sennit.job import asked_once

_MOST_SECONDS = 5.0
"""Of CPU time, for one rendering. A real one takes a millisecond or less."""


class Rendered(NamedTuple):
    """What became of a record."""

    transcripts: Sequence[Transcript] = ()
    unused_fields: Sequence[str] = ()
    has_tail: bool = False
    """Whether it has messages after its last answer, which can teach nothing."""
    fault: str = ""
    """Why it cannot be used."""
    is_preview: bool = False
    """Whether only the last answer was rendered, with its prompt."""


class Renderers:
    """As many processes as there are threads that call `render` at once."""

    def __init__(self, source: TemplateSource, in_pairs: bool = False) -> None:
        """With `in_pairs`, a record is a preference, and gives two texts."""
        self.source, self._in_pairs = source, in_pairs
        self.after_answer = ""
        """What the template writes after an answer's own words, once a process has started."""
        self._all: list[subprocess.Popen[bytes]] = []
        self._idle: deque[subprocess.Popen[bytes]] = deque()

    def render(
        self, records: Sequence[tuple[str, str]], previews: bool = False
    ) -> Iterator[Rendered]:
        """Each record is given as its place and its JSON.

        With `previews`, one of many answers gets only a preview, which tells its length.
        """
        try:
            process = self._idle.pop()
        except IndexError:
            process = self._start()
        _send(
            process,
            [json.dumps([len(records), previews, self._in_pairs]), *(text for _, text in records)],
        )
        for place, _ in records:
            transcripts, *others = _receive(process, f"{place}: ")
            yield Rendered([Transcript(*each) for each in transcripts], *others)
        self._idle.append(process)

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sennit.data.render_worker", str(_MOST_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # It finds this very package, and leaves Ctrl-C to this process.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,
        )
        self._all.append(process)
        _send(process, [json.dumps(self.source)])
        [self.after_answer] = _receive(process, f"{self.source.tokenizer}: ")
        return process

    def close(self) -> None:
        for process in self._all:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


@asked_once
def text_after_answer(source: TemplateSource) -> str:
    """What the template writes after an answer's own words, such as an end-of-turn token."""
    if not source.texts:
        return ""
    with closing(Renderers(source)) as renderers:
        renderers._start()
        return renderers.after_answer


def _send(process: subprocess.Popen[bytes], lines: Sequence[str]) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # The answer that then fails to come tells why.
        process.stdin.write(encode_line("\n".join(lines)))
        process.stdin.flush()


def encode_line(line: str) -> bytes:
    """A record's half of a surrogate pair has to arrive, to be refused with its field."""
    return (line + "\n").encode(errors="surrogatepass")


def _receive(process: subprocess.Popen[bytes], place: str) -> Any:
    assert process.stdout is not None
    line = process.stdout.readline()
    if not line.endswith(b"\n"):
        if (status := process.wait()) != -signal.SIGPROF:
            raise Error(f"{place}the process that renders chats ended with status {status}")
        raise Refusal(
            f"{place}the chat template has not finished after {_MOST_SECONDS:g} s of CPU time; "
            "use another template"
        )
    if isinstance(reply := json.loads(line), str):
        raise Refusal(place + reply)
    return reply
