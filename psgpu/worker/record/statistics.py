"""The statistic variables behind the metrics of all targets."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.schema import Schema
from psgpu.worker.record.outcome import Outcome
from psgpu.worker.record.target_statistics import TargetStatistics


class Statistics:
    """One worker's buckets and sums for the phase under way."""

    def __init__(
        self, schema: Schema, negative_rate: float, device: torch.device, labels_are_optional: bool = False
    ) -> None:
        self._schema = schema
        self._negative_rate = negative_rate
        self._all_rows_are_labelled = schema.has_plain_label and not labels_are_optional
        counts_rows = not self._all_rows_are_labelled or negative_rate < 1
        self._targets = [
            TargetStatistics(target, device, click_counts=schema.click_counts, counts_rows=counts_rows)
            for target in schema.targets
        ]

    def variables(self) -> dict[str, Tensor]:
        """Return them by their names in the root scope and in checkpoints."""
        return {
            variable_prefix(self._schema, number) + name: tensor
            for number, target in enumerate(self._targets)
            for name, tensor in target.variables.items()
        }

    def all_sums(self) -> Tensor:
        """Return a flat tensor that begins with the first target's SUMS. It has a NaN if any prediction was one."""
        return _joined([tensor for tensor in self.variables().values() if not _is_buckets(tensor)])

    def clear(self) -> None:
        """Begin another phase. The tensors stay the same, as a CUDA graph may hold them."""
        for tensor in self.variables().values():
            tensor.zero_()

    def add(self, outcomes: Sequence[Outcome], trains: bool) -> None:
        real = _joined([outcome.real for outcome in outcomes])
        logits = _joined([outcome.logits for outcome in outcomes]).reshape(len(real), -1)
        labels = _joined([outcome.labels for outcome in outcomes])
        labelled = real[:, None]
        if not self._all_rows_are_labelled:
            labelled = _joined([outcome.labelled for outcome in outcomes])

        weights = None
        if self._schema.click_counts:
            weights = _joined([outcome.show for outcome in outcomes]).double()
        if trains and self._negative_rate < 1:  # a negative that was kept stands for the dropped ones too
            if weights is None:
                weights = torch.ones_like(real, dtype=torch.float64)
            was_sampled = labelled[:, 0] & (labels[:, 0] == 0)
            weights = torch.where(was_sampled, weights / self._negative_rate, weights)

        for column, target in enumerate(self._targets):
            target.add(logits[:, column], labels[:, column], labelled=labelled[:, column], real=real, weights=weights)

    def summed(self, group: Group) -> dict[str, Tensor]:
        """Return the totals over all workers, on the host. Buckets that hold whole samples are int64."""
        totals = {name: group.sum(tensor.clone()).cpu() for name, tensor in self.variables().items()}
        for name, total in totals.items():
            if _is_buckets(total) and not total.frac().any():
                totals[name] = total.long()
        return totals

    def for_checkpoint(self, group: Group) -> dict[str, Tensor]:
        """Like `summed`, but each worker's sums stay apart, so that a resumed job rounds as this one would."""
        saved = self.summed(group)
        for name, tensor in self.variables().items():
            if not _is_buckets(tensor):
                saved[name] = torch.stack(group.gather_objects(tensor.cpu()))
        return saved

    def restore(self, saved: Mapping[str, Tensor], group: Group) -> None:
        """Go on from `for_checkpoint`. The first worker takes whatever cannot be given back to its own worker."""
        for name, tensor in self.variables().items():
            if _is_buckets(tensor):
                if group.rank == 0:
                    tensor.copy_(saved[name].double())
            elif len(saved[name]) == group.size:
                tensor.copy_(saved[name][group.rank])
            elif group.rank == 0:
                tensor.copy_(saved[name].sum(0))


def variable_prefix(schema: Schema, target: int) -> str:
    """Return how the names of that target's variables begin."""
    return "" if target == 0 else f"labels/{schema.targets[target].name}/"


def _is_buckets(variable: Tensor) -> bool:
    return variable.dim() == 2


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but one tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
