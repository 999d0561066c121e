"""The process that `Renderers` starts, which renders records under limits of time and memory."""

import json
import resource
import signal
import sys
from pathlib import Path
from typing import Any

from sennit._core import Refusal
from sennit.data.chat_template import ChatTemplate, TemplateSource
from sennit.data.corpus import checked_string
from sennit.data.pairs import SIDES, split_pair
from sennit.data.records import read_conversation, template_fields
from sennit.data.renderer import Rendered, encode_line
from sennit.data.transcripts import Transcriber, Transcript

_MOST_BYTES = 1 << 30
_MANY_ANSWERS = 32
"""Each answer's prompt is rendered whole, so the cost grows with the square of their number."""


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
        sys.stdout.buffer.write(encode_line(json.dumps(value, ensure_ascii=False)))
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
