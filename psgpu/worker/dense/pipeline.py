"""The dense step of a model whose stages are in several processes.

The first stage has the data and the embeddings. It gives the others the rest of each batch, and
gets back the logits, the bad-step flags and whatever is dumped.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.distributed.collectives import lost_peer
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.errors import JobError
from psgpu.models.batch import Batch
from psgpu.schema import Schema
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.compiler import compiled
from psgpu.worker.dense.dense_step import DenseStep, StepResult, concatenated_by_lookup, zeros_where_unused
from psgpu.worker.dense.stages import Stage, as_tuple
from psgpu.worker.job_plan import StepPlan


class PipelinedStep(DenseStep):
    """Every stage makes the same calls. The later ones pass any batch of the right shape."""

    def __init__(
        self,
        model: nn.Module,
        trained: Mapping[str, Tensor],
        plan: StepPlan,
        *,
        schema: Schema,
        bf16: bool,
        capture: Capture,
        groups: Groups,
        device: Device,
        stages: Sequence[Stage],
        later_stages_dump: bool,
    ) -> None:
        super().__init__(
            model,
            trained,
            plan,
            targets=schema.targets,
            bf16=bf16,
            capture=capture,
            group=groups.workers,
            device=device,
            stages=groups.stages,
        )
        self._schema = schema
        self._stages = groups.stages
        self._commands = groups.commands
        self._stage = stages[self._stages.rank]
        self._is_first = self._stages.rank == 0
        self._is_last = self._stages.rank == self._stages.size - 1
        self._later_stages_dump = later_stages_dump
        self._run_for_training = compiled(self._stage.run, plan) if self._is_compiled else self._stage.run
        self._lookups: list[tuple[Tensor, ...]] = []  # on the first stage, those of each micro-batch
        self._micro_logits: list[Tensor] = []  # on the last stage
        self._loss_failed = False
        self._schedule = self._new_schedule(plan)

    def train(self, batch: Batch, share: Tensor) -> StepResult:
        packed = self._from_first_stage(batch, share)
        inputs = batch.lookups() if self._is_first else ()
        with self._reaching_other_stages():
            self._schedule.step(*inputs, packed=packed, target=packed if self._is_last else None, return_outputs=False)
        self._clip_and_step(self._reducer.finish(self.bad))
        self.optimizer.decay()
        grads = [zeros_where_unused(lookups, [lookup.grad for lookup in lookups]) for lookups in self._lookups]
        return StepResult(self._share_results(batch), concatenated_by_lookup(grads))

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        packed_parts = self._from_first_stage(batch, share=batch.weight).chunk(self._micro_batches)
        for part, packed in zip(batch.split(self._micro_batches), packed_parts, strict=True):
            inputs = part.lookups() if self._is_first else self._receive_inputs()
            outputs = self._micro_step(*inputs, packed=packed)
            if not self._is_last:
                for tensor in as_tuple(outputs):
                    self._stages.send(tensor, to=self._stages.rank + 1)
        return self._share_results(batch)

    def _new_schedule(self, plan: StepPlan) -> Any:
        from torch.distributed import pipelining  # it takes a second

        def examples(shapes: Sequence[torch.Size], requires_grad: bool) -> tuple[Tensor, ...]:
            return tuple(torch.empty(shape, device=self._device, requires_grad=requires_grad) for shape in shapes)

        stage = pipelining.PipelineStage(
            _FunctionModule(self._micro_step),
            stage_index=self._stages.rank,
            num_stages=self._stages.size,
            device=self._device,
            input_args=examples(self._stage.input_shapes, requires_grad=not self._is_first),
            output_args=examples(self._stage.output_shapes, requires_grad=True),
            group=self._stages.process_group,
        )
        schedule_class = pipelining.ScheduleGPipe if plan.pipeline_schedule == "fthenb" else pipelining.Schedule1F1B
        # Each loss is already its share of the global mean. The schedule's own scaling would miss the embeddings.
        return schedule_class(stage, self._micro_batches, loss_fn=self._micro_loss, scale_grads=False)

    @contextlib.contextmanager
    def _reaching_other_stages(self) -> Iterator[None]:
        """Like `reaching_peers`, around a schedule, which runs the model as well as the transfers.

        torch raises a failure of a stage's forward or backward as the cause of an error of its own. What has no cause,
        and does not come from the loss, is a failed transfer.
        """
        try:
            yield
        except (JobError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            if error.__cause__ or self._loss_failed:
                raise
            raise lost_peer(error) from error

    def _from_first_stage(self, batch: Batch, share: Tensor) -> Tensor:
        """Return the first stage's batch, packed."""
        packed = batch.pack(share)
        self._stages.broadcast(packed)
        return packed

    def _receive_inputs(self) -> tuple[Tensor, ...]:
        inputs = tuple(torch.empty(shape, device=self._device) for shape in self._stage.input_shapes)
        for tensor in inputs:
            self._stages.receive(tensor, source=self._stages.rank - 1)
        return inputs

    def _micro_step(self, *inputs: Tensor, packed: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Run this stage's forward on one micro-batch."""
        run = self._run_for_training if torch.is_grad_enabled() else self._stage.run
        batch, _ = Batch.unpack(self._schema, packed)
        if self._is_first:
            batch = batch.with_lookups(lookup.detach().requires_grad_() for lookup in inputs)
            self._lookups.append(batch.lookups())
            outputs = self._call_in_precision(run, batch)
        else:
            outputs = self._call_in_precision(run, batch, *inputs)
        self._capture.collect()
        results = tuple(output.float().contiguous() for output in as_tuple(outputs))
        if not self._is_last:
            return results
        self._micro_logits.append(results[0].detach())
        return results[0]

    def _micro_loss(self, logits: Tensor, packed: Tensor) -> Tensor:
        batch, share = Batch.unpack(self._schema, packed)
        try:
            return self._share_of_loss(logits, batch, share)
        except RuntimeError:
            self._loss_failed = True
            raise

    def _share_results(self, batch: Batch) -> Tensor:
        """End the step. Gives every stage the `bad` flag and the dumped tensors, and returns the logits."""
        like_logits = batch.labels if len(self._schema.targets) > 1 else batch.label
        own_logits = self._micro_logits if self._is_last else [torch.zeros_like(like_logits)]
        flag_and_logits = self._stages.sum(torch.cat([self.bad[None], *(part.flatten() for part in own_logits)]))
        self.bad.copy_(flag_and_logits[0])
        self._micro_logits = []
        self._lookups = []
        if self._later_stages_dump:
            self._gather_captured()
        return flag_and_logits[1:].view(like_logits.shape)

    def _gather_captured(self) -> None:
        own = {} if self._is_first else {name: tensor.cpu() for name, tensor in self._capture.take_own().items()}
        everyone = self._commands.gather_objects(own)
        self._capture.from_later_stages = {
            name: tensor.to(self._device) for captured in everyone for name, tensor in captured.items()
        }


class _FunctionModule(nn.Module):
    """torch's pipeline stage wants a module."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward
