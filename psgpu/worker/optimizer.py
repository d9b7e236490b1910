"""The dense optimizers, on torch's fused functions. Its optimizer classes take a second to import."""

import torch
from torch import Tensor
from torch.optim.adam import adam

_STATE = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq", "step")}


class Optimizer:
    """With torch's default settings, and its names for the state."""

    def __init__(self, name: str, rate: float, parameters: dict[str, Tensor]) -> None:
        self._name, self._rate, self._names = name, rate, list(parameters)
        self._parameters = list(parameters.values())
        self._state = {
            kind: [p.new_zeros(()) if kind == "step" else torch.zeros_like(p) for p in self._parameters]
            for kind in _STATE[name]
        }

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": tensor
            for kind, tensors in self._state.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }

    @torch.no_grad()
    def step(self, grads: list[Tensor]) -> None:
        parameters, state, rate = self._parameters, self._state, self._rate
        if not parameters:
            return
        if self._name == "sgd":
            torch._foreach_add_(parameters, grads, alpha=-rate)
        elif self._name == "adagrad":
            # torch's own function would read a step count from the device.
            torch._foreach_addcmul_(state["sum"], grads, grads)
            roots = torch._foreach_add(torch._foreach_sqrt(state["sum"]), 1e-10)
            torch._foreach_addcdiv_(parameters, grads, roots, value=-rate)
        else:
            adam(
                *(parameters, grads, state["exp_avg"], state["exp_avg_sq"], [], state["step"]),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )
