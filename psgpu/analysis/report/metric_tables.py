"""The report's tables of one label's metrics: each run's, their changes, and both by segment. Runs are "A" and "B"."""

from collections.abc import Mapping
from typing import Any

from psgpu.analysis.change_terms import CHANGED_METRICS
from psgpu.analysis.comparison import LOSS_METRICS, Pairing, changed_segments, metric_changes
from psgpu.analysis.metrics import Metrics
from psgpu.analysis.report.markup import Html, element, join, note, table, text_of, users_text
from psgpu.analysis.report.metric_terms import TERMS
from psgpu.analysis.value_text import segment_name

_MOST_SEGMENTS = 15
_HIGHER_IS_BETTER = ("auc", "gauc")
_OVERVIEW_COLUMNS = ("samples", "auc", "gauc", "logloss", "copc", "rmse")
_CLICK_COLUMNS = ("samples", "normalized_entropy", "auc", "logloss", "actual_ctr", "predicted_ctr", "copc")
_VALUE_COLUMNS = ("samples", "rmse", "mae", "actual_mean", "predicted_mean")
_REASONS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "repeated_in_a": "repeated in A",
    "repeated_in_b": "repeated in B",
    "labels_differ": "with different labels",
}


def overview_table(labels: Mapping[str, Mapping[str, Metrics]], names_runs: bool) -> Html:
    """A row for each label and run."""
    results = [(label, run, result) for label, by_run in labels.items() for run, result in by_run.items()]
    columns = [name for name in _OVERVIEW_COLUMNS if any(name in result for _, _, result in results)]
    rows = [
        [users_text(f"{label}, {run}" if names_runs else label), *(result.get(name, "") for name in columns)]
        for label, run, result in results
    ]
    return table(["Label", *(TERMS[name].title for name in columns)], rows, kind="named")


def metrics_table(results: Mapping[str, Metrics], names_runs: bool) -> Html:
    rows = []
    for name, term in TERMS.items():
        values = [result.get(name, "") for result in results.values()]
        is_absent = all(value == "" for value in values) or (name == "unlabelled" and not any(values))
        if not is_absent:
            rows.append([term.title, *values, term.meaning])
    return table(["Metric", *(results if names_runs else ["Value"]), "What it is"], rows, kind="explained")


def changes_table(pairing: Pairing) -> Html:
    changes = metric_changes(pairing)
    rows = []
    for name in CHANGED_METRICS:
        if change := changes.get(name):
            finding = element("span", "B is ", _verdict(name, change), f". 95% interval: {_interval(change)}")
            rows.append([TERMS[name].title, change["a"], change["b"], _signed(change["change"]), finding])
    left_out = [f"{len(ids):,} {_REASONS[reason]}" for reason, ids in pairing.left_out.items() if len(ids)]
    return join(
        [
            note(
                f"On the {changes['samples']:,} samples that both runs have. ",
                f"Ids left out: {', '.join(left_out)}. " if left_out else "",
                "An interval covers the luck of these samples, and not that of training with another seed.",
            ),
            table(["Metric", "A", "B", "Change", ""], rows, kind="explained"),
        ]
    )


def worst_segments_table(result: Metrics) -> Html:
    segments = result["segments"]
    columns = _CLICK_COLUMNS if "logloss" in result else _VALUE_COLUMNS
    rows = [
        [users_text(segment_name(segment)), *(segment[column] for column in columns)]
        for segment in segments[:_MOST_SEGMENTS]
    ]
    order = "normalised entropy" if "logloss" in result else "RMSE"
    text = note(f"{len(rows):,} of {len(segments):,} values, with the highest {order} first.")
    return join([text, table(["Value", *(TERMS[column].title for column in columns)], rows, kind="named")])


def changed_segments_table(pairing: Pairing) -> Html:
    segments = changed_segments(pairing)
    if not segments:
        return note("The loss of no segment has changed.")
    loss = LOSS_METRICS[pairing.a.loss]
    rows = []
    for segment in segments[:_MOST_SEGMENTS]:
        change = segment[loss]
        cells = [_signed(change["change"]), _verdict(loss, change), _interval(change), change["a"], change["b"]]
        rows.append([users_text(segment_name(segment)), *cells, segment["samples"]])
    title = TERMS[loss].title
    header = ["Value", f"{title} change", "B is", "95% interval", "A", "B", "Samples"]
    text = note("The values with the largest part in the change of the loss. Of 20 intervals, one misses by chance.")
    return join([text, table(header, rows, kind="named")])


def _signed(value: float) -> str:
    return f"+{text_of(value)}" if value > 0 else text_of(value)


def _interval(change: Mapping[str, Any]) -> str:
    return " to ".join(map(_signed, change["interval"])) if change["interval"] else "undefined"


def _verdict(metric: str, change: Mapping[str, Any]) -> Html:
    if change["change"] == 0:
        return element("span", "the same")
    low, high = change["interval"] or (0, 0)
    if low <= 0 <= high:
        return element("span", "not clearly different")
    word = "better" if (low > 0) == (metric in _HIGHER_IS_BETTER) else "worse"
    return element("span", word, class_=word)
