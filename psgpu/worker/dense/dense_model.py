"""A worker's whole dense model, whether it lies in one process or in a pipeline of them.

The first stage runs the worker's loop. It sends commands to the later stages, which do nothing but carry them out.
"""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from psgpu.checkpoint.manifest import ROOT_SCOPE
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.models.data_norm import DataNorm
from psgpu.worker.dense.local_model import LocalModel, on_host
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place

_STATISTICS_PREFIX = "metrics/"


@dataclass(frozen=True)
class _BeginPass:
    place: Place


@dataclass(frozen=True)
class _TakeSteps:
    phase: Phase
    count: int


@dataclass(frozen=True)
class _InterruptPass:
    pass


@dataclass(frozen=True)
class _ContinuePass:
    states: list[dict[str, Tensor]]


@dataclass(frozen=True)
class _EndPass:
    trained: bool


@dataclass(frozen=True)
class _GiveVariables:
    pass


@dataclass(frozen=True)
class _GiveOptimizerState:
    pass


@dataclass(frozen=True)
class _Dismiss:
    pass


_Command = _BeginPass | _InterruptPass | _ContinuePass | _EndPass | _GiveVariables | _GiveOptimizerState


class DenseModel:
    def __init__(self, plan: JobPlan, device: Device, groups: Groups) -> None:
        """Build and load this process's part, and raise if something is wrong with it."""
        self._commands = groups.commands
        checkpoint = plan.start.source_of("dense")
        stored = safetensors.torch.load(checkpoint.read(ROOT_SCOPE)) if checkpoint else None
        self.local = LocalModel(plan, device, groups, stored)
        self.norm = DataNorm(plan.schema, device.torch, groups.workers) if plan.model.data_norm else None
        self.training_statistics: dict[str, Tensor] = {}  # of the newest finished epoch
        if stored and self.norm:
            self.norm.load(stored)
        if stored and plan.start.resumes:
            for name, value in stored.items():
                if name.startswith(_STATISTICS_PREFIX):
                    self.training_statistics[name.removeprefix(_STATISTICS_PREFIX)] = value
        device.measure_room(plan.topology.gpu_share)

    def begin_pass(self, place: Place) -> None:
        self._on_all_stages(_BeginPass(place))

    def announce_steps(self, phase: Phase, count: int) -> None:
        """Have the later stages take that many steps with this one."""
        self._commands.broadcast_object(_TakeSteps(phase, count))

    def interrupt_pass(self) -> tuple[dict[str, Tensor], str | None]:
        """Return what `continue_pass` needs, and like `end_pass` the name of a parameter that is not finite."""
        states, parameters = zip(*self._on_all_stages(_InterruptPass()), strict=True)
        return {name: value for state in states for name, value in state.items()}, next(filter(None, parameters), None)

    def continue_pass(self, states: list[dict[str, Tensor]]) -> None:
        """After `begin_pass`. `states` are those of the interrupted workers whose work this one takes over."""
        self._on_all_stages(_ContinuePass(states))

    def end_pass(self, trained: bool) -> str | None:
        """Merge the root scope. Returns the name of a parameter that is not finite, if there is one."""
        return next(filter(None, self._on_all_stages(_EndPass(trained))), None)

    def variables(self) -> dict[str, Tensor]:
        """Return the root scope, on the host."""
        variables = {_STATISTICS_PREFIX + name: value for name, value in self.training_statistics.items()}
        if self.norm:
            variables |= self.norm.variables()
        return on_host(variables) | self._gather(_GiveVariables())

    def optimizer_state(self) -> dict[str, Tensor]:
        return self._gather(_GiveOptimizerState())

    def dismiss_later_stages(self) -> None:
        self._commands.broadcast_object(_Dismiss())

    def follow_first_stage(self) -> None:
        """On a later stage: carry out commands, and take the steps of each pass, until dismissed."""
        padding = self.local.padding()
        while True:
            command = self._commands.broadcast_object(None)
            if isinstance(command, _Dismiss):
                return
            if isinstance(command, _TakeSteps):
                for _ in range(command.count):
                    if command.phase is Phase.TRAIN:
                        self.local.step.train(padding, share=padding.weight)
                    else:
                        self.local.step.predict(padding)
            else:
                self._commands.gather_objects(self._carry_out(command))

    def _gather(self, command: _Command) -> dict[str, Tensor]:
        return {name: value for named in self._on_all_stages(command) for name, value in named.items()}

    def _on_all_stages(self, command: _Command) -> list[Any]:
        """Return each stage's answer."""
        self._commands.broadcast_object(command)
        return self._commands.gather_objects(self._carry_out(command))

    def _carry_out(self, command: _Command) -> Any:
        match command:
            case _BeginPass(place):
                return self.local.begin_pass(place)
            case _InterruptPass():
                return on_host(self.local.pass_state.tensors()), self.local.not_finite_parameter()
            case _ContinuePass(states):
                return self.local.pass_state.restore(states)
            case _EndPass(trained):
                return self.local.end_pass(trained)
            case _GiveVariables():
                return self.local.variables()
            case _GiveOptimizerState():
                return self.local.optimizer_state()
