"""torch.compile, as the plan asks for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psgpu.errors import InputError
from psgpu.system import private_apis
from psgpu.worker.job_plan import StepPlan

_WARM_UP_STEPS = 3  # CUDA graphs are recorded by the third step


def compiled(function: Callable[..., Any], plan: StepPlan) -> Callable[..., Any]:
    traces_autograd = private_apis.let_compiler_trace_autograd()
    result: Callable[..., Any] = torch.compile(
        function,
        backend=plan.compile_backend,
        mode=None if plan.compile_mode == "default" else plan.compile_mode,
        dynamic=False,
        fullgraph=plan.compile == "complete-update" and traces_autograd,
    )
    return result


def warm_up(step: Callable[[], Any], changed: Sequence[Tensor], plan: StepPlan) -> None:
    """Take some steps, and then undo what they did to the `changed` tensors.

    So a model that cannot be compiled is refused before the job starts, and CUDA graphs are recorded before any other
    thread uses the GPU.
    """
    originals = [tensor.detach().clone() for tensor in changed]
    compile_errors: tuple[type[Exception], ...] = ()
    if plan.compile != "off":  # the compiler takes seconds to import
        compile_errors = (private_apis.compiler_error(),)
        private_apis.mark_addresses_static(changed)
    try:
        for _ in range(_WARM_UP_STEPS):
            step()
    except compile_errors as error:
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
        raise InputError(
            f"--compile {plan.compile}: the model cannot be compiled: {reason}. Try --compile off."
        ) from None
    with torch.no_grad():
        for tensor, original in zip(changed, originals, strict=True):
            tensor.copy_(original)
