"""torch's operators on device tensors. A dispatch mode sees them all, also those of a backward pass."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tools.stand_in_cuda import schemas
from tools.stand_in_cuda.copies import copy_across
from tools.stand_in_cuda.faults import FaultKind
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import StreamId, block_of, device_of, fill_bytes, is_pinned, replace_each, tensors_in

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class OperatorMode(TorchDispatchMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            kwargs = kwargs or {}
            if schemas.touches_no_data(operator):
                return operator(*args, **kwargs)
            inputs = tensors_in((args, kwargs))
            devices = {device_of(tensor) for tensor in inputs} if inputs else {self._gpu.thread.factory_device}
            if devices == {None}:
                self._check_pinned(operator, args, kwargs)
                return operator(*args, **kwargs)
            with self._gpu.entered():
                return self._on_device(operator, args, kwargs, devices)

    def _check_pinned(self, operator: OpOverload, args: Arguments, kwargs: Keywords) -> None:
        if schemas.only_allocates(operator):
            return
        with self._gpu.entered():
            for tensor in filter(is_pinned, tensors_in((args, kwargs))):
                writes = any(tensor is written for written in schemas.written_tensors(operator, args, kwargs))
                self._gpu.pinned_copies.check_access(tensor, schemas.name_of(operator), writes)

    def _on_device(self, operator: OpOverload, args: Arguments, kwargs: Keywords, devices: set[int | None]) -> Any:
        gpu = self._gpu
        name = schemas.name_of(operator)
        if name in ("copy_", "_foreach_copy_") and None in devices:
            return self._copy_each(name, *args, **kwargs)
        stream = gpu.current_stream(self._only_device(operator, args, kwargs, devices))

        if schemas.only_allocates(operator):
            result = operator(*args, **kwargs)
            self._allocate_garbage(result, stream)
            return result
        if schemas.waits_midway(operator, args, kwargs):
            gpu.host_waits_for(stream, name)
        if schemas.returns_to_host(operator):
            gpu.count_sync("item" if name == "_local_scalar_dense" else name, [stream])
            result = gpu.queue(stream, str(operator), partial(self._run, operator), args, kwargs)
            gpu.host_learns(gpu.sanitizer.now(stream))
            return result
        if gpu.capture_on(stream) is None:
            return gpu.queue(stream, str(operator), partial(self._run, operator), args, kwargs)

        result = _result_without_running(operator, args, kwargs)
        fresh = [tensor for tensor in tensors_in(result) if block_of(tensor) is None]
        for tensor in fresh:
            self._allocate_garbage(tensor, stream)
        gpu.queue(stream, str(operator), partial(self._run, operator), args, kwargs, fresh)
        return result

    def _copy_each(self, name: str, targets: Any, sources: Any, non_blocking: bool = False) -> Any:
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
            if (device_of(target) is None) == (device_of(source) is None):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, (), (target, source))
            else:
                copy_across(self._gpu, target, source, non_blocking)
        return targets if name == "copy_" else None

    def _only_device(self, operator: OpOverload, args: Arguments, kwargs: Keywords, devices: set[int | None]) -> int:
        """Raise unless all tensors are on one device, apart from those that CUDA takes from the host."""
        gpus = [device for device in devices if device is not None]
        misplaced = []
        if None in devices:
            checked = (args[0], args[2:]) if schemas.takes_host_indices(operator) else (args, kwargs)
            must_be_on_device = [tensor for tensor in tensors_in(checked) if tensor.dim() > 0]
            must_be_on_device += schemas.written_tensors(operator, args, kwargs)
            misplaced = [tensor for tensor in must_be_on_device if device_of(tensor) is None]
        if misplaced or len(gpus) > 1:
            found = " and ".join(sorted("cpu" if device is None else f"cuda:{device}" for device in devices))
            detail = f"Expected all tensors to be on the same device, but {operator} got {found}"
            raise self._gpu.faults.error(FaultKind.MIXED_DEVICES, detail)
        return gpus[0]

    def _allocate_garbage(self, tensor: Tensor, stream: StreamId) -> None:
        self._gpu.fill_with_garbage(tensor.untyped_storage())
        self._gpu.allocate(tensor, stream)

    def _run(
        self,
        operator: OpOverload,
        stream: StreamId,
        args: Arguments,
        kwargs: Keywords,
        captured_results: list[Tensor] | None = None,
    ) -> Any:
        """In a replay, the results go into the tensors that the capture has returned."""
        gpu = self._gpu
        with _drawing_from(gpu.generators[stream.device]) if schemas.is_random(operator) else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        results = [tensor for tensor in tensors_in(result) if block_of(tensor) is None]
        if captured_results is None:
            for tensor in results:
                gpu.allocate(tensor, stream)
        else:
            for captured, tensor in zip(captured_results, results, strict=True):
                captured.copy_(tensor)
            results = captured_results
        reads = [tensor for tensor in tensors_in((args, kwargs)) if device_of(tensor) is not None]
        name = schemas.name_of(operator)
        if name.endswith("_like") or name.startswith("new_"):  # these take only a shape and a dtype
            reads = []
        gpu.access(stream, name, reads, writes=[*schemas.written_tensors(operator, args, kwargs), *results])
        return result


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Not every random operator takes a generator, so the default one borrows this one's state."""
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def _result_without_running(operator: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """Return what the operator would, with any values, and leave its arguments alone.

    The arguments may hold garbage, so it is tried on zeros, which are valid indices. Meta tensors come second, for
    the likes of a division by zero: some of their results are laid out as on CUDA, and replays run on the CPU.
    """
    try:
        return _result_on_dummies(operator, args, kwargs, "cpu")
    except (RuntimeError, IndexError):
        return _result_on_dummies(operator, args, kwargs, "meta")


def _result_on_dummies(operator: OpOverload, args: Arguments, kwargs: Keywords, device: str) -> Any:
    originals: dict[int, Tensor] = {}  # by the id of the dummy

    def make_dummy(tensor: Tensor) -> Tensor:
        dummy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if device == "cpu":
            fill_bytes(dummy.untyped_storage(), 0)
        originals[id(dummy)] = tensor
        return dummy

    def make_real(tensor: Tensor) -> Tensor:
        original = originals.get(id(tensor))
        if original is None:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        return original if original.shape == tensor.shape else original.resize_(tensor.shape)  # as `out=` does

    dummy_args, dummy_kwargs = replace_each((args, kwargs), Tensor, make_dummy)
    with _drawing_from(torch.Generator()):
        return replace_each(operator(*dummy_args, **dummy_kwargs), Tensor, make_real)
