"""Every private name of torch and numba that psgpu uses, each with a fallback.

A private name may vanish in any release. They are used because the public way is slower, or because there is none.
With PSGPU_PRIVATE_APIS=0 in the environment, psgpu acts as if all had vanished. Importing this imports neither library.
"""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def _find(module: str, path: str) -> Any:
    """Return the attribute at a dotted path within a module, or None."""
    if os.environ.get("PSGPU_PRIVATE_APIS") == "0":
        return None
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def numba_options_without_reference_counts() -> dict[str, bool]:
    """Return the option that keeps numba from counting references to arrays, which costs atomic operations.

    Without it, kernels compute the same, more slowly.
    """
    return {"_nrt": False} if _find("numba.core.options", "DefaultOptions._nrt") else {}


def for_each_tensor(method: str) -> Callable[..., Any]:
    """Return a function that applies a method of Tensor to a list of tensors, on a GPU in one launch.

    A further argument is a list with an item for each tensor, or one value for all. The fallback is a loop.
    """

    def loop(tensors: Sequence[Any], *arguments: Any) -> list[Any]:
        results = []
        for i, tensor in enumerate(tensors):
            own = [argument[i] if isinstance(argument, list | tuple) else argument for argument in arguments]
            results.append(getattr(tensor, method)(*own))
        return results

    return _find("torch", f"_foreach_{method}") or loop


def onednn_linear() -> Callable[..., Any] | None:
    """Return oneDNN's `linear(input, weight, bias)` for plain tensors, or None: then torch's own has to do."""
    operator = _find("torch", "ops.mkldnn._linear_pointwise.default")
    if operator is None:
        return None

    def linear(input: Any, weight: Any, bias: Any) -> Any:
        return operator(input, weight, bias, "none", [], "")  # with no activation after it

    return linear


def let_compiler_trace_autograd() -> bool:
    """Let `torch.compile` put `torch.autograd.grad` into a graph. If it returns False, the graph breaks there."""
    if _find("torch._dynamo", "config.trace_autograd_ops") is None:
        return False
    _find("torch._dynamo", "config").trace_autograd_ops = True
    return True


def compiler_error() -> type[Exception]:
    """Return the class of the errors of `torch.compile`, or else its public base class."""
    error: type[Exception] = _find("torch._dynamo.exc", "TorchDynamoException") or RuntimeError
    return error


def mark_addresses_static(tensors: Iterable[Any]) -> None:
    """Let a CUDA graph change these tensors in place. Without that, the compiler runs such code outside of graphs."""
    mark = _find("torch._dynamo", "mark_static_address")
    if mark is not None:
        for tensor in tensors:
            mark(tensor)


def assert_on_device(condition: Any, message: str) -> None:
    """Check an invariant, a tensor of one bool, without waiting for the GPU. Without the name, it goes unchecked."""
    check = _find("torch", "_assert_async")
    if check is not None:
        check(condition, message)


def nccl_error_reader(process_group: Any) -> Callable[[], str] | None:
    """Return a function that gives the name of the first error that torch's watchdog has seen in a group, or "SUCCESS".

    It waits for nothing, and any thread may call it. Without it, the watchdog aborts the process after a timeout.
    """
    get_backend = _find("torch.distributed", "ProcessGroup._get_backend")
    if get_backend is None:
        return None
    try:
        backend = get_backend(process_group, _find("torch", "device")("cuda"))
        backend.get_error()
    except (AttributeError, RuntimeError):  # it is not NCCL
        return None
    return lambda: str(backend.get_error().name)


def profiler_options_for_all_threads() -> dict[str, Any]:
    """Return arguments of `torch.profiler.profile`. Without them, its trace shows the stepping thread alone."""
    config = _find("torch.profiler", "_ExperimentalConfig")
    return {"experimental_config": config(profile_all_threads=True)} if config else {}
