"""What `psgpu.nn` has to do with a `torch.amp.GradScaler`, whose own `step` reaches only parameters."""

import math

import torch
from torch.amp import GradScaler

from psgpu.errors import InputError


def gradient_factor(scale: float | GradScaler) -> float:
    """Return what the `scale` of a step multiplies the gradients by."""
    if isinstance(scale, GradScaler):
        loss_scale = scale.get_scale()
        return 1 / loss_scale if loss_scale else math.inf  # it falls to 0 if every step overflows
    problem = InputError(f"scale is {scale!r}; it must be a finite number of at least 0, or a torch.amp.GradScaler")
    try:
        factor = float(scale)
    except (TypeError, ValueError):
        raise problem from None
    if not 0 <= factor < math.inf:  # NaN fails it too
        raise problem
    return factor


class OverflowReporter:
    """Stands in for a table among a scaler's optimizers, so that the table's overflows lower the scale too."""

    def __init__(self, device: torch.device) -> None:
        self._parameter = torch.zeros((), device=device)
        self._optimizer = torch.optim.SGD([self._parameter])  # it never steps

    def report(self, scaler: GradScaler, overflowed: bool) -> None:
        """Call it once before each `scaler.update()`."""
        self._parameter.grad = torch.full_like(self._parameter, math.inf if overflowed else 0)
        scaler.unscale_(self._optimizer)
