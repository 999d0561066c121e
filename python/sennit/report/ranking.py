"""The head of the page: which run won, and a table of the runs from best to worst."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from sennit.report.markup import cells, folded, label, note, table
from sennit.report.runs import Run, Series
from sennit.report.settings import differences, parent_of

_MOST_SETTINGS = 4
_HOUSEKEEPING = ("checkpoint.", "log.", "debug.")
_CHOOSE_THE_TEXT = (
    *("data.validation", "data.tokenizer", "data.format", "data.seq_len"),
    *("train.eval_batches", "train.global_batch"),
)


def ranking(runs: Sequence[Run], *, compete: bool) -> str:
    """The islands of one run do not `compete`."""
    validated = any(run["validation_loss"] for run in runs)
    scores = [_validation(run) if validated else _training(run) for run in runs]
    order = list(range(len(runs)))
    if compete:
        order.sort(key=lambda i: (scores[i] is None, scores[i] or 0))
    ranked = [(runs[i], s) for i in order if (s := scores[i]) is not None and s < math.inf]
    decided = compete and bool(ranked)

    differing = differences(runs)
    shown = [key for key in differing if not key.startswith(_HOUSEKEEPING)][:_MOST_SETTINGS]
    figures = [_figures(run, ranked[0][1] if decided and validated else None) for run in runs]
    headings = [heading for heading in figures[0] if any(each[heading] for each in figures)]
    rows = []
    for index in order:
        parent = parent_of(runs[index], runs)
        name = label(index, runs[index].name) + (note(str(parent)) if parent else "")
        if (losses := runs[index]["loss"]) and math.isnan(losses.values[-1]):
            name += note("its last loss is not finite")
        rows.append(
            ('<tr class="won">' if decided and index == order[0] else "<tr>")
            + f"<td>{name}</td>"
            + cells((differing[key][index] for key in shown), "setting")
            + cells(figures[index][heading] for heading in headings)
            + "</tr>"
        )
    parts = [
        _verdict(ranked, "validation loss" if validated else "training loss") if decided else "",
        note(_caveats(ranked, list(differing), validated=validated)) if decided else "",
        table(["run", *shown, *headings], rows),
        note(
            "The validation loss is the latest, the training loss is the mean of the last "
            "5% of the steps, and the throughput is the median."
        ),
    ]
    if others := [key for key in differing if key not in shown]:
        rows = [
            f"<tr><td>{escape(key)}</td>{cells((differing[key][i] for i in order), 'setting')}</tr>"
            for key in others
        ]
        names = ["key", *(runs[index].name for index in order)]
        parts.append(folded(f"Other settings that differ ({len(others)})", table(names, rows)))
    return "".join(parts)


def _validation(run: Run) -> float | None:
    """A run that ended in NaN must not win by an earlier step."""
    series = run["validation_loss"]
    return float(np.nan_to_num(series.values[-1], nan=math.inf)) if series else None


def _training(run: Run) -> float | None:
    """One batch's loss is too noisy to rank by."""
    if not (series := run["loss"]):
        return None
    last = series.where(series.steps > 0.95 * series.steps[-1]).finite()
    return float(last.values.mean()) if last else math.inf


def _figures(run: Run, best: float | None) -> dict[str, str]:
    latest, throughput = _validation(run), run["tokens_per_second"].finite()
    skipped = np.sum(run["skipped"].values == 1)
    behind = latest - best if best is not None and latest is not None else 0
    return {
        "validation": _loss(latest),
        "behind": f"+{behind:.4f}" if 0 < behind < math.inf else "",
        "earlier best": _earlier_best(run["validation_loss"]),
        "training": _loss(_training(run)),
        "steps": _count(run["step"]),
        "skipped": f"{skipped:,}" if skipped else "",
        "tokens": _count(run["tokens"]),
        "tokens/s": f"{np.median(throughput.values):,.0f}" if throughput else "",
        "ranks": f"{run.job.ranks:,}" if run.job else "",
    }


def _earlier_best(validation: Series) -> str:
    """It shows a run that has begun to overfit or diverge."""
    if not (known := validation.finite()):
        return ""
    best = known.values.argmin()
    if known.values[best] == validation.values[-1]:
        return ""
    return f"{_loss(known.values[best])} at {known.steps[best]:,.0f}"


def _loss(value: float | None) -> str:
    return "" if value is None else f"{value:#.5g}" if value < math.inf else "not finite"


def _count(series: Series) -> str:
    return _whole(known.values[-1]) if (known := series.finite()) else ""


def _whole(count: float) -> str:
    return f"{count:,.0f}" if count < 1e9 else f"{count / 1e9:,.2f}B"


def _verdict(ranked: Sequence[tuple[Run, float]], measure: str) -> str:
    (winner, best), *others = ranked
    words = f"has the lowest {measure}: {_loss(best)}"
    if others:
        second, score = others[0]
        lead = f"{score - best:.2g} below" if score > best else "level with"
        words += f", which is {lead} {second.name}"
    return f'<p class="verdict"><b>{escape(winner.name)}</b> {escape(words)}.</p>'


def _caveats(ranked: Sequence[tuple[Run, float]], differing: list[str], *, validated: bool) -> str:
    """What may make the order unfair."""
    field = "validation_loss" if validated else "loss"
    tokens = np.array([run.tokens_at(run[field].steps[-1:])[0] for run, _ in ranked])
    caveats = []
    if tokens.min() < 0.99 * tokens.max():
        caveats.append(
            "The runs are compared after different numbers of tokens, "
            f"from {_whole(tokens.min())} to {_whole(tokens.max())}."
        )
    if not validated:
        caveats.append("No run has validated; data.validation gives a surer order.")
    elif keys := [key for key in _CHOOSE_THE_TEXT if key in differing]:
        caveats.append(f"They may validate on different text, as they differ in {', '.join(keys)}.")
    return " ".join(caveats)
