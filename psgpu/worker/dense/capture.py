"""Keeping what a dump needs from the model during the steps."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.config.job import JobConfig
from psgpu.errors import InputError, listing, nearest


class Capture:
    """Keeps copies of the dumped submodules' outputs and parameters."""

    def __init__(
        self, model: nn.Module, config: JobConfig, slots: Sequence[str], rank: int, optional: Sequence[str] = ()
    ) -> None:
        """`optional` names are skipped if they are unknown."""
        modules = {name: module for name, module in model.named_modules() if name and _has_forward(module)}
        inputs = ["label", "prediction", *slots]
        self.fields = _known(
            "--dump-fields", config.dump_fields, [*dict.fromkeys([*inputs[:2], *modules, *inputs])], optional
        )
        variables = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        parameters = _known("--dump-param", config.dump_param, variables, optional)
        self.skipped = [
            name for name in (*config.dump_fields, *config.dump_param) if name not in (*self.fields, *parameters)
        ]
        self.modules = [name for name in self.fields if name not in inputs]
        self.parameters = self._own_parameters = parameters if rank == 0 else []
        self.foreign: dict[str, Tensor] = {}  # what other pipeline stages have kept in this step
        self._model = model
        self._outputs: dict[str, Any] = {}
        self._collected: dict[str, list[Tensor]] = {name: [] for name in self.modules}
        for name in self.modules:
            modules[name].register_forward_hook(self._hook(name))

    def forget(self) -> None:
        self._outputs.clear()

    def fired(self) -> list[str]:
        return list(self._outputs)

    def restrict(self, modules: Sequence[str], variables: Collection[str]) -> None:
        """To those of one pipeline stage."""
        self._collected = {name: [] for name in modules}
        self._own_parameters = [name for name in self.parameters if name in variables]

    def _hook(self, name: str) -> Callable[..., None]:
        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            self._outputs[name] = output.detach().clone() if isinstance(output, Tensor) else None

        return keep

    def check(self, samples: int) -> None:
        """After a trial forward."""
        for name in self.modules:
            output = self._outputs.get(name)
            if output is None or output.shape[:1] != (samples,):
                raise InputError(
                    f'--dump-fields: submodule "{name}" does not put out a tensor with a row for each sample'
                )

    def collect(self) -> None:
        """After the forward of each micro-batch."""
        for name, parts in self._collected.items():
            parts.append(self._outputs[name].clone())

    def take(self) -> list[Tensor]:
        """The outputs collected since the last call, then the parameters as they are now."""
        kept = self.foreign | self.take_own()
        return [kept[name] for name in (*self.modules, *self.parameters)]

    def take_own(self) -> dict[str, Tensor]:
        kept = {name: torch.cat(parts) for name, parts in self._collected.items() if parts}
        self._collected = {name: [] for name in self._collected}
        if self._own_parameters:
            variables = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
            kept |= {name: variables[name].detach().clone() for name in self._own_parameters}
        return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in kept.items()}


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _known(flag: str, names: Sequence[str], known: list[str], optional: Sequence[str]) -> list[str]:
    for name in names:
        if name not in known and name not in optional:
            raise InputError(f'{flag}: "{name}" is unknown.{nearest(name, known)} Known: {listing(known, 200)}')
    return [name for name in dict.fromkeys(names) if name in known]
