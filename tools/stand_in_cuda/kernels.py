"""Triton's launches, under its interpreter. What a kernel reads and writes is learnt from its loads and stores."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter

from tools.stand_in_cuda.faults import FaultKind
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import Region, StreamId, device_of, region_of, replace_each, tensors_in

_interpret = interpreter.InterpretedFunction.run


def kernel_patches(gpu: Gpu) -> list[Any]:
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            with gpu.entered():
                _launch(gpu, kernel, grid, args, kwargs)

    return [mock.patch.object(interpreter.InterpretedFunction, "run", run)]


def _launch(gpu: Gpu, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = kernel.fn.__name__
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    if gpu.settings.plant == "host_pointer":
        first = tensors_in(arguments)[0]
        arguments = replace_each(arguments, Tensor, lambda tensor: tensor.clone() if tensor is first else tensor)

    device = gpu.thread.device  # Triton launches on the current device, wherever the tensors are
    for parameter, value in arguments.items():
        for tensor in tensors_in(value):
            if device_of(tensor) is None:
                detail = f"Pointer argument {parameter} of {name} cannot be accessed from Triton (cpu tensor?)"
                raise gpu.faults.error(FaultKind.HOST_POINTER, detail, ValueError)
            if device_of(tensor) != device:
                detail = f"{name} is launched on cuda:{device}, and {parameter} is on cuda:{device_of(tensor)}"
                raise gpu.faults.error(FaultKind.MIXED_DEVICES, detail)
    programs = tuple(grid(arguments) if callable(grid) else grid)
    gpu.queue(gpu.current_stream(device), name, partial(_run, gpu, kernel), programs, arguments)


def _run(gpu: Gpu, kernel: Any, stream: StreamId, programs: tuple[int, ...], arguments: dict[str, Any]) -> None:
    name = kernel.fn.__name__
    if not gpu.settings.run_kernels:
        gpu.access(stream, name, reads=tensors_in(arguments), writes=[])
        return
    footprint = _Footprint(gpu, name, tensors_in(arguments))
    with _watching_memory(footprint.add):
        _interpret(kernel, grid=programs, warmup=False, **arguments)
    gpu.sanitizer.launch(stream, name, list(footprint.reads.values()), list(footprint.writes.values()))


class _Footprint:
    """For each tensor argument of a launch, the span of the bytes that were read, and of those written."""

    def __init__(self, gpu: Gpu, name: str, tensors: list[Tensor]) -> None:
        self.reads: dict[int, Region] = {}  # by the argument's address
        self.writes: dict[int, Region] = {}
        self._gpu = gpu
        self._name = name
        self._tensors = sorted(tensors, key=Tensor.data_ptr, reverse=True)

    def add(self, addresses: NDArray[np.uint64], item_bytes: int, writes: bool) -> None:
        spans = self.writes if writes else self.reads
        while addresses.size:  # one load may choose between several tensors
            lowest = int(addresses.min())
            tensor = self._argument_at(lowest, item_bytes)
            storage = tensor.untyped_storage()
            is_inside = addresses <= storage.data_ptr() + storage.nbytes() - item_bytes
            start = lowest - storage.data_ptr()
            stop = int(addresses[is_inside].max()) + item_bytes - storage.data_ptr()
            span = spans.get(tensor.data_ptr()) or Region(region_of(tensor).block, start, stop)
            spans[tensor.data_ptr()] = Region(span.block, min(span.start, start), max(span.stop, stop))
            addresses = addresses[~is_inside]

    def _argument_at(self, address: int, item_bytes: int) -> Tensor:
        """Return the argument that begins nearest below the address, among those whose storage holds it."""
        holders = []
        for tensor in self._tensors:
            storage = tensor.untyped_storage()
            if 0 <= address - storage.data_ptr() <= storage.nbytes() - item_bytes:
                holders.append(tensor)
        if not holders:
            detail = f"{self._name} uses an address outside of the storages of its arguments"
            raise self._gpu.faults.error(FaultKind.OUT_OF_BOUNDS, detail)
        return next((tensor for tensor in holders if tensor.data_ptr() <= address), holders[-1])


@contextlib.contextmanager
def _watching_memory(on_access: Callable[[NDArray[np.uint64], int, bool], None]) -> Iterator[None]:
    """Call `on_access(addresses, item_bytes, writes)` before the interpreter touches memory."""
    native = interpreter._interpreter

    def report(pointers: Any, mask: Any, values: Any, writes: bool) -> None:
        on_access(pointers[np.broadcast_to(mask, pointers.shape).astype(bool)], values.itemsize, writes)

    class Watched:
        def __getattr__(self, name: str) -> Any:
            return getattr(native, name)

        def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
            report(pointers, mask, np.dtype(dtype), writes=False)
            return native.load(pointers, mask, other, dtype)

        def store(self, pointers: Any, values: Any, mask: Any) -> Any:
            report(pointers, mask, values, writes=True)
            return native.store(pointers, values, mask)

        def atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, order: Any) -> Any:
            report(pointers, mask, values, writes=True)
            return native.atomic_rmw(operation, pointers, values, mask, order)

        def atomic_cas(self, pointers: Any, expected: Any, values: Any, order: Any) -> Any:
            report(pointers, True, values, writes=True)
            return native.atomic_cas(pointers, expected, values, order)

    with mock.patch.object(interpreter, "_interpreter", Watched()):
        yield
