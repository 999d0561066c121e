"""Progress: a bar on a terminal, and plain lines in a job's log."""

import os
import sys
import time
from collections.abc import Iterable

from sennit._core import StepResult
from sennit.launch import terminal_columns

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    """Prints. Training goes on if the reader has left, since metrics.jsonl has it all."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_progress(results: Iterable[StepResult], done: int, last: int) -> None:
    """Runs through `results`, which go from step `done` + 1 to `last`."""
    columns = terminal_columns()
    if columns is None:
        _print_lines(results, last)
    else:
        _draw_bar(results, done, last, columns)


def _line(result: StepResult, last: int) -> str:
    if result.passed_over:
        return f"step {result.step}/{last}  passed over, as data.skip_steps says"
    line = (
        f"step {result.step}/{last}  loss {result.loss:.4f}  grad norm {result.grad_norm:.3g}  "
        f"lr {result.lr:.3g}  {result.tokens_per_second:,.0f} tokens/s"
    )
    if result.validation_loss is not None:
        line += f"  validation loss {result.validation_loss:.4f}"
        line += "".join(f"  {name} {loss:.4f}" for name, loss in result.validation_losses.items())
    return line + "  skipped: the gradient is not finite" * result.skipped


def _is_notable(result: StepResult, last: int) -> bool:
    return result.skipped or result.validation_loss is not None or result.step == last


def _print_lines(results: Iterable[StepResult], last: int) -> None:
    due = 0.0
    for result in results:
        if _is_notable(result, last) or time.monotonic() >= due:
            say(_line(result, last))
            due = time.monotonic() + _SECONDS_BETWEEN_LINES


def _draw_bar(results: Iterable[StepResult], done: int, last: int, columns: int) -> None:
    from rich import console, progress

    screen = console.Console(force_terminal=True, width=columns, markup=False, highlight=False)
    parts = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*parts, console=screen, refresh_per_second=2) as bar:
        task = bar.add_task("", total=last, completed=done)
        for result in results:
            status = f"loss {result.loss:.4f}  {result.tokens_per_second:,.0f} tokens/s"
            bar.update(task, completed=result.step, description=status)
            if _is_notable(result, last):
                screen.print(_line(result, last), soft_wrap=True)
