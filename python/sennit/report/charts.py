"""What the page's charts share. A chart is the JSON that plotly.js draws."""

import html
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Chart: TypeAlias = dict[str, Any]

_COLOURS = (
    *("#2a6fbb", "#e07b1a", "#2f9461", "#b5479b", "#6b55c9"),
    *("#17a2b0", "#8a6237", "#9aa016", "#d1495b", "#5d6878"),
)
_DASHES = ("solid", "dash", "dot", "dashdot")
_LONGEST_NAME = 44


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def dash(index: int) -> str:
    """It tells apart the runs that share a colour."""
    return _DASHES[index // len(_COLOURS) % len(_DASHES)]


def text(words: str) -> str:
    """plotly.js takes tags in any label for markup."""
    return html.escape(words, quote=False)


def shorten(name: str) -> str:
    """plotly.js gives a label all the space it asks for. Runs' names differ at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def numbers(values: Iterable[float], digits: int = 6) -> list[float | None]:
    """Short, and with gaps where JSON has no number."""
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]


def axis_title(words: str) -> dict[str, Any]:
    return {"title": {"text": words, "standoff": 4}}


def in_bins(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """Up to `most` rows of neighbouring values. NaN fills the last."""
    width = max(math.ceil(len(values) / most), 1)
    return np.pad(values, (0, -len(values) % width), constant_values=math.nan).reshape(-1, width)


def chart(
    data: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], height: int, **layout: Any
) -> Chart:
    axis = {"gridcolor": "#eceef2", "zeroline": False, "automargin": True, "ticklabelstandoff": 4}
    shared = {
        "height": height,
        "margin": {"l": 56, "r": 12, "t": 8, "b": 36},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4350"},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hoverlabel": {"namelength": -1},
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    return {"data": data, "layout": shared | layout}
