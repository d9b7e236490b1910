"""One self-contained HTML page about a dump, or about two."""

import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from psgpu.analysis import quality
from psgpu.analysis.comparison import compare
from psgpu.analysis.metrics import shown
from psgpu.analysis.profiles import profile_parameters
from psgpu.analysis.scores import Scores, read_scores
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.system.storage import Location

_COLOURS = "#1f6feb", "#d9730d"
_WORST, _POINTS, _MOST_PARAMETERS = 15, 500, 10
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
    try:
        import matplotlib
    except ImportError:
        raise InputError("a report needs an extra: pip install 'psgpu[report]'") from None
    runs = {name: read_scores(dump, label, prediction, by, group) for name, dump in zip("AB", dumps, strict=False)}
    results = {name: quality.assess(scores) for name, scores in runs.items()}
    columns = [name for name in results["A"] if name != "segments"]
    parts = [
        _HEAD,
        *(f"<p><b>{name}</b>: {html.escape(dump.name)}</p>" for name, dump in zip(runs, dumps, strict=True)),
    ]
    parts += [
        "<h2>Metrics</h2>",
        _table(["run", *columns], ([name, *map(result.get, columns)] for name, result in results.items())),
    ]
    if len(dumps) > 1:
        parts += _differences(compare((dumps[0], dumps[1]), label, prediction, by, 1e-6, 10))
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "font.size": 9,
            "svg.fonttype": "none",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    ):
        parts += ["<h2>Curves</h2>", _charts(_curves(runs))]
        drifts = [_drift(name, dump) for name, dump in zip(runs, dumps, strict=True)]
    for name, result in results.items():
        parts.append(f"<h2>Worst segments of {name}{f', by {html.escape(by)}' if by else ''}</h2>")
        rows = ([segment[column] for column in _SEGMENT_COLUMNS] for segment in result.get("segments", [])[:_WORST])
        parts.append(_table(_SEGMENT_COLUMNS, rows) if by else "<p>Give --by FIELD to see them.</p>")
    charts = [chart for own in drifts for chart in own]
    parts += [
        "<h2>Parameter drift</h2>",
        _charts(charts) if charts else "<p>The dump has no parameters; see --dump-param.</p>",
    ]
    return "\n".join([*parts, "</html>\n"])


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return (
            "<tr>"
            + "".join(
                f"<{tag}>{html.escape(f'{cell:.4f}' if isinstance(cell, float) else shown(cell))}</{tag}>"
                for cell in cells
            )
            + "</tr>"
        )

    titles = (name.replace("_", " ") for name in header)
    return f'<div class="scroll"><table>{line("th", titles)}{"".join(line("td", row) for row in rows)}</table></div>'


def _differences(diff: dict[str, Any]) -> list[str]:
    rows = [
        [name, diff[name]["a"], diff[name]["b"], diff[name]["change"], *(diff[name]["interval"] or [None] * 2)]
        for name in ("auc", "logloss")
        if diff[name]
    ]
    odd = "".join(
        f"; {found['count']:,} {name.replace('_', ' ')}" for name, found in diff["ids"].items() if found["count"]
    )
    field = html.escape(diff["first_different_field"] or "none")
    return [
        f"<h2>B against A</h2><p>{diff['samples']:,} joined instances{odd}. First field that differs: {field}.</p>",
        _table(["metric", "A", "B", "change", "95% from", "to"], rows),
    ]


def _axes(title: str, x: str, y: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((3.3, 2.9), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    return axes


def _charts(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def _svg(axes: Any) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8)
    else:
        axes.text(0.5, 0.5, "undefined: one class only", ha="center", transform=axes.transAxes)
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _curves(runs: dict[str, Scores]) -> list[str]:
    roc, precision = (
        _axes("ROC", "false positive rate", "true positive rate"),
        _axes("Precision-recall", "recall", "precision"),
    )
    calibration, scores = (
        _axes("Calibration", "mean prediction", "click rate"),
        _axes("Score histograms", "prediction", "share of its class"),
    )
    edges = np.linspace(0, max(1e-9, *(run.predictions.max() for run in runs.values())), 41)
    for (name, run), colour in zip(runs.items(), _COLOURS, strict=False):
        levels, counts = quality.levels(run.labels, run.predictions)
        negatives, positives = np.cumsum(counts[::-1], axis=0).T
        if negatives[-1] and positives[-1]:
            kept = np.unique(np.searchsorted(negatives + positives, np.linspace(1, len(run.labels), _POINTS)))
            roc.plot(
                np.r_[0, negatives[kept] / negatives[-1]],
                np.r_[0, positives[kept] / positives[-1]],
                color=colour,
                label=name,
            )
            precision.plot(
                positives[kept] / positives[-1], (positives / (negatives + positives))[kept], color=colour, label=name
            )
        sizes = counts.sum(axis=1)
        bins = (np.cumsum(sizes) - sizes) * 20 // len(run.labels)
        size, predicted, clicks = (
            np.bincount(bins, weights)[np.unique(bins)] for weights in (sizes, sizes * levels, counts[:, 1])
        )
        calibration.plot(predicted / size, clicks / size, ".-", color=colour, label=name)
        for own, kind, style in zip(counts.T, ("no click", "click"), (":", "-"), strict=True):
            if own.any():
                scores.stairs(
                    np.histogram(levels, edges, weights=own)[0] / own.sum(),
                    edges,
                    color=colour,
                    ls=style,
                    label=f"{name}, {kind}",
                )
    for axes in (roc, calibration):
        axes.axline((0, 0), slope=1, color="#999", lw=0.6)
    return [_svg(axes) for axes in (roc, precision, calibration, scores)]


def _drift(run: str, dump: Dump) -> list[str]:
    series = list(profile_parameters(dump).items())[:_MOST_PARAMETERS]
    charts = []
    for kind, title in (("norm", "Norm"), ("drift", "Distance from the first batch")) if series else ():
        axes = _axes(f"{title}, {run}", "dumped batch", "L2")
        for name, points in series:
            axes.plot(
                np.array([point[kind] for point in points], float), label=f" {name[:40]}"
            )  # a leading _ would hide it
        charts.append(_svg(axes))
    return charts
