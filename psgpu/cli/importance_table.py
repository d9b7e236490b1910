"""The ranked tables that `psgpu-predict --importance` prints."""

import math

from psgpu.analysis.importance_file import IMPORTANCE, Estimate, FeatureImportance, LabelImportance, read_importance
from psgpu.cli.printer import print_table
from psgpu.system.storage import Location

_MOST_FEATURES = 50  # for each label
_AUC_DECIMALS = 5


def print_importance(output: Location) -> None:
    importance = read_importance(output / IMPORTANCE)
    for label in importance.labels:
        print()
        _print_label(label)
        if advice := importance.advice_on_intervals(label):
            print(advice)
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
    rows = [_row(feature, _decimals(label.base_loss)) for feature in label.features[:_MOST_FEATURES]]
    print_table([*header, "helps"], rows)
    if len(label.features) > _MOST_FEATURES:
        print(f"and {len(label.features) - _MOST_FEATURES:,} more, in the file")


def _decimals(loss: float) -> int:
    """Return as many as give the loss five digits. That of an amount can have any size."""
    if loss == 0:
        return _AUC_DECIMALS
    return max(0, 4 - math.floor(math.log10(loss)))


def _row(feature: FeatureImportance, loss_decimals: int) -> list[str]:
    cells = [feature.name, *_cells(feature.loss_rise, loss_decimals)]
    if feature.auc_fall:
        cells += _cells(feature.auc_fall, _AUC_DECIMALS)
    return [*cells, feature.helps]


def _cells(estimate: Estimate, decimals: int) -> tuple[str, str]:
    value = f"{estimate.value:.{decimals}f}"
    if estimate.interval is None:
        return value, "none"
    low, high = estimate.interval
    return value, f"{low:.{decimals}f} to {high: .{decimals}f}"  # the space stands for a sign
