"""The ranked tables that `psgpu-predict --importance` prints."""

from psgpu.analysis.importance_file import IMPORTANCE, Estimate, FeatureImportance, LabelImportance, read_importance
from psgpu.cli.printer import print_table
from psgpu.system.storage import Location

_MOST_FEATURES = 50  # for each label


def print_importance(output: Location) -> None:
    importance = read_importance(output / IMPORTANCE)
    for label in importance.labels:
        print()
        _print_label(label)
    times = "once" if importance.repeats == 1 else f"{importance.repeats} times"
    print(
        f"\nEach feature was shuffled {times} among {importance.samples:,} of the {importance.samples_in_data:,} "
        f"samples with a label; wrote {output / IMPORTANCE}"
    )


def _print_label(label: LabelImportance) -> None:
    if label.base_loss is None:
        print(f"importance for {label.name!r}: none of the samples has this label")
        return
    loss = "logloss" if label.loss == "binary" else "squared error"
    auc = "" if label.base_auc is None else f", auc {label.base_auc:.4f}"
    print(f"importance for {label.name!r}: {label.samples:,} samples, {loss} {label.base_loss:.4g}{auc}")
    header = ["feature", f"{loss} rise", "95% interval"]
    if label.base_auc is not None:
        header += ["auc fall", "95% interval"]
    print_table([*header, "helps"], map(_row, label.features[:_MOST_FEATURES]))
    if len(label.features) > _MOST_FEATURES:
        print(f"and {len(label.features) - _MOST_FEATURES:,} more, in the file")


def _row(feature: FeatureImportance) -> list[str]:
    estimates = filter(None, [feature.loss_rise, feature.auc_fall])
    return [feature.name, *(cell for estimate in estimates for cell in _cells(estimate)), _verdict(feature.loss_rise)]


def _cells(estimate: Estimate) -> tuple[str, str]:
    if estimate.interval is None:
        return f"{estimate.value:.5f}", "too few samples"
    low, high = estimate.interval
    return f"{estimate.value:.5f}", f"{low:.5f} to {high:8.5f}"


def _verdict(rise: Estimate) -> str:
    if rise.interval is None:
        return "unclear"
    low, high = rise.interval
    if low > 0:
        return "yes"
    return "no" if high <= 0 else "unclear"
