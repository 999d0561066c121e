"""Waiting for mpirun, which at Ctrl-C or SIGTERM would kill the ranks before they have saved."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_INTERRUPTED = 128 + signal.SIGINT
_NOTICE = b"\nsennit: saving this step; press Ctrl-C again to leave at once\n"
_PR_SET_PDEATHSIG = 1
# Open MPI's status for a lost host, of which it says nothing once it is told to be quiet.
_LOST_HOST = 205
# Open MPI follows SIGTERM with SIGKILL within this time. MPICH only passes it on, to ranks that may
# be stuck, but they end when their launcher does.
_GRACE_SECONDS = 5


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def _prepare_child() -> None:
    # It stays in the terminal's process group, so that Ctrl-Z and a hang-up still reach it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    end_with_parent()


def run_job(command: Sequence[str], environment: Mapping[str, str], saves: bool) -> int:
    """Runs a launcher, and returns the status to leave with.

    A job that `saves` is asked to stop by SIGUSR1, which launchers pass on to the ranks.
    """
    job = subprocess.Popen(command, env=environment, preexec_fn=_prepare_child)  # noqa: PLW1509
    interrupts = 0

    def interrupt(*_: object) -> None:
        nonlocal interrupts
        interrupts += 1
        if not saves or interrupts > 1:
            signal.signal(signal.SIGALRM, lambda *_: job.kill())
            signal.alarm(_GRACE_SECONDS)
            return job.terminate()
        job.send_signal(signal.SIGUSR1)
        with contextlib.suppress(OSError):  # the same Ctrl-C may have ended the reader
            os.write(sys.stderr.fileno(), _NOTICE)
        return None

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGUSR1, lambda *_: job.send_signal(signal.SIGUSR1))
    stop = signal.SIGUSR1 if saves else signal.SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: job.send_signal(stop))

    status = job.wait()
    if status == _LOST_HOST:
        remedy = "OMPI_MCA_orte_execute_quiet=0 makes it name the host"
        print(
            f"sennit: mpirun lost contact with a host, so the job ends; {remedy}", file=sys.stderr
        )
    failed_to_save = saves and interrupts == 1 and status == 1
    if interrupts > 0 and status != 0 and not failed_to_save:
        return _INTERRUPTED
    return status if status >= 0 else 128 - status
