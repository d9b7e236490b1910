"""The report's charts, each as the text of an SVG element. Importing this needs matplotlib.

Runs are "A" and perhaps "B". Without `names_runs` there is only one, which the legends then do not name.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from psgpu.analysis.job_history import CURVE_METRICS, LabelHistory
from psgpu.analysis.parameter_drift import Series
from psgpu.analysis.quality import Levels, levels_of
from psgpu.analysis.report.metric_terms import TERMS
from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.scores import Scores
from psgpu.dump.shown_text import shortened, visible

_COLOURS = {"A": "#1f6feb", "B": "#d9730d"}
_STYLE: Any = {
    "text.parse_math": False,  # a name in a dump may hold dollar signs
    "font.size": 9,
    "svg.fonttype": "none",  # text stays text, which the browser sets in whatever font has its characters
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_PHASE_STYLES: dict[str, tuple[str, dict[str, Any]]] = {
    "train": ("training", {"linestyle": "--", "linewidth": 1, "markerfacecolor": "white"}),
    "eval": ("evaluation", {}),
}
_WIDTH = 3.3  # this and the next two in inches
_HEIGHT = 2.6
_LEGEND_ROW_HEIGHT = 0.17
_CURVE_POINTS = 500
_MOST_MARKERS = 30  # on a learning curve
_CALIBRATION_BINS = 20
_HISTOGRAM_BINS = 40
_SHOWN_ERRORS = (0.005, 0.995)  # quantiles; outliers would squeeze the others into one bin
_MOST_PARAMETERS = 10
_LONGEST_NAME = 32


class _Run(NamedTuple):
    name: str
    is_named: bool

    @property
    def colour(self) -> str:
        return _COLOURS[self.name]

    def label(self, detail: str = "") -> str:
        """A curve's name in the legend, or an empty text for none."""
        return ", ".join(filter(None, [self.name if self.is_named else "", detail]))


def click_charts(runs: Mapping[str, Scores], names_runs: bool) -> list[str]:
    """ROC, precision-recall, calibration and histograms of the predictions of a binary label."""
    highest_prediction = max(run.predictions.max() for run in runs.values())
    edges = np.linspace(0, max(1e-9, highest_prediction), _HISTOGRAM_BINS + 1)
    with _style():
        roc = _axes("ROC", "false positive rate", "true positive rate")
        precision_recall = _axes("Precision-recall", "recall", "precision")
        calibration = _axes("Calibration", "mean prediction", "click rate")
        histograms = _axes("Histograms of predictions", "prediction", "share of its class")
        for name, scores in runs.items():
            run = _Run(name, names_runs)
            levels = levels_of(scores)
            _plot_ranking(roc, precision_recall, run, levels)
            _plot_calibration(calibration, run, levels)
            _plot_histograms(histograms, run, levels, edges)
        for axes in (roc, precision_recall):
            if not axes.lines:
                axes.text(0.5, 0.5, "undefined: one class only", ha="center", transform=axes.transAxes)
        for axes in (roc, calibration):
            if axes.lines:
                _plot_diagonal(axes, through=0)
        return [_svg(axes) for axes in (roc, precision_recall, calibration, histograms)]


def value_charts(runs: Mapping[str, Scores], names_runs: bool) -> list[str]:
    """Calibration and the histogram of the errors, of a label with a squared loss."""
    errors = {name: scores.predictions - scores.labels for name, scores in runs.items()}
    ends = np.concatenate([np.quantile(own, _SHOWN_ERRORS) for own in errors.values()])
    margin = 1e-6 * max(1, np.abs(ends).max())  # all errors may be equal
    edges = np.linspace(ends.min() - margin, ends.max() + margin, _HISTOGRAM_BINS + 1)
    with _style():
        calibration = _axes("Calibration", "mean prediction", "mean label")
        histogram = _axes("Errors", "prediction - label", "share of the samples")
        for name, scores in runs.items():
            run = _Run(name, names_runs)
            inner_edges = np.quantile(scores.predictions, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
            bins = np.searchsorted(inner_edges, scores.predictions)
            shows = np.ones(len(bins)) if scores.shows is None else scores.shows
            sizes = np.bincount(bins, shows)
            predicted = np.bincount(bins, shows * scores.predictions)[sizes > 0] / sizes[sizes > 0]
            actual = np.bincount(bins, shows * scores.labels)[sizes > 0] / sizes[sizes > 0]
            calibration.plot(predicted, actual, ".-", color=run.colour, label=run.label())
            heights, _ = np.histogram(errors[name], edges, weights=shows)
            histogram.stairs(heights / shows.sum(), edges, color=run.colour, label=run.label())
        _plot_diagonal(calibration, through=float(predicted[0]))
        return [_svg(calibration), _svg(histogram)]


def learning_charts(runs: Mapping[str, LabelHistory], names_runs: bool) -> list[str]:
    """A chart for each metric that some run has measured."""
    charts = []
    with _style():
        for metric in dict.fromkeys(metric for history in runs.values() for metric in CURVE_METRICS[history.loss]):
            axes = _axes(TERMS[metric].title, "samples trained", "")
            axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5, integer=True))
            for name, history in runs.items():
                run = _Run(name, names_runs)
                for phase, (title, style) in _PHASE_STYLES.items():
                    if curve := history.curves.get((metric, phase)):
                        marker = "o" if len(curve.values) <= _MOST_MARKERS else ""
                        axes.plot(
                            *curve, marker=marker, markersize=4, color=run.colour, label=run.label(title), **style
                        )
            if axes.lines:
                charts.append(_svg(axes, legend_columns=2))
    return charts


def drift_charts(run: str | None, series: Series) -> list[str]:
    """The norms and the drifts that `profile_parameters` gives. Without parameters there is no chart."""
    if not series:
        return []
    charts = []
    with _style():
        for measure, title in (("norm", "Norm"), ("drift", "Distance from the first batch")):
            axes = _axes(f"{title}, {run}" if run else title, "dumped batch", "L2")
            for name, points in list(series.items())[:_MOST_PARAMETERS]:
                # The legend leaves out a label that begins with an underscore.
                label = " " + shortened(visible(name), _LONGEST_NAME)
                axes.plot(np.array([point[measure] for point in points], float), label=label)
            charts.append(_svg(axes, legend_columns=1))
    return charts


def _plot_ranking(roc: Axes, precision_recall: Axes, run: _Run, levels: Levels) -> None:
    if not levels.counts.any(axis=0).all():  # one class only
        return
    # The instances at or above each threshold, from the highest threshold down.
    negatives, positives = np.cumsum(levels.counts[::-1], axis=0).T
    instances = np.rint(negatives + positives)
    drawn = np.unique(np.searchsorted(instances, np.linspace(1, instances[-1], _CURVE_POINTS)))
    false_positive_rate = negatives[drawn] / negatives[-1]
    recall = positives[drawn] / positives[-1]
    precision = positives[drawn] / instances[drawn]
    roc.plot(np.r_[0, false_positive_rate], np.r_[0, recall], color=run.colour, label=run.label())
    precision_recall.plot(recall, precision, color=run.colour, label=run.label())


def _plot_calibration(axes: Axes, run: _Run, levels: Levels) -> None:
    """The bins have about equally many instances. Equal predictions share a bin, so some may stay empty."""
    sizes = np.rint(levels.counts.sum(axis=1)).astype(np.int64)  # the two parts of a soft label make one instance
    instances_below = np.cumsum(sizes) - sizes
    bins = instances_below * _CALIBRATION_BINS // sizes.sum()
    filled = np.unique(bins)
    instances = np.bincount(bins, sizes)[filled]
    predicted_clicks = np.bincount(bins, sizes * levels.predictions)[filled]
    clicks = np.bincount(bins, levels.counts[:, 1])[filled]
    axes.plot(predicted_clicks / instances, clicks / instances, ".-", color=run.colour, label=run.label())


def _plot_histograms(axes: Axes, run: _Run, levels: Levels, edges: Floats) -> None:
    negatives, positives = levels.counts.T
    for counts, kind, style in ((negatives, "no click", ":"), (positives, "click", "-")):
        if counts.any():
            heights, _ = np.histogram(levels.predictions, edges, weights=counts)
            axes.stairs(heights / counts.sum(), edges, color=run.colour, linestyle=style, label=run.label(kind))


def _plot_diagonal(axes: Axes, through: float) -> None:
    """The chart's limits grow to hold the point at `through`."""
    axes.axline((through, through), slope=1, color="#999", linewidth=0.6)


@contextlib.contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # see svg.fonttype
        yield


def _axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure((_WIDTH, _HEIGHT), layout="constrained").subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def _svg(axes: Any, legend_columns: int | None = None) -> str:
    """With `legend_columns` the legend goes below the chart, for curves that leave no corner free."""
    curves, _ = axes.get_legend_handles_labels()
    if legend_columns:
        axes.figure.legend(loc="outside lower center", ncols=legend_columns, fontsize=8, frameon=False)
        rows = math.ceil(len(curves) / legend_columns)
        axes.figure.set_figheight(_HEIGHT + rows * _LEGEND_ROW_HEIGHT)
    elif curves:
        axes.legend(loc="best", fontsize=8, frameon=False)
    file = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]  # without the XML declaration
