"""A row for each router, parameter or island. A cell has the worst of its steps or rounds."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sennit.report.charts import Chart, axis_title, chart, in_bins, numbers, text
from sennit.report.runs import Column, Rounds, Run, Series

_MOST_COLUMNS = 250
_SHADES = [[0, "#f4f7fb"], [0.4, "#f0b46e"], [1, "#b5302a"]]
_NORM_SHADES = [[0, "#dfeaf7"], [0.35, "#7fabdb"], [0.7, "#2a6fbb"], [1, "#10233f"]]
_STATES = ("member", "joined", "absent")
_LOADS = (
    ("expert_load", "Experts' load", "the fullest expert's tokens over the mean", 1),
    ("idle_experts", "Idle experts", "those that got no token", 0),
)
_NORMS = (("weight_norms", "Weight norms"), ("gradient_norms", "Gradient norms"))


def run_heatmaps(run: Run) -> Iterator[tuple[Chart, str, str]]:
    """Each with its title and a remark."""
    for field, title, remark, least in _LOADS:
        if rows := run.group(field):
            x, cells = _worst(rows)
            scale = {"zmin": least, "zmax": cells[np.isfinite(cells)].max(initial=least + 1)}
            yield _heatmap(list(rows), x, cells, "step", "%{z:.3~g}", scale), title, remark
    for field, title in _NORMS:
        if rows := run.group(field):
            yield _norms(rows), title, "by parameter; a gap is not finite"


def members_chart(rounds: Rounds) -> Chart:
    rows = {
        f"island {island}": Series(
            np.array(list(rounds), dtype=np.float64),
            np.array([members.get(island, 2) for members in rounds.values()], dtype=np.float64),
        )
        for island in sorted({island for members in rounds.values() for island in members})
    }
    x, cells = _worst(rows)
    style = {
        "text": [[_STATES[int(cell)] for cell in row] for row in cells],
        "zmin": 0,
        "zmax": 2,
        "ygap": 2,
        "colorscale": [[0, "#cfe0f3"], [0.5, "#f0b46e"], [1, "#b5302a"]],
        "colorbar": {"tickvals": [0, 1, 2], "ticktext": _STATES},
    }
    return _heatmap(list(rows), x, cells, "round", "%{text}", style)


def _norms(rows: Mapping[str, Series]) -> Chart:
    """Norms span decades, so the colour is by their logarithm. Zero takes the lightest."""
    x, cells = _worst(rows)
    positive = cells[cells > 0]
    least, most = (positive.min(), positive.max()) if positive.size else (1, 1)
    low, high = math.log10(least), math.log10(most)
    ticks = np.linspace(low, high, 5)
    style = {
        "customdata": [numbers(row, digits=3) for row in cells],
        "zmin": low,
        "zmax": high,
        "colorscale": _NORM_SHADES,
        "colorbar": {"tickvals": ticks.tolist(), "ticktext": [f"{10**t:.2g}" for t in ticks]},
    }
    shades = np.log10(np.maximum(cells, least)).round(3)
    return _heatmap(list(rows), x, shades, "step", "%{customdata}", style)


def _worst(rows: Mapping[str, Series]) -> tuple[Column, Column]:
    """Each column's last step, and each cell's greatest value. NaN is worse than any."""
    steps = np.unique(np.concatenate([series.steps for series in rows.values()]))
    ends = np.nanmax(in_bins(steps, _MOST_COLUMNS), 1)
    cells = np.full((len(rows), len(ends)), -math.inf)
    with np.errstate(invalid="ignore"):
        for row, series in zip(cells, rows.values(), strict=True):
            np.maximum.at(row, np.searchsorted(ends, series.steps), series.values)
    return ends, np.where(np.isinf(cells), math.nan, cells)


def _heatmap(
    names: list[str], x: Column, cells: Column, unit: str, hint: str, style: dict[str, Any]
) -> Chart:
    heatmap = {
        "type": "heatmap",
        "x": x.astype(np.int64).tolist(),
        "y": [text(name) for name in names],
        "z": [numbers(row) for row in cells],
        "colorscale": _SHADES,
        "hovertemplate": f"%{{y}}, {unit} %{{x:,}}: {hint}<extra></extra>",
        **style,
        "colorbar": {"thickness": 10, "outlinewidth": 0} | style.get("colorbar", {}),
    }
    y = {"type": "category", "autorange": "reversed", "showgrid": False}
    height = min(140 + 14 * len(names), 640)
    return chart([heatmap], axis_title(unit) | {"showgrid": False}, y, height)
