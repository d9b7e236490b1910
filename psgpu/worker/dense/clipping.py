"""Clipping the dense gradient by its norm, as `torch.nn.utils.clip_grad_norm_` does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.system.private_apis import for_each_tensor

_EPSILON = 1e-6  # torch's


class GradientClip:
    """The norm is that of all parameters of all pipeline `stages` together. The host never reads it."""

    def __init__(self, largest_norm: float, stages: Group, device: torch.device) -> None:
        """A `largest_norm` of 0 clips nothing."""
        self._largest_norm = largest_norm
        self._stages = stages
        self._device = device
        self._norm_of_each = for_each_tensor("norm")
        self._multiply_each = for_each_tensor("mul")

    @torch.no_grad()
    def clipped(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Every stage calls it, with or without gradients. They stay as they are, as two of them may share memory."""
        if not self._largest_norm:
            return gradients
        grads = [grad for grad in gradients if grad is not None]
        norm = self._stages.sum(self._sum_of_squares(grads)).sqrt()
        if not grads:
            return gradients
        factor = (self._largest_norm / (norm + _EPSILON)).clamp(max=1)
        scaled = iter(self._multiply_each(grads, factor))
        return [None if grad is None else next(scaled) for grad in gradients]

    def _sum_of_squares(self, grads: list[Tensor]) -> Tensor:
        if not grads:
            return torch.zeros((), device=self._device)
        return torch.stack(self._norm_of_each(grads)).square().sum()
