"""The `sennit` command: it parses, acts, and turns what is raised into an exit status."""

import io
import os
import sys
import time
import traceback
from collections.abc import Sequence

from sennit import _core, launch
from sennit._dependencies import explain_missing
from sennit.cli.arguments import parse
from sennit.output import discard_output

_FAILED, _REFUSED, _INTERRUPTED, _UNREAD = 1, 2, 130, 141


def _fail(message: str, status: int) -> int:
    """One rank may fail alone, and has to end the others. If all fail, rank 0 speaks first."""
    if not launch.under_launcher():
        print(message, file=sys.stderr)
        return status
    if _core.rank() != 0:
        time.sleep(2)
    print(f"[rank {_core.rank()}] {message}", file=sys.stderr, flush=True)
    _core.abort(status)
    return status


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if words is None else words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        arguments.act(arguments)
    except BrokenPipeError:
        discard_output()
        return _UNREAD
    except _core.Refusal as refusal:
        if launch.is_first_rank():
            print(f"sennit: {refusal}", file=sys.stderr, flush=True)
        # A job of `sennit submit` requeues after a failure, and may then get other nodes.
        may_pass = "SENNIT_REQUEUES" in os.environ and isinstance(refusal, _core.NodeFault)
        return _FAILED if may_pass else _REFUSED
    except _core.Error as error:
        return _fail(f"sennit: {error}", _FAILED)
    except KeyboardInterrupt:
        return _fail("sennit: interrupted", _INTERRUPTED)
    except Exception as error:
        return _fail(explain_missing(error) or traceback.format_exc().rstrip(), _FAILED)
    return 0
