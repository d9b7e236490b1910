"""The dense optimizers, on torch's fused functions. Its optimizer classes take a second to import."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from psgpu.errors import InputError

_STATE = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq", "step")}


class Optimizer:
    """With torch's default settings, and its names for the state.

    The rate is a tensor on the device, so that a compiled step follows its decay. The decay itself stays
    outside `step`: the compiler takes a float64 scalar for a Python float, and drops a change to it.
    """

    def __init__(
        self, name: str, rate: float, decay: float, parameters: dict[str, Tensor], device: torch.device
    ) -> None:
        self._name, self._names, self._parameters = name, list(parameters), list(parameters.values())
        self._decay, self.rate = decay, torch.tensor(rate, dtype=torch.float64, device=device)
        self.step_rate = self.rate.float()
        self._state = {
            kind: [p.new_zeros(()) if kind == "step" else torch.zeros_like(p) for p in self._parameters]
            for kind in _STATE[name]
        }

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, by `PARAMETER/KIND`."""
        return {
            f"{name}/{kind}": tensor
            for kind, tensors in self._state.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """A parameter without a gradient is left alone, and so is its state."""
        used = [i for i, grad in enumerate(gradients) if grad is not None]
        if used:
            state = {kind: [tensors[i] for i in used] for kind, tensors in self._state.items()}
            grads = [grad for grad in gradients if grad is not None]
            self._apply([self._parameters[i] for i in used], grads, state, self.step_rate)

    def decay(self) -> None:
        if self._decay != 1:
            self.step_rate.copy_(self.rate.mul_(self._decay))

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], source: object, with_rate: bool) -> None:
        for name, tensor in self.state().items():
            if name not in stored:
                raise InputError(
                    f'{source} has no "{name}", which --dense-optimizer {self._name} needs. '
                    "--init-parts tables,dense starts the optimizer afresh."
                )
            tensor.copy_(stored[name])
        if with_rate:
            self.step_rate.copy_(self.rate.copy_(stored["rate"]))

    def _apply(
        self, parameters: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]], rate: Tensor
    ) -> None:
        if self._name == "adam" and torch.compiler.is_compiling():  # the fused function cannot be traced with this rate
            for parameter, grad, mean, square, step in zip(parameters, grads, *state.values(), strict=True):
                step += 1
                mean.lerp_(grad, 0.1)
                square.lerp_(grad * grad, 0.001)
                root = (square / -(step * math.log(0.999)).expm1()).sqrt() + 1e-8
                parameter -= rate / (1 - 0.9**step) * mean / root
            return
        if self._name == "adam":
            torch._foreach_add_(state["step"], 1)
            torch._fused_adam_(
                parameters,
                grads,
                state["exp_avg"],
                state["exp_avg_sq"],
                [],
                state["step"],
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
            return
        steps = torch._foreach_mul(grads, rate)
        if self._name == "adagrad":
            torch._foreach_addcmul_(state["sum"], grads, grads)
            torch._foreach_div_(steps, torch._foreach_add(torch._foreach_sqrt(state["sum"]), 1e-10))
        torch._foreach_sub_(parameters, steps)
