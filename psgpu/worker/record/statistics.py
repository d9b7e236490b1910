"""The statistic variables behind the metrics, accumulated on the device."""

import torch
from torch import Tensor

from psgpu.analysis.metrics import AUC_BUCKETS, AUC_LOGIT_LIMIT, CALIBRATION_BUCKETS, SUMS
from psgpu.distributed.collectives import Group


class Statistics:
    """One worker's counts and sums for the phase under way. A bucket counts samples without and with a click."""

    def __init__(self, device: torch.device) -> None:
        self.auc_buckets = torch.zeros(AUC_BUCKETS, 2, dtype=torch.int64, device=device)
        self.calibration = torch.zeros(CALIBRATION_BUCKETS, 2, dtype=torch.int64, device=device)
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=device)

    def variables(self) -> dict[str, Tensor]:
        return {"auc_buckets": self.auc_buckets, "calibration": self.calibration, "sums": self.sums}

    def clear(self) -> None:
        """Begin another phase. The tensors stay the same, as a CUDA graph may hold them."""
        for tensor in self.variables().values():
            tensor.zero_()

    def add(self, logits: Tensor, labels: Tensor, real: Tensor) -> None:
        """Each argument is [samples]. Those that are not `real` are padding, and count nothing."""
        predictions = logits.sigmoid()
        counts = real.long()
        clicked = labels > 0
        _count(self.auc_buckets, (logits + AUC_LOGIT_LIMIT) * (AUC_BUCKETS / (2 * AUC_LOGIT_LIMIT)), clicked, counts)
        _count(self.calibration, predictions * (CALIBRATION_BUCKETS - 1), clicked, counts)
        errors = (predictions - labels).abs()
        terms = {
            "samples": torch.ones_like(labels),
            "logloss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none"),
            "absolute_error": errors,
            "squared_error": errors * errors,
            "label": labels,
            "prediction": predictions,
        }
        self.sums += torch.stack([terms[name] for name in SUMS]).where(real, 0).sum(1, dtype=torch.float64)

    def summed(self, group: Group) -> dict[str, Tensor]:
        """Return the totals over all workers, on the host."""
        return {name: group.sum(tensor.clone()).cpu() for name, tensor in self.variables().items()}

    def for_checkpoint(self, group: Group) -> dict[str, Tensor]:
        """Like `summed`, but each worker's float sums stay apart, so that a resumed job rounds as this one would."""
        return self.summed(group) | {"sums": torch.stack(group.gather_objects(self.sums.cpu()))}

    def restore(self, saved: dict[str, Tensor], group: Group) -> None:
        """Go on from `for_checkpoint`. The first worker takes whatever cannot be given back to its own worker."""
        if group.rank == 0:
            self.auc_buckets.copy_(saved["auc_buckets"])
            self.calibration.copy_(saved["calibration"])
        if len(saved["sums"]) == group.size:
            self.sums.copy_(saved["sums"][group.rank])
        elif group.rank == 0:
            self.sums.copy_(saved["sums"].sum(0))


def _count(buckets: Tensor, positions: Tensor, clicked: Tensor, counts: Tensor) -> None:
    """Add to buckets [n, 2]. A NaN lands in a bucket too: the sums show it, without a host sync here."""
    bucket = positions.nan_to_num().clamp_(0, len(buckets) - 1).long()
    column = clicked.long()
    buckets.view(-1).index_add_(0, 2 * bucket + column, counts)
