"""The dense step of a model whose stages are in several processes.

The first stage has the data and the embeddings. It gives the others each batch's dense values, labels and
weights, and gets back the logits, the bad-step flags and whatever is dumped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from psgpu.config.job import JobConfig
from psgpu.distributed.device import Device
from psgpu.errors import InputError
from psgpu.models import Batch
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.compiler import compiled
from psgpu.worker.dense.dense_step import DenseStep, Trained, gradients_of, joined, micro_batches
from psgpu.worker.groups import Groups


@dataclass
class Stage:
    run: Callable[..., Any]
    inputs: list[torch.Size]  # for one micro-batch
    outputs: list[torch.Size]
    variables: set[str]  # the parameters and buffers that it owns
    modules: list[str]  # the dumped ones that it runs


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@torch.no_grad()
def split_model(model: nn.Module, count: int, trial: Batch, capture: Capture) -> list[Stage]:
    """Refuse stages that do not compute what `forward` does. This may change the model's buffers."""
    if not hasattr(model, "stages"):
        raise InputError(f"--pipeline-stages: {type(model).__name__} has no method stages(count)")
    runs = list(model.stages(count))  # type: ignore[operator]
    if len(runs) != count or not all(isinstance(run, nn.Module) for run in runs[1:]):
        raise InputError(
            f"--model: stages({count}) must return {count} callables, and all but the first must be modules"
        )
    named = model.state_dict(keep_vars=True) | dict(model.named_buffers())
    expected, stages, flowing = model.eval()(trial), list[Stage](), trial.embeddings
    for number, run in enumerate(runs):
        capture.forget()
        outputs = _as_tuple(run(trial._replace(embeddings=()), *flowing) if number else run(trial))
        own = {id(tensor) for tensor in (*run.parameters(), *run.buffers())} if isinstance(run, nn.Module) else set()
        variables = {name for name, tensor in named.items() if id(tensor) in own}
        for name in variables & {name for stage in stages for name in stage.variables}:
            raise InputError(f'--model: "{name}" is in two stages; each variable must be in one')
        stages.append(Stage(run, [t.shape for t in flowing], [t.shape for t in outputs], variables, capture.fired()))
        flowing = outputs
    if stages[-1].outputs != [expected.shape] or not torch.allclose(flowing[0], expected, 1e-3, 1e-4):
        raise InputError(f"--model: its stages({count}), run in turn, do not give the logits that its forward gives")
    stages[0].variables = set(named).difference(*(stage.variables for stage in stages[1:]))
    for name in set(capture.modules).difference(*(stage.modules for stage in stages)):
        raise InputError(f'--dump-fields: submodule "{name}" does not run within one pipeline stage')
    return stages


class _Wrapped(nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class PipelinedStep(DenseStep):
    """Every stage makes the same calls. The later ones pass any batch of the right shape."""

    def __init__(
        self,
        model: nn.Module,
        trained: dict[str, Tensor],
        config: JobConfig,
        capture: Capture,
        groups: Groups,
        device: Device,
        stages: Sequence[Stage],
    ) -> None:
        from torch.distributed import pipelining  # it takes a second

        super().__init__(model, trained, config, capture, groups.steps, device)
        self._pipe, self._control, self._stage = groups.pipe, groups.control, stages[groups.pipe.rank]
        self._first, self._last = self._pipe.rank == 0, self._pipe.rank == self._pipe.size - 1
        self._run = compiled(self._stage.run, config) if self._compiled else self._stage.run
        self._dumps_later = any(stage.modules or stage.variables & set(config.dump_param) for stage in stages[1:])
        self._tables: list[tuple[Tensor, ...]] = []
        self._logits_kept: list[Tensor] = []
        inputs, outputs = (
            tuple(torch.empty(shape, device=self._device, requires_grad=needed) for shape in shapes)
            for shapes, needed in ((self._stage.inputs, not self._first), (self._stage.outputs, True))
        )
        place = self._pipe.rank, self._pipe.size, self._device
        stage = pipelining.PipelineStage(
            _Wrapped(self._micro_step), *place, inputs, outputs, group=self._pipe.process_group
        )
        kind = pipelining.ScheduleGPipe if config.pipeline_schedule == "fthenb" else pipelining.Schedule1F1B
        # Each loss is already its share of the global mean. The schedule's own scaling would miss the embeddings.
        self._schedule = kind(stage, self._count, loss_fn=self._micro_loss, scale_grads=False)

    def train(self, batch: Batch, share: Tensor) -> Trained:
        columns, tables = self._columns(batch, share), batch.embeddings if self._first else ()
        self._schedule.step(*tables, columns=columns, target=columns if self._last else None, return_outputs=False)
        self.optimizer.step(self._reducer.finish(self.bad))
        self.optimizer.decay()
        parts = [gradients_of(part, [table.grad for table in part]) for part in self._tables]
        self._tables.clear()
        return self._report(batch), [joined(table) for table in zip(*parts, strict=True)]

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        group, rank = self._pipe.process_group, self._pipe.rank
        for part, columns in zip(
            micro_batches(batch, self._count), self._columns(batch, batch.weight).chunk(self._count), strict=True
        ):
            inputs = part.embeddings if self._first else [columns.new_empty(shape) for shape in self._stage.inputs]
            for tensor in () if self._first else inputs:
                dist.recv(tensor, group_src=rank - 1, group=group)
            outputs = self._micro_step(*inputs, columns=columns)
            for tensor in () if self._last else _as_tuple(outputs):
                dist.send(tensor, group_dst=rank + 1, group=group)
        self._tables.clear()
        return self._report(batch)

    def _columns(self, batch: Batch, share: Tensor) -> Tensor:
        columns = torch.column_stack([share, batch.label, batch.weight, batch.dense])
        self._pipe.broadcast(columns)
        return columns

    def _micro_step(self, *inputs: Tensor, columns: Tensor) -> Tensor | tuple[Tensor, ...]:
        run = self._run if torch.is_grad_enabled() else self._stage.run
        if self._first:
            self._tables.append(tuple(table.detach().requires_grad_() for table in inputs))
            outputs = self._call(run, _batch(columns, self._tables[-1]))
        else:
            outputs = self._call(run, _batch(columns), *inputs)
        self._capture.collect()
        results = tuple(output.float().contiguous() for output in _as_tuple(outputs))
        if not self._last:
            return results
        self._logits_kept.append(results[0].detach())
        return results[0]

    def _micro_loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        return self._own_loss(logits, _batch(columns), columns[:, 0])

    def _report(self, batch: Batch) -> Tensor:
        """The logits, on every stage."""
        report = torch.cat([self.bad[None], *(self._logits_kept or [torch.zeros_like(batch.label)])])
        self._logits_kept.clear()
        self.bad.copy_(self._pipe.sum(report)[0])
        if self._dumps_later:
            own = {} if self._first else {name: tensor.cpu() for name, tensor in self._capture.take_own().items()}
            everyone = self._control.gather_objects(own)
            self._capture.foreign = {
                name: tensor.to(self._device) for part in everyone for name, tensor in part.items()
            }
        return report[1:]


def _batch(columns: Tensor, embeddings: tuple[Tensor, ...] = ()) -> Batch:
    return Batch(embeddings, columns[:, 3:], columns[:, 1], columns[:, 2])
