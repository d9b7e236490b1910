"""The linear layer of the built-in models."""

from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_PRODUCTS = 1 << 22  # below this, oneDNN's cost for each call outweighs its speed


class Linear(nn.Linear):
    """It takes several inputs side by side, without the copies that concatenating them costs.

    On a CPU with AVX-512, large products go to oneDNN: torch's default, MKL, does not use it on AMD's.
    """

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        if _suits_onednn(first, self.weight):
            product: Tensor = _OneDnn.apply(self.weight, self.bias, first, *others)
            return product
        if not others:
            return super().forward(first)
        weights = self.weight.split([part.shape[1] for part in (first, *others)], dim=1)
        out = nn.functional.linear(first, weights[0], self.bias)
        for part, weight in zip(others, weights[1:], strict=True):
            out = out.addmm_(part.to(out.dtype), weight.T.to(out.dtype))
        return out


def _suits_onednn(first: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (_HAS_ONEDNN and first.is_cpu) or torch.is_autocast_enabled("cpu"):
        return False
    return first.dim() == 2 and first.dtype == torch.float32 and first.numel() * len(weight) >= _LEAST_PRODUCTS


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias"""
    if left.numel() * len(right) < _LEAST_PRODUCTS:
        return nn.functional.linear(left, right, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return product


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, *parts: Tensor) -> Tensor:
        weights = [own.contiguous() for own in weight.split([part.shape[1] for part in parts], dim=1)]
        context.save_for_backward(*parts, *weights)
        out = _product(parts[0], weights[0], bias)
        for part, own in zip(parts[1:], weights[1:], strict=True):
            out.addmm_(part, own.T)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, has_bias, *wanted = context.needs_input_grad
        saved, across = context.saved_tensors, grad.T.contiguous()
        parts, weights = saved[: len(wanted)], saved[len(wanted) :]
        inputs = (_product(grad, own.T) if needed else None for own, needed in zip(weights, wanted, strict=True))
        return torch.cat([_product(across, part.T) for part in parts], 1), across.sum(1) if has_bias else None, *inputs
