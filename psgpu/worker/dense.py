"""The dense model's part of a step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from psgpu.config.job import JobConfig
from psgpu.embedding.group import Group
from psgpu.errors import InputError
from psgpu.models import Batch
from psgpu.worker.optimizer import Optimizer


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


class DenseStep:
    def __init__(self, model: nn.Module, config: JobConfig, group: Group, device: torch.device) -> None:
        self._model, self._group = model, group
        self._loss = _loss_of(model)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, parameter in trained.items():
            if parameter.dtype != torch.float32:
                raise InputError(f'--model: parameter "{name}" is {parameter.dtype}; it must be float32')
        self._parameters: list[Tensor] = list(trained.values())
        self.optimizer = Optimizer(config.dense_optimizer, config.dense_lr, dict(trained))

        # One buffer, laid out by the model alone, so that the all-reduce adds in the same order in every run.
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = torch.zeros(sum(sizes) + 1, device=device)
        *pieces, flag = self._flat.split([*sizes, 1])
        self._reduced = [piece.view_as(parameter) for piece, parameter in zip(pieces, self._parameters, strict=True)]
        self.bad = flag[0]  # 0, or NaN from the first step that was not finite on any worker

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        logits: Tensor = self._model(batch)
        return logits

    def train(self, batch: Batch, share: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Update the model. Returns the logits, and the gradient of the global mean loss for each table."""
        embeddings = tuple(table.detach().requires_grad_() for table in batch.embeddings)
        batch = batch._replace(embeddings=embeddings)
        logits = self._model(batch)
        loss = torch.dot(self._loss(logits, batch).float(), share)
        grads = torch.autograd.grad(loss, [*embeddings, *self._parameters], materialize_grads=True)
        loss = loss.detach()
        self.bad += loss - loss

        dense = [grad.to_dense() if grad.is_sparse else grad for grad in grads[len(embeddings) :]]
        if dense:
            torch._foreach_copy_(self._reduced, dense)
        self._group.sum(self._flat)
        self.optimizer.step(self._reduced)
        return logits.detach(), list(grads[: len(embeddings)])


def _check_shape(rule: str, found: object, batch: Batch) -> None:
    if not isinstance(found, Tensor) or found.shape != batch.label.shape:
        what = f"shape {list(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise InputError(f"--model: {rule} of shape [batch], here {list(batch.label.shape)}; it returned {what}")
