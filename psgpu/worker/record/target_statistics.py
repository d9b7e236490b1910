"""The buckets and sums behind one target's metrics, accumulated on the device.

A bucket holds the samples without and with a click, and a label y adds 1 - y and y to them. All that is added is a
multiple of 2**-24, which float64 sums exactly up to 2**29, and whole numbers up to 2**53. So the buckets do not depend
on the order of the additions, on the number of workers, or on a resume.
"""

import torch
from torch import Tensor

from psgpu.analysis.metrics import AUC_BUCKETS, AUC_LOGIT_LIMIT, CALIBRATION_BUCKETS, ROW_SUMS, SUMS
from psgpu.schema import Target

_PARTS_OF_A_SAMPLE = 2**24
_RATE_ERROR = 2**-23  # relative: at most what a float32 quotient has lost


class TargetStatistics:
    def __init__(self, target: Target, device: torch.device, *, click_counts: bool, counts_rows: bool) -> None:
        """Unless it `counts_rows`, every row must be one labelled sample."""
        self._is_binary = target.loss == "binary"
        self._click_counts = click_counts
        shapes: dict[str, tuple[int, ...]] = {}
        if self._is_binary:
            shapes = {"auc_buckets": (AUC_BUCKETS, 2), "calibration": (CALIBRATION_BUCKETS, 2)}
        shapes["sums"] = (len(SUMS),)
        if counts_rows:
            shapes["row_sums"] = (len(ROW_SUMS),)
        self.variables = {
            name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()
        }

    def add(self, logits: Tensor, labels: Tensor, *, labelled: Tensor, real: Tensor, weights: Tensor | None) -> None:
        """Each argument is [rows]. A row stands for as many samples as its float64 weight says, or else for one."""
        predictions = logits.sigmoid() if self._is_binary else logits
        if self._is_binary:
            classes = (self._by_class(labels, weights) * labelled).double()
            positions = (logits + AUC_LOGIT_LIMIT) * (AUC_BUCKETS / (2 * AUC_LOGIT_LIMIT))
            _count(self.variables["auc_buckets"], positions, classes)
            _count(self.variables["calibration"], predictions * (CALIBRATION_BUCKETS - 1), classes)

        terms = self._terms(logits, predictions, labels)
        if weights is not None:
            terms = terms * weights
        self.variables["sums"] += terms.where(labelled, 0).sum(1, dtype=torch.float64)

        if "row_sums" in self.variables:
            row_terms = {"rows": real.float(), "labelled": labelled.float(), "prediction": predictions.where(real, 0)}
            self.variables["row_sums"] += torch.stack([row_terms[name] for name in ROW_SUMS]).sum(
                1, dtype=torch.float64
            )

    def _by_class(self, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return each row's samples without and with a click, as [2, rows]."""
        if weights is None:
            no_click = 1 - labels  # in float32 that is a multiple of 2**-24 already
            return torch.stack([no_click, 1 - no_click])
        clicks = labels * weights
        if self._click_counts:  # the label is a rounded quotient, and a whole count must come back whole
            whole = clicks.round()
            clicks = whole.where((clicks - whole).abs() <= _RATE_ERROR * clicks, clicks)
        classes = torch.stack([weights - clicks, clicks])
        return (classes * _PARTS_OF_A_SAMPLE).round() / _PARTS_OF_A_SAMPLE

    def _terms(self, logits: Tensor, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return what one sample of each row adds to the sums, as [sums, rows]."""
        if self._is_binary and self._click_counts:  # the errors of the row's single shows, and not that of its rate
            absolute_error = torch.lerp(predictions, 1 - predictions, labels)
            squared_error = torch.lerp(predictions.square(), (1 - predictions).square(), labels)
        else:
            absolute_error = (predictions - labels).abs()
            squared_error = absolute_error * absolute_error
        if self._is_binary:
            logloss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        else:
            logloss = torch.zeros_like(labels)
        terms = {
            "samples": torch.ones_like(labels),
            "logloss": logloss,
            "absolute_error": absolute_error,
            "squared_error": squared_error,
            "label": labels,
            "prediction": predictions,
        }
        return torch.stack([terms[name] for name in SUMS])


def _count(buckets: Tensor, positions: Tensor, classes: Tensor) -> None:
    """Add to buckets [n, 2]. A NaN lands in a bucket too: the sums show it, without a host sync here."""
    bucket = positions.nan_to_num().clamp_(0, len(buckets) - 1).long()
    buckets.t().scatter_add_(1, bucket.expand(2, -1), classes)  # on the CPU, twice as fast as index_add_ of rows
