"""Pieces of HTML. Each takes plain text, and escapes it, unless a parameter is named as markup."""

from collections.abc import Iterable
from html import escape

from sennit.report.charts import colour


def label(index: int, name: str) -> str:
    return f'<span class="swatch" style="background: {colour(index)}"></span>{escape(name)}'


def note(words: str) -> str:
    return f'<p class="note">{escape(words)}</p>' if words else ""


def table(headings: Iterable[str], markup_rows: Iterable[str]) -> str:
    """A heading may break after a dot, as in a config key."""
    head = "".join(f"<th>{escape(heading).replace('.', '.<wbr>')}</th>" for heading in headings)
    return f'<div class="wide"><table><tr>{head}</tr>{"".join(markup_rows)}</table></div>'


def cells(texts: Iterable[str], kind: str = "number") -> str:
    return "".join(f'<td class="{kind}">{escape(text)}</td>' for text in texts)


def folded(markup_summary: str, markup: str, *, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{markup_summary}</summary>{markup}</details>"


def grid(markup_figures: Iterable[str]) -> str:
    figures = "".join(markup_figures)
    return figures and f'<div class="grid">{figures}</div>'
