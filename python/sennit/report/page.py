"""The page itself. Every text from a run passes through `escape`, or `charts.text`."""

import json
import os
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

import numpy as np
from plotly.offline import get_plotlyjs

from sennit._core import Cluster, Refusal
from sennit.planner.plan import read_cluster
from sennit.report import experts
from sennit.report.charts import Chart, colour, shorten
from sennit.report.curves import MOST_POINTS, TITLES, curve_chart
from sennit.report.memory import memory_chart
from sennit.report.planned import Plans
from sennit.report.rounds import Round, island_folders, members_chart, read_rounds
from sennit.report.runs import Column, Job, Run, damaged, read_run
from sennit.report.timeline import Timeline

_HEADINGS = ("run", "ranks", "steps", "skipped", "tokens", "loss", "validation", "tokens/s")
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
    page = _Page(runs, rounds, Plans(cluster, family)).html()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Refusal(f"cannot write {output}: {error.strerror}; check -o") from None
    return f"wrote {output}"


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in name)


class _Page:
    def __init__(
        self, runs: Sequence[Run], rounds: Mapping[str, list[Round]], plans: Plans
    ) -> None:
        self._runs, self._rounds, self._plans = runs, rounds, plans
        self._charts: list[Chart] = []

    def html(self) -> str:
        sections = [self._table(), self._curves(), self._members(), self._memory()]
        sections += [self._details(index, run) for index, run in enumerate(self._runs)]
        template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
        return template.substitute(
            title=escape(", ".join(run.name for run in self._runs)),
            body="\n".join(f"<section>{section}</section>" for section in sections if section),
            library=get_plotlyjs(),
            # Without a "<", no text can end the script.
            charts=json.dumps(self._charts, separators=(",", ":")).replace("<", "\\u003c"),
        )

    def _figure(self, chart: Chart, title: str, remark: str = "") -> str:
        self._charts.append(chart)
        caption = f"<figcaption>{escape(title)} <span>{escape(remark)}</span></figcaption>"
        place = f'<div class="chart" data-chart="{len(self._charts) - 1}"></div>'
        return f"<figure>{caption}{place}</figure>"

    def _table(self) -> str:
        rows = ["".join(f"<th>{heading}</th>" for heading in _HEADINGS)]
        for index, run in enumerate(self._runs):
            metrics = run.metrics
            throughputs = _known(metrics["tokens_per_second"])
            cells = (
                _name(index, run),
                f"{run.job.ranks:,}" if run.job else "",
                _last(metrics["step"], ",.0f"),
                f"{np.sum(metrics['skipped'] == 1):,}",
                _last(metrics["tokens"], ",.0f"),
                _last(metrics["loss"], ".5g"),
                _last(metrics["validation_loss"], ".5g"),
                f"{np.median(throughputs):,.0f}" if throughputs.size else "",
            )
            rows.append("".join(f"<td>{cell}</td>" for cell in cells))
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        note = _note("The losses are the latest that are finite, and the throughput is the median.")
        return f'<div class="wide"><table>{table}</table></div>{note}'

    def _curves(self) -> str:
        figures = (self._figure(curve_chart(self._runs, f), title) for f, title in TITLES.items())
        metrics = [run.metrics for run in self._runs]
        notes = {
            "A line is the median of neighbouring steps, and a band is their range.": any(
                len(each["step"]) > MOST_POINTS for each in metrics
            ),
            "Rings or dots are the validation loss.": any(
                _known(each["validation_loss"]).size for each in metrics
            ),
            "Crosses mark skipped steps.": any((each["skipped"] == 1).any() for each in metrics),
        }
        note = _note(" ".join(words for words, applies in notes.items() if applies))
        return f'<div class="grid">{"".join(figures)}</div>{note}'

    def _members(self) -> str:
        return "".join(
            self._figure(members_chart(rounds), "Members of each round", name)
            for name, rounds in self._rounds.items()
        )

    def _memory(self) -> str:
        bars: list[tuple[str, Mapping[str, int]]] = []
        for run in self._runs:
            if run.job is None:
                continue
            plan = self._plans.of(run.job)
            for tier, sizes in run.job.memory.items():
                # Every job has a little on the host, for its batches and its saves.
                if tier != "device" and sizes.keys() <= {"other"}:
                    continue
                bars.append((f"{shorten(run.name)}: {tier}, allocated", sizes))
                if not isinstance(plan, str) and tier in plan["memory_by_category"]:
                    label = f"planned for {shorten(plan['cluster'])}"
                    bars.append((label, plan["memory_by_category"][tier]))
        return self._figure(memory_chart(bars), "Memory", "on the fullest rank") if bars else ""

    def _details(self, index: int, run: Run) -> str:
        heading = f"<h2>{_name(index, run)}</h2>"
        if run.job is None:
            return heading + _note("It has no run.json, so no memory and no timeline are shown.")
        summary = f"<pre>{escape(run.job.summary)}</pre>"
        config = f"<details><summary>Config</summary><pre>{escape(run.job.config)}</pre></details>"
        return heading + summary + config + self._loads(run) + self._timelines(run, run.job)

    def _loads(self, run: Run) -> str:
        figures = "".join(
            self._figure(experts.load_chart(run, field), *titles)
            for field, titles in experts.TITLES.items()
            if run.by_router[field]
        )
        return figures and f'<div class="grid">{figures}</div>'

    def _timelines(self, run: Run, job: Job) -> str:
        shown: list[tuple[Timeline, str]] = []
        notes = []
        if (trace := run.trace) is None:
            notes.append("No step was traced; set debug.trace_steps for a measured timeline.")
        else:
            job = trace.job  # the run may have been resumed under another layout
            try:
                measured = Timeline(trace.events, job.ranks // job.pipeline)
            except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                raise damaged(trace.path, error) from None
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
        return "".join([*figures, *map(_note, notes)])


def _name(index: int, run: Run) -> str:
    return f'<span class="swatch" style="background: {colour(index)}"></span>{escape(run.name)}'


def _note(words: str) -> str:
    return f'<p class="note">{escape(words)}</p>' if words else ""


def _known(values: Column) -> Column:
    return values[np.isfinite(values)]


def _last(values: Column, form: str) -> str:
    known = _known(values)
    return format(known[-1], form) if known.size else ""
