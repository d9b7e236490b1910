"""All that is dense in one worker process: the model or one stage of it, its optimizer and its root scope."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from psgpu.checkpoint.manifest import OPTIMIZER, ROOT_SCOPE
from psgpu.distributed.device import Device
from psgpu.models import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.models.loader import build_model, load_variables
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.compiler import warm_up
from psgpu.worker.dense.dense_step import DenseStep, try_model
from psgpu.worker.dense.pipeline import PipelinedStep, split_model
from psgpu.worker.dense.root_scope import RootScope
from psgpu.worker.groups import Groups
from psgpu.worker.job_plan import Place, Task

Tensors = dict[str, Tensor]


class Tower:
    """A call on the first stage is carried out by the later ones too, which wait in `follow`."""

    def __init__(self, task: Task, device: Device, groups: Groups) -> None:
        """Builds and loads the model, and refuses what is wrong with it."""
        self._task, self._device, self._groups, config = task, device, groups, task.config
        torch.manual_seed(config.seed)
        self._model = build_model(asdict(config), task.schema)
        slots = [*(slot.name for slot in task.format.slots), *task.columns.keys]
        self.capture = Capture(self._model, config, slots, groups.steps.rank, task.optional_dumps)
        self.dense, own = self._build_step()
        self.norm = DataNorm(task.schema, device.torch, groups.steps) if config.data_norm else None
        if config.compile != "off" or device.torch.type == "cuda":
            self._warm_up()
        self.metrics: Tensors = {}  # the statistics of the newest training epoch
        self._load()
        self._scope = RootScope(self._model, config.stat_vars, groups.steps, own)
        device.measure_room(min(1, config.gpus_per_worker or 1))

    @property
    def size(self) -> int:
        """The weights that this process trains."""
        return sum(parameter.numel() for parameter in self._trained.values())

    def begin_pass(self, place: Place, steps: int) -> None:
        self._everywhere("_begin_pass", place, steps)

    def end_pass(self, training: bool) -> bool:
        """Merges the root scope. Returns whether every step and every weight is finite."""
        return all(self._everywhere("_end_pass", training))

    def variables(self) -> Tensors:
        """The root scope, on the host."""
        others = {f"metrics/{name}": value for name, value in self.metrics.items()}
        return _merged(
            [_on_host(others | (self.norm.variables() if self.norm else {})), *self._everywhere("_variables")]
        )

    def optimizer_state(self) -> Tensors:
        return _merged(self._everywhere("_optimizer_state"))

    def dismiss(self) -> None:
        self._groups.control.broadcast_object(None)

    def follow(self) -> None:
        control, padding = self._groups.control, self._padding(self._task.local_size, self._device.torch)
        while command := control.broadcast_object(None):
            name, *arguments = command
            control.gather_objects(getattr(self, name)(*arguments))
            for _ in range(arguments[1] if name == "_begin_pass" else 0):
                if self._model.training:
                    self.dense.train(padding, padding.weight)
                else:
                    self.dense.predict(padding)

    def _everywhere(self, name: str, *arguments: Any) -> list[Any]:
        self._groups.control.broadcast_object((name, *arguments))
        return self._groups.control.gather_objects(getattr(self, name)(*arguments))

    def _begin_pass(self, place: Place, steps: int) -> None:
        self._model.train(place.phase == "train")
        # The random state follows from the place in the job, so a resumed job draws the same dropout.
        words = self._task.config.seed, self._groups.steps.rank, self._groups.pipe.rank, place.epoch, place.number
        seed = sum(word * pow(1_000_003, i, 2**61 - 1) for i, word in enumerate(words, 1)) % (2**61 - 1)
        torch.default_generator.manual_seed(seed)
        if self._device.torch.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _end_pass(self, training: bool) -> bool:
        if not training:
            self._scope.discard()
            return True
        self._scope.merge()
        bad = self.dense.bad.clone()
        for parameter in self._trained.values():
            bad += (parameter.detach() - parameter.detach()).sum()
        return not self._groups.steps.sum(bad).isnan()

    def _variables(self) -> Tensors:
        return _on_host(self._scope.variables())

    def _optimizer_state(self) -> Tensors:
        return _on_host(self.dense.optimizer.state() | {"rate": self.dense.optimizer.rate})

    def _build_step(self) -> tuple[DenseStep, set[str] | None]:
        config, model, groups, device = self._task.config, self._model, self._groups, self._device
        size, whole = self._task.local_size // (config.accumulate_steps or 1), groups.pipe.size == 1
        trial = self._padding(size, device.torch if whole else torch.device("cpu"))
        try_model(model.to(trial.label.device), trial)
        self.capture.check(size)
        self._trained: Tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if whole:
            return DenseStep(model, self._trained, config, self.capture, groups.steps, device), None

        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for tensor in (*trial.embeddings, trial.dense):
            tensor.uniform_()
        stages = split_model(model, groups.pipe.size, trial, self.capture)
        stage = stages[groups.pipe.rank]
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            needed = name in stage.variables or name in before  # the loss, on the last stage, may use any buffer
            tensor.data = before.get(name, tensor.data).to(device.torch if needed else "cpu")
        self._trained = {name: p for name, p in self._trained.items() if name in stage.variables}
        self.capture.restrict(stage.modules, stage.variables)
        return PipelinedStep(model, self._trained, config, self.capture, groups, device, stages), stage.variables

    def _padding(self, size: int, device: torch.device) -> Batch:
        schema = self._task.schema
        with device:
            embeddings = tuple(torch.zeros(size, len(table.slots), table.width) for table in schema.tables)
            return Batch(embeddings, torch.zeros(size, schema.dense_dim), torch.zeros(size), torch.zeros(size))

    def _warm_up(self) -> None:
        padding = self._padding(self._task.local_size, self._device.torch)
        self._model.train()
        warm_up(self.dense, lambda: self.dense.train(padding, padding.weight.clone()), self._task.config)
        self.capture.take_own()

    def _load(self) -> None:
        checkpoint, parts = self._task.checkpoint, self._task.parts
        if checkpoint and "dense" in parts:
            stored = safetensors.torch.load(checkpoint.read(ROOT_SCOPE))
            load_variables(self._model, stored, checkpoint.directory / ROOT_SCOPE)
            if self.norm:
                self.norm.load(stored)
            if "progress" in parts:
                self.metrics = {name[8:]: value for name, value in stored.items() if name.startswith("metrics/")}
        if checkpoint and "optimizer" in parts:
            stored = safetensors.torch.load(checkpoint.read(OPTIMIZER))
            self.dense.optimizer.load(stored, checkpoint.directory / OPTIMIZER, with_rate="progress" in parts)


def _on_host(named: Mapping[str, Tensor]) -> Tensors:
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in named.items()}


def _merged(parts: list[Tensors]) -> Tensors:
    return {name: value for part in parts for name, value in part.items()}
