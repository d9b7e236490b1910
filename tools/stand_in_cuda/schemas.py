"""What an operator's schema, and CUDA's way of running it, say about a call."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from tools.stand_in_cuda.memory import device_of, tensors_in

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "is_same_size"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_INDEXED_WRITES = {"index_put", "index_put_", "_index_put_impl_"}
_FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_DATA_DEPENDENT = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "nonzero", "masked_select"}


@functools.cache
def name_of(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__


@functools.cache
def touches_no_data(operator: OpOverload) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) in _UNDECLARED_VIEWS


def only_allocates(operator: OpOverload) -> bool:
    return name_of(operator) in _ALLOCATIONS


@functools.cache
def is_random(operator: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@functools.cache
def returns_to_host(operator: OpOverload) -> bool:
    """Whether the result is a Python value that depends on the data, like that of `item`."""
    return torch.Tag.data_dependent_output in operator.tags


def takes_host_indices(operator: OpOverload) -> bool:
    return name_of(operator) == "index" or name_of(operator) in _INDEXED_WRITES


def written_tensors(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    for position, name in _written_arguments(operator):
        written += tensors_in(args[position] if position < len(args) else kwargs.get(name))
    if name_of(operator) == "native_batch_norm":  # its schema does not say that it updates the running statistics
        *_, running_mean, running_var, training = args[:6]
        written += tensors_in([running_mean, running_var]) if training else []
    return written


@functools.cache
def _written_arguments(operator: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(position, own.name) for position, own in arguments if own.alias_info and own.alias_info.is_write]


def waits_midway(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether CUDA's implementation makes the host wait before it launches its last kernel."""
    name = name_of(operator)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in _FILLS:  # a value that is given as a tensor is read with `item`
        return isinstance(args[-1], Tensor) and device_of(args[-1]) is not None
    if not takes_host_indices(operator):
        return name in _DATA_DEPENDENT or torch.Tag.dynamic_output_shape in operator.tags

    indices = tensors_in(args[1])
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    has_host_index = any(device_of(index) is None for index in indices)
    has_host_value = name in _INDEXED_WRITES and device_of(args[2]) is None
    accumulates = len(args) > 3 and args[3]
    becomes_masked_fill = has_mask and has_host_value and len(indices) == 1 and not accumulates
    return has_host_index or (not becomes_masked_fill and (has_mask or has_host_value))
