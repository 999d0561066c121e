"""The islands of a run, and each round's members."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sennit.files import read_json
from sennit.report.charts import Chart, chart
from sennit.report.runs import damaged

_MOST_COLUMNS = 500
_STATES = ("absent", "joined", "member")
_SHADES = [[0, "#b5302a"], [0.5, "#f0b46e"], [1, "#cfe0f3"]]


@dataclass(frozen=True)
class Round:
    number: int
    members: dict[int, bool]
    """Whether each had joined afresh, after the run's start."""


def island_folders(run: Path) -> list[Path]:
    """Those that have logged a step, by their indices."""
    found = {
        int(digits): log.parent
        for log in run.glob("island-*/metrics.jsonl")
        if (digits := log.parent.name.removeprefix("island-")).isdecimal()
    }
    return [found[index] for index in sorted(found)]


def read_rounds(run: Path) -> list[Round]:
    rounds = []
    for file in sorted(run.glob("rounds/*.json")):
        fields = read_json(file)
        try:
            members = {int(m["island"]): m.get("joined_at", 0) > 0 for m in fields["members"]}
            rounds.append(Round(int(fields["round"]), members))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged(file, error) from None
    return rounds


def members_chart(rounds: list[Round]) -> Chart:
    """A row for each island. A cell has the worst of its rounds."""
    islands = sorted({island for each in rounds for island in each.members})
    states = np.array(
        [[2 - each.members[k] if k in each.members else 0 for each in rounds] for k in islands]
    )
    bins = np.array_split(np.arange(len(rounds)), min(len(rounds), _MOST_COLUMNS))
    cells = [[int(row[columns].min()) for columns in bins] for row in states]
    heatmap = {
        "type": "heatmap",
        "x": [rounds[columns[-1]].number for columns in bins],
        "y": [f"island {island}" for island in islands],
        "z": cells,
        "text": [[_STATES[cell] for cell in row] for row in cells],
        "zmin": 0,
        "zmax": 2,
        "ygap": 2,
        "colorscale": _SHADES,
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "tickvals": [0, 1, 2],
            "ticktext": _STATES,
        },
        "hovertemplate": "%{y}, round %{x:,}: %{text}<extra></extra>",
    }
    x = {"title": {"text": "round", "standoff": 4}, "showgrid": False}
    y = {"type": "category", "autorange": "reversed", "showgrid": False}
    return chart([heatmap], x, y, min(140 + 14 * len(islands), 480))
