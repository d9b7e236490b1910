"""Translations of torch's operators to ONNX, in place of those of the exporter that are wrong or clumsy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18 as op

OPSET = 18  # the oldest that torch writes without a conversion, so the most runtimes take it


def _squeeze_all(tensor: Any) -> Any:
    """The exporter's also drops the dimension of the rows, whenever there is just one."""
    return _without_ones(tensor, range(len(tensor.shape)))


def _squeeze(tensor: Any, dim: int) -> Any:
    """torch leaves a dimension alone whose size is not 1. The exporter's Squeeze fails on it."""
    return _without_ones(tensor, [dim] if len(tensor.shape) else [])


def _without_ones(tensor: Any, axes: Sequence[int]) -> Any:
    ones = [axis for axis in axes if tensor.shape[axis] == 1]
    return op.Squeeze(tensor, _axes(ones)) if ones else op.Identity(tensor)


def _at_least_1d(tensors: Any) -> list[Any]:
    """torch.column_stack calls it. The exporter's is a loop over a sequence, which few runtimes have."""
    return [op.Identity(tensor) if len(tensor.shape) else op.Unsqueeze(tensor, _axes([0])) for tensor in tensors]


def _axes(axes: list[int]) -> Any:
    return op.Constant(value_ints=axes)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.squeeze.default: _squeeze_all,
    torch.ops.aten.squeeze.dim: _squeeze,
    torch.ops.aten.atleast_1d.Sequence: _at_least_1d,
}
