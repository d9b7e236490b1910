"""Capturing what a dump needs during the steps, and writing it afterwards."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from psgpu.data.samples import LABEL, Samples
from psgpu.data.schema import listing
from psgpu.dump import lines
from psgpu.dump.files import DumpFiles
from psgpu.errors import InputError, nearest
from psgpu.worker.task import Task


class Capture:
    """Keeps copies of the dumped submodules' outputs and parameters."""

    def __init__(self, model: nn.Module, task: Task, rank: int) -> None:
        config = task.config
        modules = {name: module for name, module in model.named_modules() if name and _has_forward(module)}
        inputs = ["label", "prediction", *(slot.name for slot in task.format.slots)]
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

    def take(self) -> list[Tensor]:
        """The outputs of the last forward, then the parameters as they are now."""
        kept = [self._outputs[name] for name in self.modules]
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


class Dump:
    """One worker's part of the dump of one phase and epoch. Used off the step's path."""

    def __init__(self, task: Task, capture: Capture, phase: str, epoch: int, rank: int) -> None:
        config = task.config
        directory = Path(config.output, "dump", phase, f"epoch-{epoch}" if config.epochs > 1 else "")
        self._files = DumpFiles(directory, config.dump_name or "000", config.dump_file_num, rank, task.workers)
        self._task, self._capture, self._names = task, capture, lines.file_names(task.files[phase])
        self._batches = 0

    def write(self, samples: Samples, order: np.ndarray, predictions: Tensor, captured: Sequence[Tensor]) -> None:
        """`order` is [batches, local size]; each captured tensor has a leading dimension of batches too."""
        outputs, parameters = captured[: len(self._capture.modules)], captured[len(self._capture.modules) :]
        if self._task.config.dump_fields:
            computed = dict(zip(["prediction", *self._capture.modules], [predictions, *outputs], strict=True))
            self._write_fields(samples, order.reshape(-1), computed)
        if parameters:
            named = [*zip(self._capture.parameters, parameters, strict=True)]
            batches = range(len(order))
            self._files.write(
                b"".join(
                    lines.parameter_line(self._batches + i, name, values.numpy()[i])
                    for i in batches
                    for name, values in named
                )
            )
        self._batches += len(order)

    def _write_fields(self, samples: Samples, order: np.ndarray, computed: dict[str, Tensor]) -> None:
        config, columns, slots = self._task.config, self._task.columns, self._task.dumped_slots
        places = np.flatnonzero(order >= 0)
        samples = samples[order[places]]
        ids = lines.instance_ids(samples, self._names)
        if config.dump_interval > 1:
            kept = lines.select(
                samples, ids, config.dump_interval, config.seed if config.dump_sampling == "random" else None
            )
            samples, ids, places = samples[kept], ids[kept], places[kept]

        def field(name: str) -> lines.Field:
            if name in computed:
                values: np.ndarray = computed[name].numpy()
                return values.reshape(len(order), -1).take(places, axis=0)
            if name in slots and name not in columns.values:
                return samples.with_slots([slots.index(name)]).keys
            place = range(LABEL, LABEL + 1) if name == "label" else columns.values[name]
            return samples.values[:, place.start : place.stop]

        self._files.write(lines.field_lines(ids, samples.content, {name: field(name) for name in config.dump_fields}))
