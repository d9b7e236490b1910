"""One worker's training loop."""

import time

import torch
from torch import Tensor

from psgpu import metrics
from psgpu.embedding.group import Group
from psgpu.embedding.kernels import Cache, Kernels
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.numba_kernels import NumbaKernels
from psgpu.models import Batch
from psgpu.models.loading import build_model
from psgpu.protos.service_pb2 import Lease
from psgpu.service.connection import Shards
from psgpu.stages import Stages
from psgpu.worker.capture import Capture
from psgpu.worker.channel import Channel
from psgpu.worker.compiling import warm_up
from psgpu.worker.dealing import Step
from psgpu.worker.dense import DenseStep, try_model
from psgpu.worker.device import Device
from psgpu.worker.passes import Pass, Passes, Place
from psgpu.worker.recording import Recorder, not_finite
from psgpu.worker.saving import save_checkpoint
from psgpu.worker.scope import RootScope
from psgpu.worker.task import PhaseEnd, Task


class Worker:
    def __init__(self, task: Task, device: Device, group: Group, channel: Channel, stages: Stages) -> None:
        """Builds the model and refuses what is wrong with it. Touches neither servers nor output."""
        self._task, self._device, self._group, self._channel, self._stages = (
            task,
            device,
            group,
            channel,
            stages,
        )
        torch.manual_seed(task.config.seed)
        self._model = build_model(str(task.config.model), task.schema, task.model_arguments).to(device.torch)
        self._capture = Capture(self._model, task.config, task.format.slots, group.rank)
        self._try_model()
        trained: dict[str, Tensor] = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._dense = DenseStep(self._model, trained, task.config, self._capture, group, device)
        if task.config.compile != "off" or device.torch.type == "cuda":
            channel.doing = "compiling the model"
            padding = self._padding(task.local_size)
            self._model.train()
            warm_up(self._dense, lambda: self._dense.train(padding, padding.weight.clone()), task.config)
            self._capture.take()
        device.measure_room(min(1, task.config.gpus_per_worker or 1))
        self.root_scope = RootScope(self._model, task.config.stat_vars, group)
        torch.manual_seed((task.config.seed + 1_000_003 * (group.rank + 1)) % 2**63)  # dropout differs by worker

    def _padding(self, size: int) -> Batch:
        schema = self._task.schema
        with self._device.torch:
            embeddings = tuple(torch.zeros(size, len(table.slots), table.width) for table in schema.tables)
            return Batch(embeddings, torch.zeros(size, schema.dense_dim), torch.zeros(size), torch.zeros(size))

    def _try_model(self) -> None:
        size = self._task.local_size // self._task.config.accumulate_steps
        try_model(self._model, self._padding(size))
        self._capture.check(size)

    def run(self, shards: Shards, lease: Lease, background: Group) -> None:
        task, device, kind = self._task, self._device, kernels_class(self._task.config.kernels)
        kernels = [
            kind(table, shards.table(table.id).seed, device.torch, torch.get_num_threads())
            for table in task.descriptor.tables
        ]
        lookups = [
            Lookup(own, len(table.slots), self._group) for own, table in zip(kernels, task.schema.tables, strict=True)
        ]
        passes = Passes(task, kernels, shards, lease, background, device, self._stages)
        caches: list[Cache] = []
        started = time.perf_counter()

        for current in passes:
            place, training = current.place, current.place.phase == "train"
            if place.number == 0:
                recorder = Recorder(
                    task, place, self._group.rank, self._capture, device, self._stages, self._channel.send
                )
                self._model.train(training)
            caches = [
                rows.to_cache(caches[i] if caches else None) for i, rows in enumerate(device.upload(current.rows))
            ]
            self._steps(current, lookups, caches, recorder)
            if training:
                self._check_finite(place)
                passes.write_back(current.keys, device.fetch([cache.rows for cache in caches]))
                self.root_scope.merge()
            else:
                self.root_scope.discard()
            if current.last:
                passes.flush()
                self._end_phase(place, recorder, started)
                if training and place.epoch == task.config.epochs:
                    self._channel.doing = "saving the checkpoint"
                    save_checkpoint(task, shards, lease, self._group, self.root_scope.variables())
                started = time.perf_counter()
            self._channel.doing = "waiting for the next pass"
            current.release()

    def _steps(self, current: Pass, lookups: list[Lookup], caches: list[Cache], recorder: Recorder) -> None:
        phase, epoch, number = current.place
        for index, step in enumerate(self._device.upload(current.steps)):
            self._channel.doing = f"in {phase} epoch {epoch}, pass {number + 1}, step {index + 1}"
            logits = run_step(step, phase == "train", lookups, caches, self._dense, self._stages)
            recorder.add(current, index, step, logits, self._dense.bad)

    def _check_finite(self, place: Place) -> None:
        bad = self._dense.bad.clone()
        for parameter in self._model.parameters():
            bad += (parameter.detach() - parameter.detach()).sum()
        if self._group.sum(bad).isnan():
            raise not_finite(place)

    def _end_phase(self, place: Place, recorder: Recorder, started: float) -> None:
        recorder.close()
        summed = recorder.statistics.summed(self._group)
        seconds = time.perf_counter() - started
        if place.phase == "train":
            self.root_scope.metrics = summed
        if self._group.rank == 0:
            result = metrics.summarise(**{name: tensor.numpy() for name, tensor in summed.items()})
            self._channel.send(PhaseEnd(place.phase, place.epoch, result | {"seconds": seconds}))


def kernels_class(name: str | None) -> type[Kernels]:
    if name != "triton":
        return NumbaKernels
    from psgpu.embedding.triton_kernels import TritonKernels

    return TritonKernels


def run_step(
    step: Step, training: bool, lookups: list[Lookup], caches: list[Cache], dense: DenseStep, stages: Stages
) -> Tensor:
    """Returns the logits."""
    tables = list(zip(lookups, caches, step.plans, strict=True))
    with stages.time("gather"):
        embeddings = tuple(lookup.forward(cache, plan, len(step.label)) for lookup, cache, plan in tables)
    batch = Batch(embeddings, step.dense, step.label, step.weight)
    with stages.time("dense"):
        if not training:
            return dense.predict(batch).clone()
        logits, grads = dense.train(batch, step.share)
        logits = logits.clone()  # a model may return a view of the embeddings, whose buffer is reused
    with stages.time("update"):
        for (lookup, cache, plan), grad in zip(tables, grads, strict=True):
            lookup.backward(cache, plan, grad, step.samples, dense.bad)
    return logits
