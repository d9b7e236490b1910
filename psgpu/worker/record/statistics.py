"""The statistic variables behind the metrics, accumulated on the device."""

import torch
from torch import Tensor

from psgpu.analysis.metrics import AUC_BUCKETS, AUC_LOGIT_LIMIT, CALIBRATION_BUCKETS, SUMS
from psgpu.distributed.collectives import Group


class Statistics:
    """One worker's, for one phase of one epoch."""

    def __init__(self, device: torch.device) -> None:
        self.auc_buckets = torch.zeros(AUC_BUCKETS, 2, dtype=torch.int64, device=device)
        self.calibration = torch.zeros(CALIBRATION_BUCKETS, 2, dtype=torch.int64, device=device)
        self.sums = torch.zeros(len(SUMS), dtype=torch.float64, device=device)

    def add(self, logits: Tensor, predictions: Tensor, labels: Tensor, real: Tensor) -> None:
        counted, clicked = real.long(), labels > 0
        fine = (logits + AUC_LOGIT_LIMIT) * (AUC_BUCKETS / (2 * AUC_LOGIT_LIMIT))
        for buckets, position in (
            (self.auc_buckets, fine),
            (self.calibration, predictions * (CALIBRATION_BUCKETS - 1)),
        ):
            bucket = position.nan_to_num().clamp_(0, len(buckets) - 1).long()
            buckets.view(-1).index_add_(0, 2 * bucket + clicked, counted)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        errors = (predictions - labels).abs()
        terms = torch.stack([torch.ones_like(labels), losses, errors, errors * errors, labels, predictions])
        self.sums += terms.where(real, 0).sum(1, dtype=torch.float64)

    def summed(self, group: Group) -> dict[str, Tensor]:
        """Over all workers, on the host."""
        return {name: group.sum(tensor.clone()).cpu() for name, tensor in vars(self).items()}

    def saved(self, group: Group) -> dict[str, Tensor]:
        """Each worker's sums are kept apart, so that the same workers go on adding in the same order."""
        return self.summed(group) | {"sums": torch.stack(group.gather_objects(self.sums.cpu()))}

    def restore(self, saved: dict[str, Tensor], group: Group) -> None:
        for name, tensor in vars(self).items() if group.rank == 0 else ():
            tensor.copy_(saved[name].sum(0) if name == "sums" else saved[name])
        if len(saved["sums"]) == group.size:
            self.sums.copy_(saved["sums"][group.rank])
