"""The dense model's part of a step."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.config.job import JobConfig
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.errors import InputError
from psgpu.models import Batch
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.compiler import compiled
from psgpu.worker.dense.hooks import load_hook
from psgpu.worker.dense.optimizer import Optimizer
from psgpu.worker.dense.reducer import Reducer

Trained = tuple[Tensor, list[Tensor]]  # the logits, and the gradient of the global mean loss for each table


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, batch.label, reduction="none")


def _loss_of(model: nn.Module) -> Callable[[Tensor, Batch], Tensor]:
    return getattr(model, "loss", _cross_entropy)


@torch.no_grad()
def try_model(model: nn.Module, padding: Batch) -> None:
    """Refuse a model whose logits or losses are not one for each sample. This also builds lazy modules."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    logits = model.eval()(padding)
    _check_shape("forward(batch) must return logits", logits, padding)
    _check_shape("loss(logits, batch) must return each sample's loss,", _loss_of(model)(logits, padding), padding)
    for name, buffer in before.items():
        model.get_buffer(name).copy_(buffer)


def micro_batches(batch: Batch, count: int) -> Iterator[Batch]:
    if count == 1:
        yield batch
        return
    size = len(batch.label) // count
    for start in range(0, len(batch.label), size):
        rows = slice(start, start + size)
        yield Batch(tuple(table[rows] for table in batch.embeddings), *(column[rows] for column in batch[1:]))


def gradients_of(tables: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
    return [torch.zeros_like(table) if grad is None else grad for table, grad in zip(tables, grads, strict=True)]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class DenseStep:
    """One update of the model from a batch, which may be taken in micro-batches.

    What it returns is valid until the next call.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: dict[str, Tensor],
        config: JobConfig,
        capture: Capture,
        group: Group,
        device: Device,
    ) -> None:
        """`trained` are the parameters that this process updates."""
        for name, parameter in trained.items():
            if parameter.dtype != torch.float32:
                raise InputError(f'--model: parameter "{name}" is {parameter.dtype}; it must be float32')
        self._model, self._capture, self._loss = model, capture, _loss_of(model)
        self._parameters, self._count = list(trained.values()), config.accumulate_steps or 1
        self._bf16, self._device = config.precision == "bf16", device.torch
        self.optimizer = Optimizer(
            config.dense_optimizer, config.dense_lr, config.dense_lr_decay, trained, device.torch
        )
        self._reducer = Reducer(self._parameters, load_hook(config.comm_hook), group, device)
        self.bad = torch.zeros((), device=device.torch)  # 0, or NaN from the first step that was not finite anywhere

        self._compiled, self._complete = config.compile != "off", config.compile == "complete-update"
        self._in_one = self._complete and group.size == 1 and self._count == 1
        self._forward = compiled(self._logits, config) if config.compile == "forward-train" else self._logits
        self._differentiate: Callable[..., Any] = self._gradients
        self._update: Callable[..., None] = self.optimizer.step
        if self._complete:
            self._differentiate, self._update = compiled(self._gradients, config), compiled(self._update, config)

    def kept(self) -> list[Tensor]:
        """Every tensor that outlives a step."""
        state = *self.optimizer.state().values(), self.optimizer.rate, self.optimizer.step_rate, self.bad
        return [*self._parameters, *self._model.buffers(), *state]

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        logits = []
        for part in micro_batches(batch, self._count):
            logits.append(self._logits(part))
            self._capture.collect()
        return joined(logits)

    def train(self, batch: Batch, share: Tensor) -> Trained:
        """`share` is each sample's weight in the global mean loss."""
        results = []
        for number, (part, own) in enumerate(
            zip(micro_batches(batch, self._count), share.chunk(self._count), strict=True)
        ):
            if number == self._count - 1:
                self._reducer.overlap()
            results.append(self._backward(part, own))
            self._capture.collect()
        if not self._in_one:
            self._update(self._reducer.finish(self.bad))
        self.optimizer.decay()
        logits, *grads = (joined(parts) for parts in zip(*results, strict=True))
        return logits, grads

    def _backward(self, batch: Batch, share: Tensor) -> list[Tensor]:
        """Add to the parameters' `grad`. Returns the logits and the embeddings' gradients."""
        batch = batch._replace(embeddings=tuple(table.detach().requires_grad_() for table in batch.embeddings))
        if self._compiled:
            torch.compiler.cudagraph_mark_step_begin()
        if self._complete:
            logits, grads, dense = self._differentiate(batch, share)
            for parameter, grad in zip(self._parameters, dense, strict=False):
                if grad is not None:
                    parameter.grad = (
                        torch.empty_like(parameter).copy_(grad) if parameter.grad is None else parameter.grad.add_(grad)
                    )
        else:
            logits = self._forward(batch)
            self._own_loss(logits, batch, share).backward()
            grads = [table.grad for table in batch.embeddings]
        results = [logits.detach(), *gradients_of(batch.embeddings, grads)]
        if self._compiled and self._count > 1:  # a CUDA graph's outputs do not survive its next run
            for parameter in self._parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            return [result.clone() for result in results]
        return results

    def _gradients(self, batch: Batch, share: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """The graph of complete-update. Where nothing lies between backward and the update, it holds both."""
        logits, tables = self._logits(batch), len(batch.embeddings)
        loss = self._own_loss(logits, batch, share)
        grads = torch.autograd.grad(loss, [*batch.embeddings, *self._parameters], allow_unused=True)
        if self._in_one:
            self.optimizer.step(grads[tables:])
        return logits.detach(), grads[:tables], () if self._in_one else grads[tables:]

    def _logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self._call(self._model, batch)
        return logits.float()

    def _call(self, module: Callable[..., Any], *inputs: Any) -> Any:
        if not self._bf16:
            return module(*inputs)
        with torch.autocast(self._device.type, torch.bfloat16):
            return module(*inputs)

    def _own_loss(self, logits: Tensor, batch: Batch, share: Tensor) -> Tensor:
        loss = torch.dot(self._loss(logits, batch).float(), share)
        self.bad.masked_fill_(~loss.isfinite(), torch.nan)
        return loss


def _check_shape(rule: str, found: object, batch: Batch) -> None:
    if not isinstance(found, Tensor) or found.shape != batch.label.shape:
        what = f"shape {list(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise InputError(f"--model: {rule} of shape [batch], here {list(batch.label.shape)}; it returned {what}")
