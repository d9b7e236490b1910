"""The dense optimizers. torch's optimizer classes are not used, because making one imports its compiler for seconds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from psgpu.errors import InputError
from psgpu.system.private_apis import for_each_tensor

# What each optimizer keeps for a parameter, under torch's names.
_STATE = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq", "step")}
_ADAGRAD_EPSILON = 1e-10
_METHODS = ("add", "addcmul_", "div_", "mul", "mul_", "sqrt", "sub_")  # those that a step applies to lists of tensors


class Optimizer:
    """With torch's default settings. Weight decay is decoupled from the gradient, as in AdamW.

    The rate is a tensor on the device, so that a compiled step follows its decay. The decay itself stays
    outside `step`: the compiler takes a float64 scalar for a Python float, and drops a change to it.
    """

    def __init__(
        self,
        name: str,
        rate: float,
        decay: float,
        parameters: Mapping[str, Tensor],
        device: torch.device,
        weight_decay: float = 0.0,
    ) -> None:
        self._name = name
        self._decay = decay
        self._weight_decay = weight_decay
        self._parameter_names = list(parameters)
        self._parameters = list(parameters.values())
        self._rate = torch.tensor(rate, dtype=torch.float64, device=device)  # it decays without gathering errors
        self._step_rate = self._rate.float()
        self._state = {kind: [_initial_state(kind, own) for own in self._parameters] for kind in _STATE[name]}
        self._each = {method: for_each_tensor(method) for method in _METHODS}

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint keeps: the tensors themselves, as `PARAMETER/KIND`, and the `rate`."""
        named = {}
        for kind, tensors in self._state.items():
            for name, tensor in zip(self._parameter_names, tensors, strict=True):
                named[f"{name}/{kind}"] = tensor
        return named | {"rate": self._rate}

    def moments(self) -> list[Tensor]:
        """Return the averages or sums of the gradients and of their squares."""
        return [tensor for kind, tensors in self._state.items() if kind != "step" for tensor in tensors]

    def steps_and_rates(self) -> list[Tensor]:
        """Return what `step` or `decay` changes, apart from the parameters and the moments."""
        return [*self._state.get("step", []), self._rate, self._step_rate]

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], source: object, with_rate: bool) -> None:
        for name, tensor in self.state().items():
            if name == "rate" and not with_rate:
                continue
            if name not in stored:
                raise InputError(
                    f'{source} has no "{name}", which --dense-optimizer {self._name} needs. '
                    "--init-parts tables,dense starts the optimizer afresh."
                )
            tensor.copy_(stored[name])
        self._step_rate.copy_(self._rate)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """A parameter without a gradient is left alone, and so is its state."""
        used = [i for i, grad in enumerate(gradients) if grad is not None]
        if not used:
            return
        parameters = [self._parameters[i] for i in used]
        grads = [grad for grad in gradients if grad is not None]
        state = {kind: [tensors[i] for i in used] for kind, tensors in self._state.items()}
        if self._weight_decay:
            self._each["mul_"](parameters, 1 - self._weight_decay * self._step_rate)
        if self._name == "adam":
            self._adam_step(parameters, grads, state)
        else:
            self._descend(parameters, grads, state)

    def decay(self) -> None:
        if self._decay != 1:
            self._rate.mul_(self._decay)
            self._step_rate.copy_(self._rate)

    def _adam_step(self, parameters: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        if not torch.compiler.is_compiling():
            _adam(parameters, grads, state, self._step_rate, fused=True)
            return
        # The compiler cannot trace the fused form, and the other one divides by the rate, which may be 0.
        # So that moves zeros at a rate of 1, and the result is scaled here.
        changes = [torch.zeros_like(parameter) for parameter in parameters]
        _adam(changes, grads, state, rate=1.0, fused=False)
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.add_(change * self._step_rate)

    def _descend(self, parameters: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]]) -> None:
        """SGD or Adagrad. torch's own functions would read the rate on the host, and so wait for the GPU."""
        each = self._each
        steps = each["mul"](grads, self._step_rate)
        if self._name == "adagrad":
            each["addcmul_"](state["sum"], grads, grads)
            roots = each["add"](each["sqrt"](state["sum"]), _ADAGRAD_EPSILON)
            each["div_"](steps, roots)
        each["sub_"](parameters, steps)


def _adam(
    parameters: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]], rate: Tensor | float, fused: bool
) -> None:
    adam(
        parameters,
        grads,
        exp_avgs=state["exp_avg"],
        exp_avg_sqs=state["exp_avg_sq"],
        max_exp_avg_sqs=[],
        state_steps=state["step"],
        fused=fused,
        foreach=False,
        capturable=not fused,  # the step count stays on the device
        lr=rate,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        weight_decay=0.0,
        amsgrad=False,
        maximize=False,
    )


def _initial_state(kind: str, parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()) if kind == "step" else torch.zeros_like(parameter)
