"""Keeping what a dump needs from the model during the steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.config.feed import Slot
from psgpu.config.job import JobConfig
from psgpu.data.schema import listing
from psgpu.errors import InputError, nearest


class Capture:
    """Keeps copies of the dumped submodules' outputs and parameters."""

    def __init__(self, model: nn.Module, config: JobConfig, slots: Sequence[Slot], rank: int) -> None:
        modules = {name: module for name, module in model.named_modules() if name and _has_forward(module)}
        inputs = ["label", "prediction", *(slot.name for slot in slots)]
        _check("--dump-fields", config.dump_fields, [*dict.fromkeys([*inputs[:2], *modules, *inputs])])
        _check(
            "--dump-param",
            config.dump_param,
            [name for name, _ in (*model.named_parameters(), *model.named_buffers())],
        )
        self.modules = [name for name in dict.fromkeys(config.dump_fields) if name not in inputs]
        self.parameters = list(config.dump_param) if rank == 0 else []
        self._model = model
        self._outputs: dict[str, Any] = {}
        self._collected: dict[str, list[Tensor]] = {name: [] for name in self.modules}
        for name in self.modules:
            modules[name].register_forward_hook(self._hook(name))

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
        kept = [torch.cat(parts) for parts in self._collected.values()]
        self._collected = {name: [] for name in self._collected}
        if self.parameters:
            variables = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
            kept += [variables[name].detach().clone() for name in self.parameters]
        return [tensor.float() if tensor.is_floating_point() else tensor for tensor in kept]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _check(flag: str, names: Sequence[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f'{flag}: "{name}" is unknown.{nearest(name, known)} Known: {listing(known, 200)}')
