"""torch's Python functions that name or reveal a device. Below this mode, torch sees only the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tools.stand_in_cuda.faults import FaultKind
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import device_of, is_pinned, tensors_in

_DEVICE_ATTRIBUTES: dict[str, Callable[[int], Any]] = {
    "device": lambda number: torch.device("cuda", number),
    "is_cuda": lambda number: True,
    "is_cpu": lambda number: False,
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MAY_LEAVE_THE_HOST = {"to", "cuda", "pin_memory", "backward", "grad"}


class FunctionMode(TorchFunctionMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        with self._gpu.stopwatch:
            kwargs = dict(kwargs or {})
            if kwargs.get("device") is None and function in _device_constructors():
                kwargs["device"] = _default_device()
            tensors = tensors_in((args, kwargs))
            devices = [device for device in map(device_of, tensors) if device is not None]
            names_gpu = kwargs.get("device") is not None and _is_cuda(kwargs["device"])
            if devices or names_gpu or name in _MAY_LEAVE_THE_HOST or kwargs.get("pin_memory"):
                return self._call(function, name, args, kwargs, devices[0] if devices else None)
            uses_pinned = any(map(is_pinned, tensors))

        # The rest is the host's own work, whose time is not the stand-in's.
        if uses_pinned:
            return self._call_on_pinned(function, name, args, kwargs)
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    def _call_on_pinned(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "is_pinned":
            return True
        if name in ("numpy", "__array__", "tolist"):
            with self._gpu.entered():
                self._gpu.pinned_copies.check_access(args[0], name, writes=False)
        return function(*args, **kwargs)

    def _call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: int | None) -> Any:
        """`device` is that of the first device tensor among the arguments."""
        match name:
            case "to":
                return self._to(*args, **kwargs)
            case "cpu":
                return self._to(args[0], "cpu", **kwargs)
            case "cuda":
                return self._cuda(*args, **kwargs)
            case "type_as":
                return self._to(*args)
            case "pin_memory":
                return args[0] if is_pinned(args[0]) else self._pin(args[0].clone())
            case "get_device":
                return device
            case "tolist" | "__repr__":
                return function(self._to(args[0].detach(), "cpu"), **kwargs)
            case "numpy" if kwargs.get("force"):
                return self._to(args[0].detach(), "cpu").numpy()
            case "numpy" | "__array__":
                detail = f"can't convert cuda:{device} device type tensor to numpy"
                raise self._gpu.faults.error(FaultKind.NUMPY, detail, TypeError)
            case "_parse_to":  # it returns the device that it is given, for `Module.to`
                return function(*args, **kwargs)

        source_device = device
        if kwargs.get("device") is not None:
            if not _is_cuda(kwargs["device"]) and torch.device(kwargs["device"]).type != "cpu":
                with torch._C._DisableTorchDispatch():
                    return function(*args, **kwargs)
            device = self._number(kwargs["device"])
            kwargs["device"] = "cpu"
        pins = kwargs.pop("pin_memory", False)
        if name in _FROM_DATA:
            result = self._from_data(function, args, kwargs, device)
        elif device != source_device and (name.endswith("_like") or name.startswith("new_")):
            template = self._empty_like(args[0], args[0].dtype, device)
            with self._creating_on(device):
                result = function(template, *args[1:], **kwargs)
        else:
            with self._creating_on(device):
                result = function(*args, **kwargs)
        return self._pin(result) if pins else result

    def _from_data(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: int | None) -> Tensor:
        """Like CUDA, build the tensor where its data is, and then move it."""
        requires_grad = kwargs.pop("requires_grad", False)
        with self._creating_on(None):
            built = function(*args, **kwargs)
        moved = self._to(built, _as_device(device))
        return moved.requires_grad_() if requires_grad else moved

    def _cuda(self, tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        number = device_of(tensor) if device is None else device
        return self._to(tensor, _as_device(self._gpu.device_number(number)), non_blocking=non_blocking)

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (_as_device(device_of(args[0])), args[0].dtype, *args[1:])
        target, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        dtype = dtype or tensor.dtype
        if target is not None and target.type == "meta":
            with torch._C._DisableTorchDispatch():
                return tensor.to(target, dtype)
        device = device_of(tensor) if target is None else self._number(target)
        if device == device_of(tensor):
            return tensor.to(dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
        moved: Tensor = _Move.apply(tensor, self, dtype, device, non_blocking)
        return moved

    def copy_to(self, tensor: Tensor, dtype: torch.dtype, device: int | None, non_blocking: bool) -> Tensor:
        copy = self._empty_like(tensor, dtype, device)
        if device is None and non_blocking:
            self._pin(copy)
        return copy.copy_(tensor, non_blocking)

    def _empty_like(self, tensor: Tensor, dtype: torch.dtype, device: int | None) -> Tensor:
        with self._gpu.entered():
            empty = torch.empty_like(tensor, dtype=dtype)
            if device is not None:
                self._gpu.allocate(empty, self._gpu.current_stream(device))
        return empty

    def _pin(self, tensor: Tensor) -> Tensor:
        if device_of(tensor) is not None:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        with self._gpu.entered():
            self._gpu.allocate(tensor, stream=None)
        return tensor

    def _number(self, device: Any) -> int | None:
        return self._gpu.device_number(device) if _is_cuda(device) else None

    @contextlib.contextmanager
    def _creating_on(self, device: int | None) -> Iterator[None]:
        thread = self._gpu.thread
        outer = thread.factory_device
        thread.factory_device = device
        try:
            yield
        finally:
            thread.factory_device = outer


class _Move(torch.autograd.Function):
    """A copy to another device. torch's own would leave the gradient where it is."""

    @staticmethod
    def forward(
        context: Any, tensor: Tensor, mode: FunctionMode, dtype: torch.dtype, device: int | None, non_blocking: bool
    ) -> Tensor:
        context.source = (_as_device(device_of(tensor)), tensor.dtype)
        return mode.copy_to(tensor, dtype, device, non_blocking)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.to(*context.source), None, None, None, None


def _attribute(getter: Any, tensor: Tensor) -> Any:
    answer = _DEVICE_ATTRIBUTES.get(getattr(getter.__self__, "__name__", ""))
    if answer is not None and (device := device_of(tensor)) is not None:
        return answer(device)
    return getter(tensor)


def _default_device() -> torch.device | None:
    """Return that of `with torch.device(...)`. Its mode lies below this one, and would fill it in too late."""
    contexts = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else None


def _is_cuda(device: torch.device | str | int) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _as_device(number: int | None) -> torch.device:
    return torch.device("cpu") if number is None else torch.device("cuda", number)
