"""The report's charts, each as the text of an SVG element. Importing this needs matplotlib."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from psgpu.analysis.quality import Levels, levels_of
from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.scores import Scores

_COLOURS = {"A": "#1f6feb", "B": "#d9730d"}
_STYLE: Any = {
    "text.parse_math": False,  # a name in a dump may hold dollar signs
    "font.size": 9,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_CURVE_POINTS = 500
_CALIBRATION_BINS = 20
_HISTOGRAM_BINS = 40
_MOST_PARAMETERS = 10
_LONGEST_NAME = 40


def quality_charts(runs: dict[str, Scores]) -> list[str]:
    """ROC, precision-recall, calibration and score histograms of run "A", and of "B" if there is one."""
    highest_prediction = max(run.predictions.max() for run in runs.values())
    edges = np.linspace(0, max(1e-9, highest_prediction), _HISTOGRAM_BINS + 1)
    with matplotlib.rc_context(_STYLE):
        roc = _axes("ROC", "false positive rate", "true positive rate")
        precision_recall = _axes("Precision-recall", "recall", "precision")
        calibration = _axes("Calibration", "mean prediction", "click rate")
        histograms = _axes("Score histograms", "prediction", "share of its class")
        for run, scores in runs.items():
            levels = levels_of(scores)
            _plot_ranking(roc, precision_recall, run, levels)
            _plot_calibration(calibration, run, levels)
            _plot_histograms(histograms, run, levels, edges)
        for axes in (roc, calibration):
            axes.axline((0, 0), slope=1, color="#999", linewidth=0.6)
        return [_svg(axes) for axes in (roc, precision_recall, calibration, histograms)]


def drift_charts(run: str, series: dict[str, list[dict[str, Any]]]) -> list[str]:
    """The norms and the drifts that `profile_parameters` gives. Without parameters there is no chart."""
    if not series:
        return []
    charts = []
    with matplotlib.rc_context(_STYLE):
        for measure, title in (("norm", "Norm"), ("drift", "Distance from the first batch")):
            axes = _axes(f"{title}, {run}", "dumped batch", "L2")
            for name, points in list(series.items())[:_MOST_PARAMETERS]:
                label = " " + name[:_LONGEST_NAME]  # the legend leaves out a label that begins with an underscore
                axes.plot(np.array([point[measure] for point in points], float), label=label)
            charts.append(_svg(axes))
    return charts


def _plot_ranking(roc: Axes, precision_recall: Axes, run: str, levels: Levels) -> None:
    if not levels.counts.any(axis=0).all():  # one class only
        return
    # The instances at or above each threshold, from the highest threshold down.
    negatives, positives = np.cumsum(levels.counts[::-1], axis=0).T
    instances = np.rint(negatives + positives)
    drawn = np.unique(np.searchsorted(instances, np.linspace(1, instances[-1], _CURVE_POINTS)))
    false_positive_rate = negatives[drawn] / negatives[-1]
    recall = positives[drawn] / positives[-1]
    precision = positives[drawn] / instances[drawn]
    roc.plot(np.r_[0, false_positive_rate], np.r_[0, recall], color=_COLOURS[run], label=run)
    precision_recall.plot(recall, precision, color=_COLOURS[run], label=run)


def _plot_calibration(axes: Axes, run: str, levels: Levels) -> None:
    """The bins have about equally many instances. Equal predictions share a bin, so some may stay empty."""
    sizes = np.rint(levels.counts.sum(axis=1)).astype(np.int64)  # the two parts of a soft label make one instance
    instances_below = np.cumsum(sizes) - sizes
    bins = instances_below * _CALIBRATION_BINS // sizes.sum()
    filled = np.unique(bins)
    instances = np.bincount(bins, sizes)[filled]
    predicted_clicks = np.bincount(bins, sizes * levels.predictions)[filled]
    clicks = np.bincount(bins, levels.counts[:, 1])[filled]
    axes.plot(predicted_clicks / instances, clicks / instances, ".-", color=_COLOURS[run], label=run)


def _plot_histograms(axes: Axes, run: str, levels: Levels, edges: Floats) -> None:
    negatives, positives = levels.counts.T
    for counts, kind, style in ((negatives, "no click", ":"), (positives, "click", "-")):
        if counts.any():
            heights, _ = np.histogram(levels.predictions, edges, weights=counts)
            axes.stairs(heights / counts.sum(), edges, color=_COLOURS[run], linestyle=style, label=f"{run}, {kind}")


def _axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure((3.3, 2.9), layout="constrained").subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def _svg(axes: Any) -> str:
    curves, _ = axes.get_legend_handles_labels()
    if curves:
        axes.legend(frameon=False, fontsize=8)
    else:
        axes.text(0.5, 0.5, "undefined: one class only", ha="center", transform=axes.transAxes)
    file = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]  # without the XML declaration
