"""The dense model's part of a step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.schema import Target
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.clipping import GradientClip
from psgpu.worker.dense.compiler import compiled
from psgpu.worker.dense.hooks import load_hook
from psgpu.worker.dense.loss import SampleLoss
from psgpu.worker.dense.optimizer import Optimizer
from psgpu.worker.dense.reducer import Reducer
from psgpu.worker.job_plan import StepPlan


class StepResult(NamedTuple):
    logits: Tensor
    grads: list[Tensor]  # of the global mean loss, for each of the batch's `lookups`


class ChangedTensors(NamedTuple):
    """The tensors that a training step changes and that outlive it."""

    parameters: list[Tensor]
    buffers: dict[str, Tensor]
    moments: list[Tensor]  # the optimizer's, of the gradients
    others: list[Tensor]  # psgpu's own counters and totals

    def all(self) -> list[Tensor]:
        return [*self.parameters, *self.buffers.values(), *self.moments, *self.others]

    def with_others(self, tensors: Iterable[Tensor]) -> "ChangedTensors":
        return self._replace(others=[*self.others, *tensors])

    def copies(self) -> "ChangedTensors":
        return ChangedTensors(
            parameters=[tensor.detach().clone() for tensor in self.parameters],
            buffers={name: tensor.detach().clone() for name, tensor in self.buffers.items()},
            moments=[tensor.clone() for tensor in self.moments],
            others=[tensor.clone() for tensor in self.others],
        )


class DenseStep:
    """One update of the model from a batch, which may be taken in micro-batches.

    What it returns is valid until the next call.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: Mapping[str, Tensor],
        plan: StepPlan,
        *,
        targets: Sequence[Target],
        bf16: bool,
        capture: Capture,
        group: Group,
        device: Device,
        stages: Group | None = None,
    ) -> None:
        """`trained` are the parameters that this process updates, and `group` the workers that have them too.

        In a pipeline, `stages` are the processes that have the model's parameters between them.
        """
        for name, parameter in trained.items():
            if parameter.dtype != torch.float32:
                raise InputError(f'--model: parameter "{name}" is {parameter.dtype}; it must be float32')
        self._model = model
        self._sample_losses = SampleLoss(model, targets, plan.negative_rate, device.torch)
        self._parameters = list(trained.values())
        self._micro_batches = plan.micro_batches
        self._bf16 = bf16
        self._capture = capture
        self._device = device.torch
        self._reducer = Reducer(self._parameters, load_hook(plan.comm_hook), group, device)
        self.optimizer = Optimizer(plan.optimizer, plan.rate, plan.rate_decay, trained, device.torch, plan.weight_decay)
        self._clip = GradientClip(plan.grad_clip, stages or Group(), device.torch)
        self.bad = torch.zeros((), device=device.torch)  # 0, or NaN from the first step that was not finite anywhere

        self._is_compiled = plan.compile != "off"
        self._compiles_backward = plan.compile == "complete-update"
        # With nothing to sum between backward and the update, one graph holds both.
        self._graph_updates = self._compiles_backward and group.size == 1 and plan.micro_batches == 1
        self._training_logits: Callable[[Batch], Tensor] = self._logits
        self._training_graph: Callable[..., Any] = self._forward_and_backward
        self._update: Callable[[Sequence[Tensor | None]], None] = self._clip_and_step
        if plan.compile == "forward-train":
            self._training_logits = compiled(self._logits, plan)
        elif plan.compile == "complete-update":
            self._training_graph = compiled(self._forward_and_backward, plan)
            self._update = compiled(self._clip_and_step, plan)

    def changed_tensors(self) -> ChangedTensors:
        return ChangedTensors(
            parameters=self._parameters,
            buffers=dict(self._model.named_buffers()),
            moments=self.optimizer.moments(),
            others=[*self.optimizer.steps_and_rates(), self.bad],
        )

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        logits = []
        for part in batch.split(self._micro_batches):
            logits.append(self._logits(part))
            self._capture.collect()
        return concatenated(logits)

    def train(self, batch: Batch, share: Tensor) -> StepResult:
        """`share` is each sample's weight in the global mean loss."""
        parts = batch.split(self._micro_batches)
        results = []
        for part, own_share in zip(parts, share.chunk(len(parts)), strict=True):
            if part is parts[-1]:
                self._reducer.overlap_next_backward()
            results.append(self._accumulate(part, own_share))
            self._capture.collect()
        if not self._graph_updates:
            self._update(self._reducer.finish(self.bad))
        self.optimizer.decay()
        logits = concatenated([result.logits for result in results])
        return StepResult(logits, concatenated_by_lookup([result.grads for result in results]))

    def _accumulate(self, batch: Batch, share: Tensor) -> StepResult:
        """Add a micro-batch's gradients to the parameters' `grad`."""
        batch = batch.with_lookups(lookup.detach().requires_grad_() for lookup in batch.lookups())
        if self._is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        if self._compiles_backward:
            logits, lookup_grads, parameter_grads = self._training_graph(batch, share)
            if not self._graph_updates:
                self._add_to_grads(parameter_grads)
        else:
            logits = self._training_logits(batch)
            self._share_of_loss(logits, batch, share).backward()
            lookup_grads = [lookup.grad for lookup in batch.lookups()]
        result = StepResult(logits.detach(), zeros_where_unused(batch.lookups(), lookup_grads))
        if self._is_compiled and self._micro_batches > 1:  # a CUDA graph's outputs do not survive its next run
            return self._copied_out_of_graph(result)
        return result

    def _forward_and_backward(self, batch: Batch, share: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """The graph of complete-update. Returns the logits, and the gradients of the lookups and of the parameters."""
        logits = self._logits(batch)
        loss = self._share_of_loss(logits, batch, share)
        lookups = batch.lookups()
        grads = torch.autograd.grad(loss, [*lookups, *self._parameters], allow_unused=True)
        lookup_grads = grads[: len(lookups)]
        parameter_grads = grads[len(lookups) :]
        if self._graph_updates:
            self._clip_and_step(parameter_grads)
            return logits.detach(), lookup_grads, ()
        return logits.detach(), lookup_grads, parameter_grads

    def _clip_and_step(self, grads: Sequence[Tensor | None]) -> None:
        """`grads` are already summed over the micro-batches and the workers."""
        self.optimizer.step(self._clip.clipped(grads))

    def _add_to_grads(self, grads: Sequence[Tensor | None]) -> None:
        for parameter, grad in zip(self._parameters, grads, strict=True):
            if grad is None:
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(grad)  # with the parameter's strides
            else:
                parameter.grad.add_(grad)

    def _copied_out_of_graph(self, result: StepResult) -> StepResult:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        return StepResult(result.logits.clone(), [grad.clone() for grad in result.grads])

    def _logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self._call_in_precision(self._model, batch)
        return logits.float()

    def _call_in_precision(self, module: Callable[..., Any], *inputs: Any) -> Any:
        if not self._bf16:
            return module(*inputs)
        with torch.autocast(self._device.type, torch.bfloat16):
            return module(*inputs)

    def _share_of_loss(self, logits: Tensor, batch: Batch, share: Tensor) -> Tensor:
        """Return these samples' part of the global mean loss, and mark the step as bad if that is not finite."""
        loss = torch.dot(self._sample_losses(logits, batch), share)
        is_finite = loss.detach().abs() < torch.inf  # half the kernels of `isfinite`
        self.bad.masked_fill_(~is_finite, torch.nan)
        return loss


@contextlib.contextmanager
def cuda_matmul_precision(tf32: bool) -> Iterator[None]:
    """Have a GPU multiply float32 matrices in TF32, or else in true float32. It holds for all threads.

    torch has this setting twice, overall and for each backend. Its compiler reads both, and reading raises if they
    disagree. The older setters keep them in step, and `fp32_precision` does not.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    callers_precisions = [backend.fp32_precision for backend in backends]
    try:
        callers_overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller has set `fp32_precision` alone
        callers_overall = "highest"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = tf32  # unlike "high", it leaves the CPU's products alone
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(callers_overall)
        for backend, precision in zip(backends, callers_precisions, strict=True):
            backend.fp32_precision = "none"  # it then follows `torch.backends.fp32_precision`
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, without a copy if there is one part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def concatenated_by_lookup(micro_batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Join the micro-batches, each of which has a tensor for each lookup."""
    return [concatenated(parts) for parts in zip(*micro_batches, strict=True)]


def zeros_where_unused(lookups: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
    """A model need not use every table and sequence, but the rows' shows still count."""
    return [torch.zeros_like(own) if grad is None else grad for own, grad in zip(lookups, grads, strict=True)]


@torch.no_grad()
def check_model(model: nn.Module, targets: Sequence[Target], padding: Batch) -> None:
    """Raise unless the model gives its logits and a loss for each sample. This also builds its lazy modules."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    logits = model.eval()(padding)
    SampleLoss(model, targets, negative_rate=1, device=padding.weight.device).check(logits, padding)
    for name, before in buffers.items():
        model.get_buffer(name).copy_(before)
