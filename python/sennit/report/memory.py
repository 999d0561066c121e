"""Memory by category, as stacked bars."""

from collections.abc import Mapping, Sequence

from sennit._core import format_bytes
from sennit.report.charts import Chart, axis_title, chart, colour, text

_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")


def memory_chart(bars: Sequence[tuple[str, Mapping[str, int]]]) -> Chart:
    """Each bar has a label, and bytes by category."""
    totals = [sum(sizes.values()) for _, sizes in bars]
    power = min(max(max(totals).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    categories = dict.fromkeys(name for _, sizes in bars for name in sizes if sizes[name])
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": text(category),
            "x": [sizes.get(category, 0) / 1024**power for _, sizes in bars],
            "y": list(range(len(bars))),
            "text": [format_bytes(sizes.get(category, 0)) for _, sizes in bars],
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "textfont": {"color": "white"},
            "hoverinfo": "text+name",
            "marker": {"color": colour(index), "line": {"color": "white", "width": 1}},
        }
        for index, category in enumerate(categories)
    ]
    labels = [
        f"{text(label)}  <b>{format_bytes(total)}</b> "
        for (label, _), total in zip(bars, totals, strict=True)
    ]
    y = {"tickvals": list(range(len(bars))), "ticktext": labels, "range": [len(bars) - 0.5, -0.5]}
    return chart(
        data,
        axis_title(_UNITS[power]),
        y | {"showgrid": False, "fixedrange": True},
        80 + 32 * len(bars),
        barmode="stack",
        showlegend=True,
        uniformtext={"mode": "hide", "minsize": 11},
    )
