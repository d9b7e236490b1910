"""torch.distributed on device tensors. gloo does the work, also for a group that was asked to use NCCL."""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from tools.stand_in_cuda.faults import FaultKind
from tools.stand_in_cuda.gpu import Gpu, plain_torch
from tools.stand_in_cuda.memory import StreamId, device_of, region_of, tensors_in
from tools.stand_in_cuda.sanitizer import Moment

# For each function, whether it writes its first argument. It only reads the others.
_WRITES_FIRST = {
    "all_gather": True,
    "all_gather_into_tensor": True,
    "all_reduce": True,
    "all_to_all_single": True,
    "broadcast": True,
    "irecv": True,
    "isend": False,
    "recv": True,
    "reduce": True,
    "reduce_scatter_tensor": True,
    "send": False,
}
_POINT_TO_POINT = {"send", "recv", "isend", "irecv"}
_USED_BY_TORCH = ("new_group", "isend", "irecv")  # by its functions for several groups, and for batches of messages
_NCCL_INTEGERS = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}


class Collectives:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._nccl_backends: dict[Any, str] = {}  # by group, the backend that was asked for
        self._streams: dict[tuple[Any, int], StreamId] = {}  # by group and device, that of the asynchronous calls

    def patches(self) -> list[Any]:
        replacements: dict[str, Any] = {name: self._on_devices(getattr(dist, name)) for name in _WRITES_FIRST}
        replacements["init_process_group"] = self._on_gloo(dist.init_process_group)
        replacements["new_group"] = self._on_gloo(dist.new_group)
        replacements["get_backend"] = functools.partial(self._get_backend, dist.get_backend)
        return [
            mock.patch.multiple(dist, is_nccl_available=lambda: True, **replacements),
            mock.patch.multiple(dist.distributed_c10d, **{name: replacements[name] for name in _USED_BY_TORCH}),
        ]

    def _get_backend(self, get_backend: Callable[..., str], group: Any = None) -> str:
        return self._nccl_backend(group) or get_backend(group)

    def _nccl_backend(self, group: Any) -> str | None:
        return self._nccl_backends.get(group or dist.group.WORLD)

    def _on_gloo(self, make_group: Callable[..., Any]) -> Callable[..., Any]:
        def make(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(make_group).bind(*args, **kwargs).arguments
            backend = arguments.get("backend") or self._nccl_backend(None) or ""
            if "nccl" not in backend:
                return make_group(**arguments)
            group = make_group(**arguments | {"backend": "gloo", "device_id": None})
            self._nccl_backends[group or dist.group.WORLD] = backend
            return group

        return make

    def _on_devices(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            group = arguments.pop("group", None)
            on_device = any(device_of(tensor) is not None for tensor in tensors_in(arguments))
            is_nested = not torch._C._is_torch_function_enabled()  # within `plain_torch`, as when `send` calls `isend`
            if is_nested or not on_device:
                with plain_torch():
                    return function(*args, **kwargs)
            with self._gpu.entered():
                ended = self._queue(function.__name__, group, arguments)
            with self._gpu.stopwatch, plain_torch():  # without the lock, which a thread that a peer awaits may need
                result = function(*args, **kwargs)
            return result if ended is None else _Work(self._gpu, result, ended, tensors_in(arguments))

        return call

    def _queue(self, name: str, group: Any, arguments: dict[str, Any]) -> Moment | None:
        """Account for the call. If it is asynchronous, return the moment at which it ends."""
        gpu = self._gpu
        tensors = tensors_in(arguments)
        device = self._check(name, group, tensors)
        current = gpu.current_stream(device)
        if capture := gpu.capture_on(current):
            raise gpu.capture_error(capture, f"{name}, which the stand-in cannot record")
        if not self._nccl_backend(group):  # gloo takes the tensors through host memory
            gpu.count_sync(f"{name} by gloo", [current])

        stream = current
        is_asynchronous = arguments.get("async_op") or name in ("isend", "irecv")
        if is_asynchronous:
            if (group, device) not in self._streams:
                self._streams[group, device] = gpu.new_stream(device)
            stream = self._streams[group, device]
            gpu.sanitizer.stream_waits(stream, gpu.sanitizer.now(current))
            for tensor in tensors:  # the backend keeps them until it is done
                region_of(tensor).block.recorded_streams.add(stream)
        first_argument = next(iter(arguments.values()))
        writes = tensors_in(first_argument) if _WRITES_FIRST[name] else []
        gpu.queue(stream, name, lambda stream, _: gpu.access(stream, name, tensors, writes), arguments)
        return gpu.sanitizer.now(stream) if is_asynchronous else None

    def _check(self, name: str, group: Any, tensors: list[Tensor]) -> int:
        """Raise if the group's real backend would. Returns the tensors' device."""
        faults = self._gpu.faults
        device, *others = {device_of(tensor) for tensor in tensors}
        if others or device is None:
            raise faults.error(FaultKind.MIXED_DEVICES, f"the tensors of {name} are on different devices")
        if not self._nccl_backend(group):
            if name in _POINT_TO_POINT:
                raise faults.error(FaultKind.COLLECTIVE, f"gloo's {name} takes only host memory")
            return device
        for tensor in tensors:
            if not tensor.is_floating_point() and tensor.dtype not in _NCCL_INTEGERS:
                detail = f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}"
                raise faults.error(FaultKind.COLLECTIVE, detail, TypeError)
            if not tensor.is_contiguous():
                raise faults.error(FaultKind.COLLECTIVE, f"Tensors must be contiguous for {name}", ValueError)
        return device


class _Work:
    """The handle of an asynchronous call."""

    def __init__(self, gpu: Gpu, gloo_work: Any, ended: Moment, tensors: list[Tensor]) -> None:
        self._gpu = gpu
        self._gloo_work = gloo_work
        self._ended = ended
        self._device = device_of(tensors[0])

    def wait(self, *timeout: Any) -> bool:
        """It is the current stream that waits, as far as the sanitizer knows."""
        gpu = self._gpu
        with gpu.stopwatch, plain_torch():
            self._gloo_work.wait(*timeout)
        with gpu.entered():
            stream = gpu.current_stream(gpu.device_number(self._device))
            if capture := gpu.capture_on(stream):
                raise gpu.capture_error(capture, "a wait for a collective")
            gpu.stream_waits(stream, self._ended)
        return True
