"""Progress: a bar on a terminal, and plain lines in a job's log."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta

from sennit._core import StepResult
from sennit.launch import terminal_columns
from sennit.output import say

_SECONDS_BETWEEN_LINES = 10
_STEPS_IN_AN_ESTIMATE = 200
# Of all the metrics that a model may log, a line has room for those that judge preferences.
_SHOWN_METRICS = ("margin", "accuracy")


def show_progress(results: Iterable[StepResult], done: int, last: int) -> None:
    """Runs through `results`, which go from step `done` + 1 to `last`."""
    columns = terminal_columns()
    if columns is None:
        _print_lines(_with_time_left(results, last), last)
    else:
        _draw_bar(_with_time_left(results, last), done, last, columns)


def _with_time_left(results: Iterable[StepResult], last: int) -> Iterator[tuple[StepResult, str]]:
    """rich's own estimate looks back 30 seconds, and so has none where a step takes longer."""
    recent: deque[float] = deque(maxlen=_STEPS_IN_AN_ESTIMATE)
    for count, result in enumerate(results):
        if count > 0 and not result.passed_over:  # the first step warms up
            recent.append(result.step_seconds)
        if not recent or result.step == last:
            yield result, ""
            continue
        seconds = sum(recent) / len(recent) * (last - result.step)
        yield result, f"  {_duration(round(seconds))} left"


def _duration(seconds: int) -> str:
    days, rest = divmod(seconds, 24 * 3600)
    return f"{days}d {rest // 3600}h" if days else str(timedelta(seconds=rest))


def _line(result: StepResult, left: str, last: int) -> str:
    if result.passed_over:
        return f"step {result.step}/{last}  skipped, as data.skip_steps says"
    line = (
        f"step {result.step}/{last}  loss {result.loss:.4f}{_metrics(result.metrics)}  "
        f"grad norm {result.grad_norm:.3g}  lr {result.lr:.3g}  {_speed(result)}{left}"
    )
    if result.initial_validation_loss is not None:
        line = f"step 0/{last}  validation loss {result.initial_validation_loss:.4f}\n{line}"
    if result.validation_loss is not None:
        line += (
            f"  validation loss {result.validation_loss:.4f}{_metrics(result.validation_metrics)}"
        )
        if result.validation_loss_ema is not None:
            line += f" (ema {result.validation_loss_ema:.4f})"
        line += "".join(f"  {name} {loss:.4f}" for name, loss in result.validation_losses.items())
    return line + "  skipped: the gradient is not finite" * result.skipped


def _metrics(metrics: dict[str, float]) -> str:
    return "".join(f"  {name} {metrics[name]:.3f}" for name in _SHOWN_METRICS if name in metrics)


def _speed(result: StepResult) -> str:
    mfu = "" if result.mfu is None else f"  MFU {result.mfu:.0%}"
    return f"{result.tokens_per_second:,.0f} tokens/s{mfu}"


def _is_notable(result: StepResult, last: int) -> bool:
    validations = result.validation_loss, result.initial_validation_loss
    return result.skipped or validations != (None, None) or result.step == last


def _print_lines(results: Iterable[tuple[StepResult, str]], last: int) -> None:
    due = 0.0
    for result, left in results:
        if _is_notable(result, last) or time.monotonic() >= due:
            say(_line(result, left, last))
            due = time.monotonic() + _SECONDS_BETWEEN_LINES


def _draw_bar(
    results: Iterable[tuple[StepResult, str]], done: int, last: int, columns: int
) -> None:
    from rich import console, progress

    screen = console.Console(force_terminal=True, width=columns, markup=False, highlight=False)
    parts = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*parts, console=screen, refresh_per_second=2) as bar:
        task = bar.add_task("", total=last, completed=done)
        for result, left in results:
            status = f"loss {result.loss:.4f}  {_speed(result)}{left}"
            bar.update(task, completed=result.step, description=status)
            if _is_notable(result, last):
                screen.print(_line(result, left, last), soft_wrap=True)
