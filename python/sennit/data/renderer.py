"""Turns records into texts in processes of their own.

A chat template is a program that came with a download. Only the system can hold all of its loops
and allocations to a limit, and only in a process that may die. Both ways, each line is JSON, and
a reply that is a string is a refusal.
"""

import json
import os
import resource
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sennit._core import Error, Refusal
from sennit.data.chat_template import ChatTemplate, TemplateSource
from sennit.data.corpus import checked_string
from sennit.data.pairs import SIDES, split_pair
from sennit.data.records import read_conversation, template_fields
from sennit.data.transcripts import Transcriber, Transcript
from sennit.job import asked_once

_MOST_SECONDS = 5.0
"""Of CPU time, for one rendering. A real one takes a millisecond or less."""
_MOST_BYTES = 1 << 30
_MANY_ANSWERS = 32
"""Each answer's prompt is rendered whole, so the cost grows with the square of their number."""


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
            [sys.executable, "-P", "-m", __name__, str(_MOST_SECONDS)],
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
        process.stdin.write(_encoded("\n".join(lines)))
        process.stdin.flush()


def _encoded(line: str) -> bytes:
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


# What follows runs in the other process.


def _restart_clock() -> None:
    """The signal ends the process, even within a call that Python could not interrupt."""
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))


def _limit_memory() -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    wanted = pages * resource.getpagesize() + _MOST_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))


class _TimedTemplate(ChatTemplate):
    def render(self, *arguments: Any, **named: Any) -> str:
        _restart_clock()
        return super().render(*arguments, **named)


class RecordRenderer:
    def __init__(self, tokenizer: str, template: ChatTemplate | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._transcriber = None if template is None else Transcriber(template)

    def render(self, line: bytes, previews: bool = False, in_pairs: bool = False) -> Rendered:
        try:
            record = json.loads(line)
            return self._render_pair(record) if in_pairs else self._render(record, previews)
        except RecursionError:
            return Rendered(fault="the record nests too deep")
        except ValueError as error:
            return Rendered(fault=str(error))

    def _render_pair(self, record: dict[str, Any]) -> Rendered:
        sides = []
        for side, each in zip(SIDES, split_pair(record, self._template is not None), strict=True):
            try:
                sides.append(self._render(each, False))
            except ValueError as error:
                raise ValueError(str(error).replace("'completion'", f"'{side}'")) from None
            if len(sides[-1].transcripts) > 1:
                raise ValueError(
                    f"'{side}' has several answers, and the chat template rewrites earlier ones; "
                    "keep only the first"
                )
        transcripts = [each.transcripts[0] for each in sides]
        return Rendered(transcripts, sides[0].unused_fields, any(each.has_tail for each in sides))

    def _render(self, record: dict[str, Any], previews: bool) -> Rendered:
        conversation, unused = read_conversation(record)
        is_preview = previews and len(conversation.answers) > _MANY_ANSWERS
        if self._transcriber is not None:
            transcripts = self._transcriber.transcribe(conversation, only_last=is_preview)
        elif conversation.is_plain:
            prompt, completion = (message["content"] for message in conversation.messages)
            transcripts = [Transcript(prompt + completion, [len(prompt), len(prompt + completion)])]
        else:
            raise ValueError(
                f"messages need a chat template, and the tokenizer {self._tokenizer} has none; "
                "set data.chat_template"
            )
        for transcript in transcripts:
            checked_string(transcript.text, "the conversation")
        for name in dict.fromkeys(template_fields(conversation)):
            if self._template is None or not self._template.mentions(name):
                unused.append(name)
        has_tail = conversation.answers[-1] + 1 < len(conversation.messages)
        return Rendered(transcripts, unused, has_tail, is_preview=is_preview)


def _serve() -> None:
    def reply(value: object) -> None:
        sys.stdout.buffer.write(_encoded(json.dumps(value, ensure_ascii=False)))
        sys.stdout.buffer.flush()

    # It ends quietly with its parent. A scheduler's warnings are for the parent, which saves.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _limit_memory()
    lines = sys.stdin.buffer
    try:
        source = TemplateSource(*json.loads(lines.readline()))
        _restart_clock()
        template = _TimedTemplate(source) if source.texts else None
        renderer = RecordRenderer(source.tokenizer, template)
        reply([template.closing() if template else ""])
        for request in lines:
            count, previews, in_pairs = json.loads(request)
            # The parent reads nothing until it has written the whole batch.
            for line in [lines.readline() for _ in range(count)]:
                _restart_clock()
                reply(renderer.render(line, previews, in_pairs))
    except Refusal as refusal:
        reply(str(refusal))
    except MemoryError:
        reply("the chat template takes over 1 GiB of memory; use another template")


if __name__ == "__main__":
    _serve()
