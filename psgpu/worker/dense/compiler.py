"""torch.compile, as the options ask for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from psgpu.config.job import JobConfig
from psgpu.errors import InputError

if TYPE_CHECKING:
    from psgpu.worker.dense.dense_step import DenseStep


def compiled(function: Callable[..., Any], config: JobConfig) -> Callable[..., Any]:
    import torch._dynamo  # it takes seconds

    torch._dynamo.config.trace_autograd_ops = True
    mode = None if config.compile_mode == "default" else config.compile_mode
    result: Callable[..., Any] = torch.compile(
        function,
        backend=config.compile_backend or "inductor",
        mode=mode,
        dynamic=False,
        fullgraph=config.compile == "complete-update",
    )
    return result


def warm_up(dense: "DenseStep", step: Callable[[], Any], config: JobConfig) -> None:
    """Run steps and undo them, so that a model that cannot be compiled is refused before the job starts.

    CUDA graphs are recorded by the third step, and so before any other thread uses the GPU.
    """
    kept = dense.kept()
    before = [tensor.detach().clone() for tensor in kept]
    errors: tuple[type[Exception], ...] = ()
    if config.compile != "off":
        errors = (torch._dynamo.exc.TorchDynamoException,)
        for tensor in kept:  # a CUDA graph may change these in place
            torch._dynamo.mark_static_address(tensor)
    try:
        for _ in range(3):
            step()
    except errors as error:
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
        raise InputError(
            f"--compile {config.compile}: the model cannot be compiled: {reason}. Try --compile off."
        ) from None
    with torch.no_grad():
        for tensor, old in zip(kept, before, strict=True):
            tensor.copy_(old)
