"""One worker's training loop."""

import contextlib
import copy
import time

import numpy as np
import safetensors.torch
from torch import Tensor

from psgpu.analysis import metrics
from psgpu.checkpoint.manifest import STATISTICS
from psgpu.client.connection import Shards
from psgpu.client.held_tables import HeldTables
from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.errors import listing, warn
from psgpu.models import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.process.channel import Line
from psgpu.protos.service_pb2 import Lease
from psgpu.system.machine import return_freed_memory
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.dense_model import Tensors, Tower
from psgpu.worker.dense.dense_step import DenseStep
from psgpu.worker.feed.deal import Step
from psgpu.worker.feed.passes import Pass, Passes
from psgpu.worker.groups import Groups
from psgpu.worker.job_plan import Note, PhaseEnd, Seat, Start, Task, best_epoch
from psgpu.worker.record.recorder import Recorder, not_finite
from psgpu.worker.saver import Saver


class Worker:
    def __init__(
        self, task: Task, seat: Seat, tower: Tower, device: Device, groups: Groups, line: Line, stages: StageTimers
    ) -> None:
        self._task, self._seat, self._tower, self._device = task, seat, tower, device
        self._group, self._background, self._line, self._stages = groups.steps, groups.background, line, stages
        self.state = copy.deepcopy(task.state)
        self._keys = np.zeros(2, np.int64)  # those found on the servers, and those asked for

    def run(self, shards: Shards, start: Start) -> Tensors:
        """Returns the root scope. If the state still has a place afterwards, the job was asked to stop."""
        task, device, lease = self._task, self._device, Lease(job=start.job, generation=start.generation)
        self.state.job, self._line.doing = start.job, "loading the tables"
        saver = Saver(
            task,
            self.state,
            HeldTables(shards, lease, task.descriptor, self._group),
            self._tower,
            self._group,
            self._line.send,
        )
        saver.start(start)
        kind, cvm = kernels_class(task.config.kernels), bool(task.config.use_cvm)
        kernels = [kind(table, shards.table(table.id).seed, device.torch) for table in task.descriptor.tables]
        lookups = [
            Lookup(own, len(table.slots), self._group, cvm)
            for own, table in zip(kernels, task.schema.tables, strict=True)
        ]
        caches: list[Cache] = []
        recorder = None

        with contextlib.closing(Passes(task, kernels, shards, lease, self._background, device, self._stages)) as passes:
            self._began = time.perf_counter() - self.state.seconds
            for current in passes:
                recorder = recorder or self._recorder(start)
                caches = [
                    rows.to_cache(caches[i] if caches else None) for i, rows in enumerate(device.upload(current.rows))
                ]
                self._steps(current, lookups, caches, recorder)
                if current.place.phase == "train":
                    passes.write_back(current.keys, device.fetch([cache.rows for cache in caches]))
                self._advance(current, passes, recorder)
                recorder = None if current.last else recorder
                if not self._between(current, passes, recorder, saver):
                    break
                self._line.doing = "waiting for the next pass"
                current.release()
                if current.place.number and not current.last:
                    return_freed_memory()
        return saver.return_to_best() if task.config.early_stop and not self.state.place else self._tower.variables()

    def _recorder(self, start: Start) -> Recorder:
        task, place = self._task, self.state.place
        recorder = Recorder(
            task, self._seat, start, self.state, self._tower.capture, self._device, self._stages, self._line.send
        )
        if place and place.number and task.checkpoint:
            recorder.statistics.restore(safetensors.torch.load(task.checkpoint.read(STATISTICS)), self._group)
        return recorder

    def _steps(self, current: Pass, lookups: list[Lookup], caches: list[Cache], recorder: Recorder) -> None:
        (phase, epoch, number), tower = current.place, self._tower
        tower.begin_pass(current.place, len(current.steps))
        for index, step in enumerate(self._device.upload(current.steps)):
            self._line.doing = f"in {phase} epoch {epoch}, pass {number + 1}, step {index + 1}"
            logits = run_step(step, phase == "train", lookups, caches, tower.dense, self._stages, tower.norm)
            recorder.add(current, index, step, logits, tower.dense.bad)
        if not tower.end_pass(phase == "train"):
            raise not_finite(current.place)

    def _advance(self, current: Pass, passes: Passes, recorder: Recorder) -> None:
        task, state, training = self._task, self.state, current.place.phase == "train"
        if task.predicting or (task.parts and training and not state.passes):
            self._keys += np.sum(
                self._group.gather_integers([current.stored_keys, sum(map(len, current.keys))]), axis=0
            )
            state.keys_found = float(self._keys[0] / max(1, self._keys[1]))
            if training and self._group.rank == 0:
                self._line.send(Note(f"{state.keys_found:.1%} of the first pass's keys were found in the tables"))
        state.place, state.position, state.passes = current.following, current.position, state.passes + training
        if not current.last:
            state.seconds = time.perf_counter() - self._began
            return
        passes.flush()
        recorder.close()
        summed = recorder.statistics.summed(self._group)
        result = metrics.summarise(**{name: tensor.numpy() for name, tensor in summed.items()})
        result = result if task.columns.labelled else {name: result[name] for name in ("samples", "predicted_ctr")}
        result |= {"bad_lines": current.bad_lines, "seconds": time.perf_counter() - self._began}
        state.ended.append(PhaseEnd(*current.place[:2], result))
        state.seconds, self._tower.metrics = 0, summed if training else self._tower.metrics
        self._list_dumps(recorder)
        if self._group.rank == 0:
            self._line.send(state.ended[-1])
        if len(state.ended) == 1 and "progress" not in task.parts:
            self._report_slots(passes)

    def _between(self, current: Pass, passes: Passes, recorder: Recorder | None, saver: Saver) -> bool:
        """What is due between two passes. Returns whether the job goes on."""
        config, state, training = self._task.config, self.state, current.place.phase == "train"
        final = training and current.last and current.place.epoch == config.epochs
        asked = self._group.gather_integers([self._line.stop_asked(), training and saver.overdue])
        stop, overdue = np.any(asked, axis=0)

        def every(passes: int | None) -> bool:
            return bool(training and passes and state.passes % passes == 0)

        best = False
        if config.early_stop and current.last and not training:
            idle = current.place.epoch - best_epoch(state.ended)
            best, state.place = not idle, state.place if idle < config.early_stop else None
        ends_day, publishes = (
            final and config.end_of_day,
            every(config.publish_every) or (final and config.publish_every),
        )
        saves = (
            best
            or (final and not config.early_stop)
            or overdue
            or every(config.checkpoint_every)
            or (stop and state.place)
        )
        if ends_day or publishes or saves:
            self._line.doing = "saving or publishing"
            passes.flush()
        if ends_day:
            saver.end_day()
        elif publishes:
            saver.publish("delta")
        if saves:
            if recorder:
                recorder.wait()
                self._list_dumps(recorder)
            saver.save(recorder.statistics.saved(self._group) if recorder else {}, best)
        if current.last:
            self._began = time.perf_counter()
        return bool(state.place and not stop)

    def _list_dumps(self, recorder: Recorder) -> None:
        if recorder.dump:
            for sizes in self._group.gather_objects(recorder.dump.finish()):  # workers may share a file
                self.state.dumps |= {name: max(size, self.state.dumps.get(name, 0)) for name, size in sizes.items()}
            recorder.dump.go_on(self.state.dumps)

    def _report_slots(self, passes: Passes) -> None:
        unknowns, empties = zip(
            *self._group.gather_objects((passes.parser.unknown.copy(), passes.parser.always_empty)), strict=True
        )
        groups = {"in the data and not read": set.union(*unknowns), "always empty": set.intersection(*empties)}
        notes = [f"{len(names):,} {kind} ({listing(sorted(names), 12)})" for kind, names in groups.items() if names]
        if notes and self._group.rank == 0:
            warn(f"slots: {'; '.join(notes)}")


def kernels_class(name: str | None) -> type[Kernels]:
    if name != "triton":
        return NumbaKernels
    from psgpu.embedding.cuda.triton_kernels import TritonKernels

    return TritonKernels


def run_step(
    step: Step,
    training: bool,
    lookups: list[Lookup],
    caches: list[Cache],
    dense: DenseStep,
    stages: StageTimers,
    norm: DataNorm | None = None,
) -> Tensor:
    """Returns the logits."""
    tables = list(zip(lookups, caches, step.plans, strict=True))
    with stages.time("gather"):
        embeddings = tuple(lookup.forward(cache, plan, len(step.label)) for lookup, cache, plan in tables)
    batch = Batch(embeddings, step.dense, step.label, step.weight)
    with stages.time("dense"):
        if norm:
            batch = norm.forward(batch, step.real if training else None, step.samples)
        if not training:
            return dense.predict(batch).clone()
        logits, grads = dense.train(batch, step.share)
        logits = logits.clone()  # a model may return a view of the embeddings, whose buffer is reused
    with stages.time("update"):
        for (lookup, cache, plan), grad in zip(tables, norm.backward(grads) if norm else grads, strict=True):
            lookup.backward(cache, plan, grad, step.samples, dense.bad)
    return logits
