"""Keeping what a dump needs from the model during the steps."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from psgpu.errors import InputError, listing, nearest


class TargetField(NamedTuple):
    """A field of the dump that describes a target."""

    kind: Literal["label", "prediction"]
    target: int  # its number


class Capture:
    """Keeps copies of the dumped submodules' outputs, and of the dumped parameters."""

    def __init__(
        self,
        model: nn.Module,
        *,
        fields: Sequence[str] = (),
        parameters: Sequence[str] = (),
        optional: Collection[str] = (),
        slots: Sequence[str] = (),
        targets: Sequence[str] = (),
        keeps_parameters: bool = True,
    ) -> None:
        """Raise for a name that neither the model, the data's `slots` nor the `targets` give, unless it is `optional`.

        Parameters are alike on all workers, so only one of them `keeps_parameters`.
        """
        modules = {name: module for name, module in model.named_modules() if name and _has_forward(module)}
        self.target_fields = _target_fields(targets, taken={*modules, *slots})
        known_fields = list(dict.fromkeys(["label", "prediction", *modules, *slots, *self.target_fields]))
        self.fields = _known("--dump-fields", fields, known_fields, optional)
        known_parameters = _known("--dump-param", parameters, list(_variables(model)), optional)
        self.modules = [name for name in self.fields if name not in (*self.target_fields, *slots)]
        self.parameters = known_parameters if keeps_parameters else []
        self.skipped = [name for name in (*fields, *parameters) if name not in (*self.fields, *known_parameters)]
        self.from_later_stages: dict[str, Tensor] = {}  # what other pipeline stages have kept in this step

        self._model = model
        self._own_parameters = self.parameters
        self._latest_outputs: dict[str, Any] = {}  # of the last forward; None where that was no tensor
        self._collected: dict[str, list[Tensor]] = {name: [] for name in self.modules}  # one for each micro-batch
        for name in self.modules:
            modules[name].register_forward_hook(self._hook(name))

    def check(self, samples: int) -> None:
        """After a trial forward, raise if a dumped submodule has not put out a row for each sample."""
        for name in self.modules:
            output = self._latest_outputs.get(name)
            if output is None or output.shape[:1] != (samples,):
                raise InputError(
                    f'--dump-fields: submodule "{name}" does not put out a tensor with a row for each sample'
                )

    def forget_outputs(self) -> None:
        self._latest_outputs.clear()

    def modules_that_ran(self) -> list[str]:
        """Return the dumped submodules that have run since `forget_outputs`."""
        return list(self._latest_outputs)

    def restrict_to(self, modules: Sequence[str], variables: Collection[str]) -> None:
        """Keep only what one pipeline stage has."""
        self._collected = {name: [] for name in modules}
        self._own_parameters = [name for name in self.parameters if name in variables]

    def collect(self) -> None:
        """Call this after the forward of each micro-batch."""
        for name, outputs in self._collected.items():
            outputs.append(self._latest_outputs[name].clone())

    def take(self) -> list[Tensor]:
        """Return the outputs of `modules` that were collected since the last call, then the `parameters`."""
        kept = self.from_later_stages | self.take_own()
        return [kept[name] for name in (*self.modules, *self.parameters)]

    def take_own(self) -> dict[str, Tensor]:
        """Like `take`, by name, and only for this stage."""
        kept = {name: torch.cat(outputs) for name, outputs in self._collected.items() if outputs}
        self._collected = {name: [] for name in self._collected}
        if self._own_parameters:
            variables = _variables(self._model)
            kept |= {name: variables[name].detach().clone() for name in self._own_parameters}
        return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in kept.items()}

    def _hook(self, name: str) -> Callable[..., None]:
        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            # A copy, since the next layer may change its input in place.
            self._latest_outputs[name] = output.detach().clone() if isinstance(output, Tensor) else None

        return keep


def _target_fields(targets: Sequence[str], taken: Collection[str]) -> dict[str, TargetField]:
    """`label_NAME` and `prediction_NAME` give way to a slot or a submodule that has `taken` the name."""
    fields = {"label": TargetField("label", 0), "prediction": TargetField("prediction", 0)}
    for number, target in enumerate(targets):
        for field in (TargetField("label", number), TargetField("prediction", number)):
            name = f"{field.kind}_{target}"
            if name not in taken:
                fields[name] = field
    return fields


def _has_forward(module: nn.Module) -> bool:
    """A container such as ModuleList has none."""
    return type(module).forward is not nn.Module.forward


def _variables(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _known(flag: str, names: Sequence[str], known: list[str], optional: Collection[str]) -> list[str]:
    """Return the known names, each once. Raises for any other that is not optional."""
    for name in names:
        if name not in known and name not in optional:
            raise InputError(f'{flag}: "{name}" is unknown.{nearest(name, known)} Known: {listing(known, 200)}')
    return [name for name in dict.fromkeys(names) if name in known]
