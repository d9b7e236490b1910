"""The results of psgpu-dump as text. Each is what the command's --json gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from psgpu.analysis.change_terms import CHANGED_METRICS
from psgpu.analysis.value_text import segment_name
from psgpu.cli.printer import print_pairs, print_table
from psgpu.dump.shown_text import shortened, visible

_LONGEST_SEGMENT = 48  # characters; one long value would widen every row


def print_metrics(result: Mapping[str, Any]) -> None:
    print_pairs(result)
    segments = result.get("segments")
    if segments:
        columns = [name for name in segments[0] if name not in ("segment", "value")]
        rows = [[_segment_text(segment), *(segment[column] for column in columns)] for segment in segments]
        _print_section(["segment", *columns], rows)


def print_diff(diff: Mapping[str, Any]) -> None:
    metrics = []
    for name in CHANGED_METRICS:
        if name in diff:
            metric = diff[name]
            values = [metric["a"], metric["b"]] if metric else [None, None]
            metrics.append([name, *values, *_change_and_interval(metric)])
    other, loss = ("auc", "logloss") if "logloss" in diff else ("mae", "mse")
    segments = []
    for segment in diff["segments"]:
        other_change = segment[other]["change"] if segment[other] else None
        segments.append(
            [_segment_text(segment), segment["samples"], other_change, *_change_and_interval(segment[loss])]
        )
    left_out = [
        [reason, ids["count"], " ".join(ids["examples"])] for reason, ids in diff["ids"].items() if ids["count"]
    ]
    moved = [[instance["ins_id"], instance["label"], instance["a"], instance["b"]] for instance in diff["instances"]]
    different_fields = [
        [name, field["different"], field["largest"], field["example"]]
        for name, field in diff["fields"].items()
        if field["different"]
    ]

    verdict = "" if left_out or different_fields else ": no change"
    print(f"{diff['samples']:,} joined instances{verdict}")
    _print_section(["metric", "A", "B", "change", "95% from", "to"], metrics)
    _print_section(["ids left out", "count", "examples"], left_out)
    _print_section(["segment", "samples", f"{other} change", f"{loss} change", "95% from", "to"], segments)
    _print_section(["moved most", "label", "A", "B"], moved)
    _print_section(["field", "instances that differ", "largest difference", "example"], different_fields)
    if different_fields:
        print(f"\nfirst field that differs: {visible(diff['first_different_field'])}")
    if diff["fields_in_one_run"]:
        print(f"\nfields in one run only: {visible(', '.join(diff['fields_in_one_run']))}")


def print_fields(fields: Mapping[str, Any], statistic_names: Sequence[str]) -> None:
    columns = ["kind", "instances", "empty", "nan", "inf"]
    rows = []
    for name, field in fields.items():
        narrowest, widest = field["width"]
        width = str(widest) if narrowest == widest else f"{narrowest}-{widest}"
        statistics = ["" if field["kind"] == "keys" else field[statistic] for statistic in statistic_names]
        rows.append([name, width, *(field[column] for column in columns), len(field["dead_units"]), *statistics])
    print_table(["field", "width", *columns, "dead units", *statistic_names], rows)


def print_parameters(series: Mapping[str, Any]) -> None:
    rows = []
    for name, points in series.items():
        first = points[0]
        last = points[-1]
        first_bad_batch = next((point["batch"] for point in points if point["not_finite"]), "none")
        rows.append([name, first["size"], len(points), first["norm"], last["norm"], last["drift"], first_bad_batch])
    print_table(["parameter", "size", "batches", "first norm", "last norm", "drift", "first batch with NaN"], rows)


def _segment_text(segment: Mapping[str, Any]) -> str:
    return shortened(visible(segment_name(segment)), _LONGEST_SEGMENT)


def _change_and_interval(metric: dict[str, Any] | None) -> list[float | None]:
    if metric is None:
        return [None, None, None]
    low, high = metric["interval"] or (None, None)
    return [metric["change"], low, high]


def _print_section(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a blank line and a table, if it has rows."""
    if rows:
        print()
        print_table(header, rows)
