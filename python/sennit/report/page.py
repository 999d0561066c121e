"""The page itself. Every text from a run passes through `escape`, or `charts.text`."""

import json
import os
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from sennit._core import Cluster, Refusal
from sennit.planner.plan import Plan, read_cluster
from sennit.report.charts import Chart, shorten
from sennit.report.curves import MOST_POINTS, curve_chart, panels
from sennit.report.heatmaps import members_chart, run_heatmaps
from sennit.report.markup import folded, grid, label, note
from sennit.report.memory import memory_chart
from sennit.report.planned import Plans
from sennit.report.ranking import ranking
from sennit.report.runs import Job, Rounds, Run, island_folders, read_rounds, read_run, reading
from sennit.report.timeline import Timeline

_CONTROLS = """<div class="options">
<label>Smoothing <input id="smoothing" type="range" min="0" max="20" value="8">
<output></output></label>
<label>x <select id="unit"><option>step</option><option>tokens</option></select></label>
<label><input id="log-x" type="checkbox">log x</label>
<label><input id="log-y" type="checkbox">log y</label>
<label><input id="clip" type="checkbox" checked>clip the first losses</label>
</div>"""
_MOST_ON_ONE_SCALE = 5


def write_report(
    folders: Sequence[str], output: Path, cluster: str | None, family: str | None
) -> str:
    if cluster is not None:  # a slip here is no reason that a run has for lacking a plan
        Cluster(read_cluster(cluster), cluster)
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths])

    def name_of(path: Path) -> str:
        return _printable(str(path.relative_to(shared)))

    jobs = dict.fromkeys(job for path in paths for job in island_folders(path) or [path])
    runs = [read_run(job, name_of(job)) for job in jobs]
    rounds = {name_of(path): found for path in paths if (found := read_rounds(path))}
    page = _Page(runs, rounds, Plans(cluster, family)).html(compete=len(paths) > 1)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Refusal(f"cannot write {output}: {error.strerror}; check -o") from None
    return f"wrote {output}"


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in name)


class _Page:
    def __init__(self, runs: Sequence[Run], rounds: Mapping[str, Rounds], plans: Plans) -> None:
        self._runs, self._rounds, self._plans = runs, rounds, plans
        self._charts: list[Chart] = []

    def html(self, *, compete: bool) -> str:
        sections = [ranking(self._runs, compete=compete)]
        sections += [self._curves(), self._members(), self._memory()]
        sections += [
            folded(f"<h2>{label(index, run.name)}</h2>", self._details(run), is_open=not compete)
            for index, run in enumerate(self._runs)
        ]
        here = Path(__file__).parent
        template = Template((here / "page.html").read_text(encoding="utf-8"))
        return template.substitute(
            title=escape(", ".join(run.name for run in self._runs)),
            body="\n".join(f"<section>{section}</section>" for section in sections if section),
            script=(here / "page.js").read_text(encoding="utf-8"),
            library=get_plotlyjs(),
            # Without a "<", no text can end the script.
            charts=json.dumps(self._charts, separators=(",", ":")).replace("<", "\\u003c"),
        )

    def _figure(self, chart: Chart, title: str, remark: str = "") -> str:
        self._charts.append(chart)
        caption = f"<figcaption>{escape(title)} <span>{escape(remark)}</span></figcaption>"
        place = f'<div class="chart" data-chart="{len(self._charts) - 1}"></div>'
        return f"<figure>{caption}{place}</figure>"

    def _curves(self) -> str:
        runs = self._runs
        figures = grid(self._figure(curve_chart(runs, each), each.title) for each in panels(runs))
        legend = "".join(
            f'<label><input type="checkbox" data-run="{index}" checked>'
            f"{label(index, shorten(run.name))}</label>"
            for index, run in enumerate(runs)
        )
        notes = []
        if any(len(run["step"]) > MOST_POINTS for run in runs):
            notes.append("A line is the median of neighbouring steps, and a band is their range.")
        if any((run["skipped"].values == 1).any() for run in runs):
            notes.append("Crosses mark skipped steps.")
        controls = f'<form id="controls">{_CONTROLS}<div class="runs">{legend}</div></form>'
        return controls + (figures or note("No step has been logged.")) + note(" ".join(notes))

    def _members(self) -> str:
        return "".join(
            self._figure(members_chart(rounds), "Members of each round", name)
            for name, rounds in self._rounds.items()
        )

    def _memory(self) -> str:
        alike: dict[str, tuple[Job, Plan | None, list[str]]] = {}
        for run in self._runs:  # A sweep's runs mostly need the same memory, and share their bars.
            if run.job is not None:
                plan = None if isinstance(found := self._plans.of(run.job), str) else found
                key = json.dumps([run.job.memory, plan and plan["memory_by_category"]])
                alike.setdefault(key, (run.job, plan, []))[2].append(shorten(run.name))
        bars: list[tuple[str, Mapping[str, int]]] = []
        for job, plan, (name, *others) in alike.values():
            owners = f"{name} and {len(others)} more" if others else name
            for tier, sizes in job.memory.items():
                # Every job has a little on the host, for its batches and its saves.
                if tier != "device" and sizes.keys() <= {"other"}:
                    continue
                bars.append((f"{owners}: {tier}, allocated", sizes))
                if plan and (planned := plan["memory_by_category"].get(tier)) is not None:
                    bars.append((f"planned for {shorten(plan['cluster'])}", planned))
        return self._figure(memory_chart(bars), "Memory", "on the fullest rank") if bars else ""

    def _details(self, run: Run) -> str:
        heatmaps = grid(self._figure(*each) for each in run_heatmaps(run))
        if run.job is None:
            return heatmaps + note("It has no run.json, so no memory and no timeline are shown.")
        summary = f"<pre>{escape(run.job.summary)}</pre>"
        config = folded("Config", f"<pre>{escape(run.job.config)}</pre>")
        return summary + config + heatmaps + self._timelines(run, run.job)

    def _timelines(self, run: Run, job: Job) -> str:
        shown: list[tuple[Timeline, str]] = []
        notes = []
        if (trace := run.trace) is None:
            notes.append("No step was traced; set debug.trace_steps for a measured timeline.")
        else:
            job = trace.job  # the run may have been resumed under another layout
            with reading(trace.path):
                measured = Timeline(trace.events, job.ranks // job.pipeline)
            shown.append((measured, f"Step {trace.step:,}, measured"))
        if isinstance(plan := self._plans.of(job), str):
            notes.append(f"There is no plan: {plan}.")
        else:
            planned = Timeline(plan["trace"]["traceEvents"], job.ranks // job.pipeline)
            shown.append((planned, f"Planned for {plan['cluster']}"))
        lengths = [timeline.length for timeline, _ in shown]
        apart = bool(shown) and max(lengths) > _MOST_ON_ONE_SCALE * min(lengths)
        if apart:
            notes.append("The two are too far apart to share a scale.")
        figures = (
            self._figure(
                timeline.chart(timeline.length if apart else max(lengths)),
                title,
                f"{timeline.length:,.1f} ms, computing for {timeline.busy_share:.0%} of it",
            )
            for timeline, title in shown
        )
        return "".join([*figures, *map(note, notes)])
