"""Patching torch and Triton, and undoing that."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tools.stand_in_cuda import graphs
from tools.stand_in_cuda.collectives import Collectives
from tools.stand_in_cuda.cuda_module import CudaFunctions
from tools.stand_in_cuda.functions import FunctionMode
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.kernels import kernel_patches
from tools.stand_in_cuda.memory import block_of, device_of, tensors_in
from tools.stand_in_cuda.operators import OperatorMode
from tools.stand_in_cuda.sanitizer import NO_STACKS
from tools.stand_in_cuda.settings import Settings
from tools.stand_in_cuda.streams import Event, Stream


@contextlib.contextmanager
def installed(settings: Settings) -> Iterator[Gpu]:
    """Afterwards device tensors are CPU tensors, except to the threads of the block that are still running."""
    gpu = Gpu(settings)
    patches: list[Any] = [
        mock.patch.object(Gpu, "installed", gpu, create=True),
        mock.patch("torch.cuda._sanitizer.traceback", NO_STACKS),
        _cuda_module(gpu),
        _record_stream(gpu),
        _new_threads(gpu),
        _backward(gpu),
        _grouping_by_device(),
        *_autocast(),
        *kernel_patches(gpu),
        *Collectives(gpu).patches(),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.callback(gpu.close)
        stack.enter_context(_modes(gpu))
        yield gpu


@contextlib.contextmanager
def _modes(gpu: Gpu) -> Iterator[None]:
    # `with` on a dispatch mode also sets global flags, which threads would restore in the wrong order.
    torch._C._push_on_torch_dispatch_stack(OperatorMode(gpu))
    try:
        with FunctionMode(gpu):
            yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _cuda_module(gpu: Gpu) -> Any:
    functions = CudaFunctions(gpu)
    return mock.patch.multiple(
        torch.cuda,
        Stream=Stream,
        Event=Event,
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.graph,
        graph_pool_handle=graphs.Pool,
        **{name: getattr(functions, name) for name in dir(functions) if not name.startswith("_")},
    )


def _record_stream(gpu: Gpu) -> Any:
    """torch's own would refuse the stand-in's stream before any mode sees the call."""

    def record_stream(tensor: Tensor, stream: Stream) -> None:
        block = block_of(tensor)
        if block is None or block.stream is None:
            raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")
        if gpu.settings.plant != "no_record_stream":
            block.recorded_streams.add(stream.id)

    return mock.patch.object(Tensor, "record_stream", record_stream)


def _new_threads(gpu: Gpu) -> Any:
    """Modes belong to a thread."""
    start = threading.Thread.start

    def start_with_modes(thread: threading.Thread) -> None:
        run = thread.run

        def run_with_modes() -> None:
            del thread.run
            with _modes(gpu):
                run()

        thread.run = run_with_modes  # type: ignore[method-assign]
        start(thread)

    return mock.patch.object(threading.Thread, "start", start_with_modes)


def _backward(gpu: Gpu) -> Any:
    """A function mode is off during a call that it handles, such as `backward`, but hooks in Python need it."""
    run_backward = torch.autograd._engine_run_backward

    def run_with_mode(*args: Any, **kwargs: Any) -> Any:
        with FunctionMode(gpu):
            return run_backward(*args, **kwargs)

    return mock.patch.object(torch.autograd, "_engine_run_backward", run_with_mode)


def _grouping_by_device() -> Any:
    """torch's optimizers learn their tensors' device from C++, and would move the rate to the CPU."""
    group = torch._C._group_tensors_by_device_and_dtype

    def group_with_devices(*args: Any) -> dict[Any, Any]:
        groups = {}
        for (device, dtype), members in group(*args).items():
            number = device_of(tensors_in(members)[0])
            groups[device if number is None else torch.device("cuda", number), dtype] = members
        return groups

    return mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_with_devices)


def _autocast() -> list[Any]:
    """The CPU's autocast serves for CUDA's. Their lists of operators differ a little."""
    initialise = torch.autocast.__init__

    def as_cpu(device_type: str) -> str:
        return "cpu" if device_type == "cuda" else device_type

    def initialise_for_cpu(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        initialise(self, as_cpu(device_type), *args, **kwargs)

    def asking_cpu(query: Callable[[str], Any]) -> Callable[..., Any]:
        return lambda device_type="cuda": query(as_cpu(device_type))

    return [
        mock.patch.object(torch.autocast, "__init__", initialise_for_cpu),
        mock.patch.object(torch, "is_autocast_enabled", asking_cpu(torch.is_autocast_enabled)),
        mock.patch.object(torch, "get_autocast_dtype", asking_cpu(torch.get_autocast_dtype)),
    ]
