"""Each sample's loss, over all of its targets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.schema import Target


class SampleLoss:
    """The model's own `loss(logits, batch)` if it has one, and else each target's.

    If only a share R of the samples without a click is trained on, the odds of a click among those are 1/R times the
    true ones. The loss sees the first logit raised by that much, so the model itself learns the true odds, and nothing
    that predicts with it needs a correction. No such constant fits the other targets. There, a sample without a click
    counts 1/R times.
    """

    def __init__(self, model: nn.Module, targets: Sequence[Target], negative_rate: float, device: torch.device) -> None:
        self._own_loss = getattr(model, "loss", None)
        self._targets = targets
        self._negative_rate = negative_rate
        self._weights = torch.tensor([target.weight for target in targets], device=device)
        self._is_first = torch.arange(len(targets), device=device) == 0

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return [batch], for logits [batch] or [batch, targets]."""
        if self._negative_rate < 1:
            logits = logits - math.log(self._negative_rate) * self._is_first
        losses = self._losses(logits, batch).float()
        if losses.dim() == 1:
            weight = self._targets[0].weight if len(self._targets) == 1 else 1
            return losses if weight == 1 else weight * losses
        factors = self._weights * batch.labelled
        if self._negative_rate < 1:
            was_sampled = batch.labelled[:, :1] & (batch.labels[:, :1] == 0)
            factors = torch.where(was_sampled & ~self._is_first, factors / self._negative_rate, factors)
        return (losses * factors).sum(1)

    def check(self, logits: object, batch: Batch) -> None:
        """Raise unless the logits and the model's own loss have the right shapes."""
        one_each = {"[batch]": batch.label.shape}
        each_target = {"[batch, targets]": batch.labels.shape}
        has_several = len(self._targets) > 1
        rule = "forward(batch) must return logits"
        if has_several:
            rule += f" for {', '.join(target.name for target in self._targets)},"
        _check_shape(rule, logits, each_target if has_several else one_each)
        if self._own_loss:
            rule = "loss(logits, batch) must return each sample's loss,"
            weighs_targets = self._negative_rate < 1 or any(target.weight != 1 for target in self._targets)
            if not has_several:
                allowed = one_each
            elif weighs_targets:
                rule = f"with --loss-weight or --negative-rate, {rule} for each label,"
                allowed = each_target
            else:
                allowed = one_each | each_target
            _check_shape(rule, self._own_loss(logits, batch), allowed)

    def _losses(self, logits: Tensor, batch: Batch) -> Tensor:
        if self._own_loss:
            losses: Tensor = self._own_loss(logits, batch)
            return losses
        if len(self._targets) == 1:
            return _LOSSES[self._targets[0].loss](logits, batch.label)
        columns = zip(self._targets, logits.unbind(1), batch.labels.unbind(1), strict=True)
        return torch.stack([_LOSSES[target.loss](own, label) for target, own, label in columns], dim=1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


def _squared_error(values: Tensor, labels: Tensor) -> Tensor:
    return (values - labels).square()


_LOSSES = {"binary": _cross_entropy, "squared": _squared_error}


def _check_shape(rule: str, found: object, allowed: dict[str, torch.Size]) -> None:
    if isinstance(found, Tensor) and found.shape in allowed.values():
        return
    wanted = " or ".join(f"{name}, here {list(shape)}" for name, shape in allowed.items())
    what = f"shape {list(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
    raise InputError(f"--model: {rule} of shape {wanted}; it returned {what}")
