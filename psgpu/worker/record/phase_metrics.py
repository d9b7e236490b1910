"""From the summed statistics to the metrics of a phase, as summary.json has them."""

from collections.abc import Mapping

from torch import Tensor

from psgpu.analysis import metrics
from psgpu.analysis.metrics import Metrics
from psgpu.data.columns import Columns
from psgpu.worker.record.statistics import variable_prefix


def phase_metrics(columns: Columns, summed: Mapping[str, Tensor], gaucs: Mapping[str, float | None]) -> Metrics:
    """Return the first target's metrics with `samples` for all rows, and under `labels` each target's by its name."""
    by_name = {}
    for number, target in enumerate(columns.schema.targets):
        by_name[target.name] = _target_metrics(columns, summed, number)
        if target.name in gaucs:
            by_name[target.name]["gauc"] = gaucs[target.name]

    first = by_name[columns.schema.label]
    if not columns.labelled:
        first = {name: first[name] for name in ("samples", "predicted_ctr", "predicted_mean") if name in first}
    rows = round(_row_sums(columns, summed, prefix="")["rows"])
    return first | {"samples": rows, "labels": by_name}


def _target_metrics(columns: Columns, summed: Mapping[str, Tensor], number: int) -> Metrics:
    """A target without any label has only the mean of its predictions, over all rows."""
    schema = columns.schema
    is_binary = schema.targets[number].loss == "binary"
    prefix = variable_prefix(schema, number)
    sums = summed[prefix + "sums"].numpy()
    row_sums = _row_sums(columns, summed, prefix)
    if not row_sums["labelled"]:
        result = metrics.without_labels(row_sums["prediction"] / row_sums["rows"], is_binary)
    elif is_binary:
        result = metrics.summarise(summed[prefix + "auc_buckets"].numpy(), summed[prefix + "calibration"].numpy(), sums)
    else:
        result = metrics.summarise_values(sums)
    result["samples"] = round(row_sums["labelled"])
    if schema.click_counts:
        result["shows"] = metrics.as_count(sums[metrics.SUMS.index("samples")])
    return result


def _row_sums(columns: Columns, summed: Mapping[str, Tensor], prefix: str) -> dict[str, float]:
    if prefix + "row_sums" in summed:
        row_sums = dict(zip(metrics.ROW_SUMS, summed[prefix + "row_sums"].tolist(), strict=True))
    else:  # every row is one sample
        sums = dict(zip(metrics.SUMS, summed[prefix + "sums"].tolist(), strict=True))
        row_sums = {"rows": sums["samples"], "labelled": sums["samples"], "prediction": sums["prediction"]}
    if not columns.labelled:  # the steps take a plain label that the data lacks for 0
        row_sums["labelled"] = 0
    return row_sums
