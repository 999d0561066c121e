"""A metric over the steps, for several runs."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from sennit.report.charts import Chart, chart, colour, numbers, shorten, text
from sennit.report.runs import Column, Run

MOST_POINTS = 1000
TITLES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens a second",
}
_LOGARITHMIC_SPREAD = 30


def curve_chart(runs: Sequence[Run], field: str) -> Chart:
    data: list[dict[str, Any]] = []
    for index, run in enumerate(runs):
        name, shade = text(shorten(run.name)), colour(index)
        parts = _curve(run.metrics["step"], run.metrics[field], name, shade)
        if field == "loss":
            parts += _validation(run, name, shade)
        if field in ("loss", "grad_norm"):
            parts += _skips(run, name, shade)
        data += [{"showlegend": False, "legendgroup": str(index)} | part for part in parts]

    y: dict[str, Any] = {"exponentformat": "SI" if field == "tokens_per_second" else "e"}
    values = np.concatenate([run.metrics[field] for run in runs])
    values = values[np.isfinite(values)]
    if field in ("lr", "tokens_per_second"):
        y["rangemode"] = "tozero"
    elif values.size and 0 < values.min() < values.max() / _LOGARITHMIC_SPREAD:
        y |= {"type": "log", "minorloglabels": "complete"}
    last = max(run.metrics["step"].max(initial=1) for run in runs)
    first = min(run.metrics["step"].min(initial=last) for run in runs)
    margin = max((last - first) / 50, 0.5)
    x: dict[str, Any] = {"title": {"text": "step", "standoff": 4}, "hoverformat": ",d"}
    x |= {"range": [first - margin, last + margin]}
    marks = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    height = 280 + 20 * min(len(runs), 12)  # the legend may take a line for each
    return chart(data, x, y, height, yaxis2=marks, hovermode="x", showlegend=len(runs) > 1)


def _in_bins(values: Column) -> Column:
    """A row for each point that is drawn."""
    width = max(math.ceil(len(values) / MOST_POINTS), 1)
    return np.pad(values, (0, -len(values) % width), constant_values=math.nan).reshape(-1, width)


def _thin(steps: Column, values: Column) -> tuple[list[int], Column, Column, Column]:
    """Each bin's middle step, and its least, median and greatest value."""
    bins = _in_bins(values)
    if not bins.size:
        return [], values, values, values
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a bin with none
        middle = np.nanmedian(_in_bins(steps), 1).astype(np.int64).tolist()
        return middle, np.nanmin(bins, 1), np.nanmedian(bins, 1), np.nanmax(bins, 1)


def _curve(steps: Column, values: Column, name: str, shade: str) -> list[dict[str, Any]]:
    x, least, median, most = _thin(steps, values)
    known = np.isfinite(median)
    neighboured = np.pad(known, 1)
    alone = known & ~neighboured[:-2] & ~neighboured[2:]  # a line would not show these
    line = {
        "name": name,
        "x": x,
        "y": numbers(median),
        "mode": "lines+markers" if alone.any() else "lines",
        "line": {"color": shade, "width": 1.5},
        "marker": {"size": (5 * alone).tolist(), "line": {"width": 0}} if alone.any() else {},
        "showlegend": True,
    }
    if len(values) <= MOST_POINTS:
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


def _validation(run: Run, name: str, shade: str) -> list[dict[str, Any]]:
    known = np.isfinite(run.metrics["validation_loss"])
    x, _, median, _ = _thin(run.metrics["step"][known], run.metrics["validation_loss"][known])
    points = {
        "name": f"{name}, validation",
        "x": x,
        "y": numbers(median),
        "mode": "markers" if len(x) <= 20 else "lines",
        "line": {"color": shade, "width": 1.5, "dash": "dot"},
        "marker": {"color": "white", "size": 7, "line": {"color": shade, "width": 1.5}},
    }
    return [points] if x else []


def _skips(run: Run, name: str, shade: str) -> list[dict[str, Any]]:
    """A cross at the top edge, on the first skipped step of each bin."""
    steps = np.where(run.metrics["skipped"] == 1, run.metrics["step"], math.nan)
    bins = [row[known] for row in _in_bins(steps) if (known := np.isfinite(row)).any()]
    crosses = {
        "name": name,
        "x": [int(row[0]) for row in bins],
        "y": [0.97] * len(bins),
        "yaxis": "y2",
        "text": [f"{len(row):,} skipped" for row in bins],
        "hoverinfo": "text+name",
        "mode": "markers",
        "marker": {"symbol": "x-thin", "size": 7, "line": {"color": shade, "width": 1.5}},
    }
    return [crosses] if bins else []
