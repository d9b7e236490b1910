"""A job's summary for a Python program: as the columns of a table, as a text, and as HTML."""

import html
from typing import Any

from psgpu.errors import counted

Summary = dict[str, Any]

_PLACE = ("epoch", "phase", "label")
_SHOWN = (*_PLACE, "samples", "auc", "gauc", "logloss", "copc", "rmse", "seconds")
_MOST_ROWS = 40  # of a text or a page; the middle is left out


def history_columns(summary: Summary) -> dict[str, list[Any]]:
    """A metric that a row does not have is None."""
    rows = _history_rows(summary)
    names = dict.fromkeys([*_PLACE, *(name for row in rows for name in row)])
    return {name: [row.get(name) for row in rows] for name in names}


def summary_text(summary: Summary, output: str | None) -> str:
    rows = _shown_cells(summary)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join([_heading(summary, output), *lines])


def summary_html(summary: Summary, output: str | None) -> str:
    rows = _shown_cells(summary)
    page = f"<p>{html.escape(_heading(summary, output))}</p>"
    if rows:
        body = "".join(_html_row("td", row) for row in rows[1:])
        page += f"<table><thead>{_html_row('th', rows[0])}</thead><tbody>{body}</tbody></table>"
    # Jupyter would else take the text between two dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def _history_rows(summary: Summary) -> list[dict[str, Any]]:
    rows = []
    for epoch, phases in enumerate(summary.get("epochs", ()), 1):
        for phase, metrics in phases.items():
            # The summary of a job that an older release has finished has no `labels`.
            for label, own in metrics.get("labels", {None: metrics}).items():
                rows.append({"epoch": epoch, "phase": phase, "label": label, **own, "seconds": metrics["seconds"]})
    return rows


def _heading(summary: Summary, output: str | None) -> str:
    if "tables" not in summary:
        return "JobResult: empty"
    parts = [f"{sum(table['keys'] for table in summary['tables'].values()):,} keys"]
    if "best_epoch" in summary:
        parts.append(f"kept epoch {summary['best_epoch']} of {len(summary['epochs'])}")
    if watched := summary.get("watch"):
        parts.append(f"{watched['samples']:,} samples of {counted(watched['files'], 'file')}")
    if output:
        parts.append(f"in {output}")
    return f"JobResult: {', '.join(parts)}"


def _shown_cells(summary: Summary) -> list[list[str]]:
    """Return a header and the rows below it, or nothing if the job had no epoch."""
    rows = _history_rows(summary)
    if not rows:
        return []
    names = [name for name in _SHOWN if any(name in row for row in rows)]
    if all("logloss" in row for row in rows):
        names = [name for name in names if name != "rmse"]  # it tells little of clicks
    cells = [[_cell(name, row.get(name)) for name in names] for row in rows]
    if len(cells) > _MOST_ROWS:
        cells = [*cells[: _MOST_ROWS // 2], ["..."] * len(names), *cells[-_MOST_ROWS // 2 :]]
    return [names, *cells]


def _cell(name: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.1f}" if name == "seconds" else f"{value:.4f}"


def _html_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
