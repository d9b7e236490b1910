"""A model's pipeline stages: what each takes, gives and owns, found by running them once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.worker.dense.capture import Capture


@dataclass(kw_only=True)
class Stage:
    run: Callable[..., Any]  # the first takes the batch; a later one the batch and the outputs of the one before
    input_shapes: list[torch.Size]  # for one micro-batch
    output_shapes: list[torch.Size]
    variables: set[str]  # the parameters and buffers that it owns
    dumped_modules: list[str]  # those that it runs


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    """A stage may return one tensor or several."""
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@torch.no_grad()
def split_model(model: nn.Module, count: int, trial: Batch, capture: Capture) -> list[Stage]:
    """Raise unless the model's stages compute what its `forward` does. This may change the model's buffers."""
    runs = _stage_functions(model, count)
    variables = model.state_dict(keep_vars=True) | dict(model.named_buffers())
    expected = model.eval()(trial)
    stages: list[Stage] = []
    owned: set[str] = set()
    inputs = trial.lookups()
    for run in runs:
        capture.forget_outputs()
        is_first = not stages
        outputs = as_tuple(run(trial) if is_first else run(trial.without_lookups(), *inputs))
        own = _variables_of(run, variables)
        if own & owned:
            raise InputError(f'--model: "{min(own & owned)}" is in two stages; each variable must be in one')
        owned |= own
        stage = Stage(
            run=run,
            input_shapes=[tensor.shape for tensor in inputs],
            output_shapes=[tensor.shape for tensor in outputs],
            variables=own,
            dumped_modules=capture.modules_that_ran(),
        )
        stages.append(stage)
        inputs = outputs

    if stages[-1].output_shapes != [expected.shape] or not torch.allclose(outputs[0], expected, rtol=1e-3, atol=1e-4):
        raise InputError(f"--model: its stages({count}), run in turn, do not give the logits that its forward gives")
    stages[0].variables |= variables.keys() - owned  # the first stage need not be a module, so it owns the rest
    for name in capture.modules:
        if not any(name in stage.dumped_modules for stage in stages):
            raise InputError(f'--dump-fields: submodule "{name}" does not run within one pipeline stage')
    return stages


def _stage_functions(model: nn.Module, count: int) -> list[Callable[..., Any]]:
    if not hasattr(model, "stages"):
        raise InputError(f"--pipeline-stages: {type(model).__name__} has no method stages(count)")
    runs = list(model.stages(count))  # type: ignore[operator]
    if len(runs) != count or not all(isinstance(run, nn.Module) for run in runs[1:]):
        raise InputError(
            f"--model: stages({count}) must return {count} callables, and all but the first must be modules"
        )
    return runs


def _variables_of(run: Callable[..., Any], variables: Mapping[str, Tensor]) -> set[str]:
    """Return the model's names of the parameters and buffers within a stage."""
    if not isinstance(run, nn.Module):
        return set()
    own = {id(tensor) for tensor in (*run.parameters(), *run.buffers())}
    return {name for name, tensor in variables.items() if id(tensor) in own}
