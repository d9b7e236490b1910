"""The linear layer of the built-in models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.system.private_apis import onednn_linear

_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_LINEAR = onednn_linear() if _HAS_AVX512 else None
_LEAST_MULTIPLICATIONS = 1 << 22  # below this, oneDNN's cost for each call outweighs its speed
_ALIGNMENT = 8  # values; cuBLAS's fast kernels need rows that are a multiple of 16 bytes, in bfloat16 too


class Linear(nn.Linear):
    """It takes several inputs side by side.

    A CPU multiplies each of them alone, without the copies that concatenating them costs. With AVX-512, large products
    go to oneDNN: torch's default, MKL, does not use AVX-512 on AMD's processors. On a GPU the copy is cheap, and one
    product of an aligned width is what its tensor cores need.
    """

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        if first.is_cuda and (others or _gains_from_padding(first, self.weight)):
            return joined_product([first, *others], self.weight, self.bias)
        if _suits_onednn(first, self.weight):
            product: Tensor = _OneDnnLinear.apply(self.weight, self.bias, first, *others)
            return product
        if not others:
            return super().forward(first)
        weights = self.weight.split([part.shape[1] for part in (first, *others)], dim=1)
        out = nn.functional.linear(first, weights[0], self.bias)
        for part, weight in zip(others, weights[1:], strict=True):
            out = out.addmm_(part.to(out.dtype), weight.T.to(out.dtype))  # autocast skips in-place operators
        return out


def joined_product(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return cat(parts, 1) @ weight.T + bias, with zero columns that make the inner width a multiple of 8."""
    samples = parts[0].shape[0]
    outputs, inputs = weight.shape
    missing = -inputs % _ALIGNMENT
    if missing:
        zeros = weight.new_zeros(max(samples, outputs), missing)  # one launch fills them for both sides
        parts = [*parts, zeros[:samples]]
        weight = torch.cat([weight, zeros[:outputs]], 1)
    return nn.functional.linear(torch.cat(list(parts), 1), weight, bias)


def _gains_from_padding(first: Tensor, weight: Tensor) -> bool:
    """Whether the width of a single input is all that keeps the product from being aligned."""
    outputs, inputs = weight.shape
    return first.dim() == 2 and inputs % _ALIGNMENT != 0 and outputs % _ALIGNMENT == 0


def _suits_onednn(first: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or _ONEDNN_LINEAR is None:
        return False
    if not first.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return first.dim() == 2 and first.dtype == torch.float32 and _is_large(first, weight)


def _is_large(left: Tensor, right: Tensor) -> bool:
    return left.numel() * len(right) >= _LEAST_MULTIPLICATIONS


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right.T + bias."""
    linear = _ONEDNN_LINEAR if _ONEDNN_LINEAR and _is_large(left, right) else nn.functional.linear
    return linear(left, right, bias)


class _OneDnnLinear(torch.autograd.Function):
    """oneDNN's operator has no gradient of its own. Each product of the backward pass is another call of it."""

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
        _, bias_needs_grad, *parts_need_grad = context.needs_input_grad
        saved = context.saved_tensors
        parts = saved[: len(parts_need_grad)]
        weights = saved[len(parts_need_grad) :]
        transposed = grad.T.contiguous()
        # For some columns of a wider matrix, oneDNN has only its reference kernel, which is hundreds of times slower.
        weight_grad = torch.cat([_product(transposed, part.contiguous().T) for part in parts], 1)
        bias_grad = transposed.sum(1) if bias_needs_grad else None
        part_grads = [
            _product(grad, own.T) if needed else None for own, needed in zip(weights, parts_need_grad, strict=True)
        ]
        return weight_grad, bias_grad, *part_grads
