"""One self-contained HTML page about a dump, or about two."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from psgpu.analysis.comparison import compare
from psgpu.analysis.metrics import Metrics
from psgpu.analysis.profiles import profile_parameters
from psgpu.analysis.quality import assess
from psgpu.analysis.scores import read_scores
from psgpu.analysis.value_text import value_text
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.system.storage import Location

_WORST_SEGMENTS = 15
_SEGMENT_COLUMNS = "segment", "samples", "auc", "logloss", "normalized_entropy", "actual_ctr", "predicted_ctr", "copc"
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>psgpu report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
  max-width: 1160px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 24px 0 6px }
p { margin: 4px 0; overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #d8dee4 } th { font-weight: 600 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 8px }
svg { width: 100%; height: auto }
</style><h1>psgpu report</h1>"""


def is_report(path: Location) -> bool:
    with path.open() as file:
        return b"<title>psgpu report</title>" in file.read(200)


def make_report(dumps: Sequence[Dump], label: str, prediction: str, by: str | None, group: str | None) -> str:
    """The page for one or two dumps, which it calls A and B. The other arguments name fields."""
    try:
        from psgpu.analysis.charts import drift_charts, quality_charts
    except ImportError:
        raise InputError("a report needs an extra: pip install 'psgpu[report]'") from None
    runs = dict(zip("AB", dumps, strict=False))
    scores = {run: read_scores(dump, label, prediction, by, group) for run, dump in runs.items()}
    results = {run: assess(scores[run]) for run in runs}

    parts = [_HEAD]
    parts += [f"<p><b>{run}</b>: {html.escape(dump.name)}</p>" for run, dump in runs.items()]
    parts += _metrics_section(results)
    if "B" in runs:
        parts += _comparison_section(compare((runs["A"], runs["B"]), label, prediction, by, tolerance=1e-6, top=10))
    parts += ["<h2>Curves</h2>", _grid(quality_charts(scores))]
    for run, result in results.items():
        parts += _segments_section(run, result, by)
    drifts = [chart for run, dump in runs.items() for chart in drift_charts(run, profile_parameters(dump))]
    parts.append("<h2>Parameter drift</h2>")
    parts.append(_grid(drifts) if drifts else "<p>The dump has no parameters; see --dump-param.</p>")
    parts.append("</html>\n")
    return "\n".join(parts)


def _metrics_section(results: dict[str, Metrics]) -> list[str]:
    columns = [name for name in results["A"] if name != "segments"]
    rows = [[run, *(result[name] for name in columns)] for run, result in results.items()]
    return ["<h2>Metrics</h2>", _table(["run", *columns], rows)]


def _comparison_section(diff: dict[str, Any]) -> list[str]:
    counts = [f"{diff['samples']:,} joined instances"]
    for reason, ids in diff["ids"].items():
        if ids["count"]:
            counts.append(f"{ids['count']:,} {reason.replace('_', ' ')}")
    field = html.escape(diff["first_different_field"] or "none")
    rows = []
    for name in ("auc", "logloss"):
        metric = diff[name]
        if metric is not None:
            low, high = metric["interval"] or (None, None)
            rows.append([name, metric["a"], metric["b"], metric["change"], low, high])
    return [
        f"<h2>B against A</h2><p>{'; '.join(counts)}. First field that differs: {field}.</p>",
        _table(["metric", "A", "B", "change", "95% from", "to"], rows),
    ]


def _segments_section(run: str, result: Metrics, by: str | None) -> list[str]:
    if not by:
        return [f"<h2>Worst segments of {run}</h2>", "<p>Give --by FIELD to see them.</p>"]
    rows = [[segment[column] for column in _SEGMENT_COLUMNS] for segment in result["segments"][:_WORST_SEGMENTS]]
    return [f"<h2>Worst segments of {run}, by {html.escape(by)}</h2>", _table(_SEGMENT_COLUMNS, rows)]


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    head = _table_row("th", [name.replace("_", " ") for name in header])
    body = "".join(_table_row("td", row) for row in rows)
    return f'<div class="scroll"><table>{head}{body}</table></div>'


def _table_row(tag: str, values: Iterable[Any]) -> str:
    texts = [f"{value:.4f}" if isinstance(value, float) else value_text(value) for value in values]
    cells = "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
    return f"<tr>{cells}</tr>"


def _grid(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'
