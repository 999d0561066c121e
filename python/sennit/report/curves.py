"""A metric over the steps, for several runs. page.js smooths it and chooses the axes."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sennit.report.charts import Chart, chart, colour, dash, in_bins, numbers, shorten, text
from sennit.report.runs import Column, Run, Series
from sennit.report.settings import parent_of

MOST_POINTS = 1000
_MOST_MARKERS = 40
_LOGARITHMIC_SPREAD = 30
_WEIGHT_NORM = "weight_norms"


@dataclass(frozen=True)
class Panel:
    field: str
    title: str
    noisy: bool = False
    """It is measured on one batch, so smoothing applies."""
    falls: bool = False
    """Its first steps dwarf the differences at its end."""
    from_zero: bool = False
    may_be_log: bool = True


_VALIDATION = Panel("validation_loss", "Validation loss", falls=True)
_PANELS = (
    _VALIDATION,
    Panel("loss", "Loss", noisy=True, falls=True),
    Panel("lr", "Learning rate", from_zero=True),
    Panel("grad_norm", "Gradient norm", noisy=True),
    Panel(_WEIGHT_NORM, "Weight norm"),
    Panel("tokens_per_second", "Tokens a second", noisy=True, from_zero=True, may_be_log=False),
    replace(_VALIDATION, field="validation_loss_ema", title="Validation loss, averaged weights"),
    Panel("attention_peak", "Largest attention logit", noisy=True),
    Panel("clipped_heads", "Clipped heads", from_zero=True),
)


def panels(runs: Sequence[Run]) -> Iterator[Panel]:
    """Those that some run has logged."""
    yield from (panel for panel in _PANELS if any(_series(run, panel) for run in runs))
    sets = dict.fromkeys(name for run in runs for name in run.group("validation_losses"))
    for name in sets if len(sets) > 1 else ():  # A lone set's loss is the validation loss.
        yield Panel(f"validation_losses/{name}", f"Validation loss on {name}", falls=True)
    for group in ("validation", "model"):
        for name in dict.fromkeys(name for run in runs for name in run.group(group)):
            yield Panel(f"{group}/{name}", f"{group}/{name}", noisy=group == "model")


def curve_chart(runs: Sequence[Run], panel: Panel) -> Chart:
    """For page.js, each trace also has its `run`, and the `tokens` at its steps."""
    data: list[dict[str, Any]] = []
    for index, run in enumerate(runs):
        if not (series := _series(run, panel)):
            continue
        shade = colour(index)
        parts = _curve(series, panel, index)
        if panel.field in ("loss", "grad_norm"):
            parts += _skips(run, shade)
        parts = [part | {"tokens": _tokens(run, part["x"])} for part in parts]
        if panel.falls and not panel.noisy:
            parts += _fork(run, runs, panel, shade)
        data += [part | {"run": index, "name": text(shorten(run.name))} for part in parts]

    marks = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    x = {"hoverformat": ",d", "minorloglabels": "complete"}
    drawn = chart(data, x, _y_axis(runs, panel), 280, yaxis2=marks, hovermode="x", showlegend=False)
    return drawn | {"curves": {"falls": panel.falls}}


def _y_axis(runs: Sequence[Run], panel: Panel) -> dict[str, Any]:
    """It is logarithmic where one run, or one spike, would flatten the rest."""
    y: dict[str, Any] = {"minorloglabels": "complete", "hoverformat": ".5~g"}
    y["tickformat"] = "~s" if panel.field == "tokens_per_second" else "~g"
    finite = [known.values for run in runs if (known := _series(run, panel).finite())]
    peaks = [values.max() for values in finite]
    least = min(peaks if panel.field == "lr" else [values.min() for values in finite], default=0)
    if panel.may_be_log and 0 < least < max(peaks) / _LOGARITHMIC_SPREAD:
        y["type"] = "log"
        if panel.field == "lr":  # A decay to zero would take up most of the axis.
            y["range"] = [math.log10(least / 10), math.log10(max(peaks) * 1.5)]
    elif panel.from_zero:
        y["rangemode"] = "tozero"
    return y


def _series(run: Run, panel: Panel) -> Series:
    if panel.field != _WEIGHT_NORM or not (norms := run.group(_WEIGHT_NORM).values()):
        return run[panel.field]
    steps, places = np.unique(np.concatenate([each.steps for each in norms]), return_inverse=True)
    squares = np.concatenate([each.values for each in norms]) ** 2
    return Series(steps, np.sqrt(np.bincount(places, squares)))


def _tokens(run: Run, steps: Sequence[int]) -> list[int | None]:
    tokens = run.tokens_at(np.array(steps, dtype=np.float64))
    return [round(count) if math.isfinite(count) else None for count in tokens]


def _thin(series: Series) -> tuple[list[int], Column, Column, Column]:
    """Each bin's middle step, and its least, median and greatest value."""
    bins = in_bins(series.values, MOST_POINTS)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a bin with none
        middle = np.nanmedian(in_bins(series.steps, MOST_POINTS), 1).astype(np.int64).tolist()
        return middle, np.nanmin(bins, 1), np.nanmedian(bins, 1), np.nanmax(bins, 1)


def _curve(series: Series, panel: Panel, index: int) -> list[dict[str, Any]]:
    x, least, median, most = _thin(series)
    shade, known = colour(index), np.isfinite(median)
    neighboured = np.pad(known, 1)
    marked = known & ~neighboured[:-2] & ~neighboured[2:]  # A line would not show these.
    if panel.field.startswith("validation") and len(x) <= _MOST_MARKERS:
        marked = known
    line = {
        "x": x,
        "y": numbers(median),
        "noisy": panel.noisy,
        "mode": "lines+markers" if marked.any() else "lines",
        "line": {"color": shade, "width": 1.8, "dash": dash(index)},
    }
    if marked.any():
        line["marker"] = {"size": (6 * marked).tolist(), "opacity": 1, "line": {"width": 0}}
    if len(series) <= MOST_POINTS:
        return [line]
    edge = np.array(x)[known].tolist()
    band = {
        "x": edge + edge[::-1],
        "y": numbers([*most[known], *least[known][::-1]]),
        "mode": "lines",
        "line": {"color": f"{shade}44", "width": 0.7},
        "fill": "toself",
        "fillcolor": f"{shade}2a",
        "hoverinfo": "skip",
    }
    return [band, line]


def _fork(run: Run, runs: Sequence[Run], panel: Panel, shade: str) -> list[dict[str, Any]]:
    """A dotted line to a branch's first point, from the last point that its parent shares."""
    parent = parent_of(run, runs)
    if parent is None or parent.run is None or parent.step is None or parent.weights_only:
        return []
    before, after = parent.run[panel.field], run[panel.field]
    if not (before := before.where(before.steps <= parent.step)):
        return []
    x = [int(before.steps[-1]), int(after.steps[0])]
    link = {
        "x": x,
        "y": numbers([before.values[-1], after.values[0]]),
        "tokens": _tokens(parent.run, x[:1]) + _tokens(run, x[1:]),
        "mode": "lines",
        "line": {"color": shade, "width": 1.8, "dash": "dot"},
        "hoverinfo": "skip",
    }
    return [link]


def _skips(run: Run, shade: str) -> list[dict[str, Any]]:
    """A cross at the top edge, on the first skipped step of each bin."""
    steps = np.where(run["skipped"].values == 1, run["skipped"].steps, math.nan)
    bins = [row[known] for row in in_bins(steps, MOST_POINTS) if (known := np.isfinite(row)).any()]
    crosses = {
        "x": [int(row[0]) for row in bins],
        "y": [0.97] * len(bins),
        "yaxis": "y2",
        "text": [f"{len(row):,} skipped" for row in bins],
        "hoverinfo": "text+name",
        "mode": "markers",
        "marker": {"symbol": "x-thin", "size": 7, "line": {"color": shade, "width": 1.5}},
    }
    return [crosses] if bins else []
