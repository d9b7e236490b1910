"""Taking a worker's steps by replaying a CUDA graph, which holds all from dealing the batch to the statistics.

A graph is bound to its tensors. It serves pass after pass, and is made again only when one of those has had to grow.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.distributed.graphs import Recording
from psgpu.embedding.backend import Cache
from psgpu.errors import InputError, JobError
from psgpu.system.timers import StageTimers
from psgpu.table.layout import Layout
from psgpu.worker.feed.dealing.device_steps import DeviceSteps
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.job_state import Phase
from psgpu.worker.record.outcome import Outcome
from psgpu.worker.record.statistics import Statistics
from psgpu.worker.stepping.replay_check import ReplayCheck
from psgpu.worker.stepping.stepper import Stepper

_ADVICE = "Run it without --cuda-graph."


class GraphStepper:
    """It stands in for a `Stepper`, and also counts each step in the statistics. All workers make the same calls."""

    def __init__(
        self,
        *,
        eager: Stepper,
        layouts: Sequence[Layout],
        statistics: Statistics,
        group: Group,
        needs_samples: Callable[[Phase], bool],
        timers: StageTimers,
    ) -> None:
        """Unless the phase `needs_samples`, an outcome is valid only until the next step."""
        self._eager = eager
        self._layouts = layouts
        self._statistics = statistics
        self._group = group
        self._needs_samples = needs_samples
        self._timers = timers
        self._recordings: dict[bool, Recording[Outcome]] = {}  # by whether it trains
        self._steps_version = 0  # these two say what the recordings are bound to
        self._cached_rows: list[weakref.ref[Tensor]] = []

    def run(self, steps: Iterable[Step], caches: Sequence[Cache], phase: Phase) -> Iterator[Outcome]:
        assert isinstance(steps, DeviceSteps)
        trains = phase is Phase.TRAIN
        copies_outcomes = self._needs_samples(phase)
        self._drop_outdated_recordings(steps, caches)
        for _ in range(len(steps)):
            if trains in self._recordings:
                with self._timers.time("dense"):
                    outcome = self._recordings[trains].replay()
            else:
                outcome = self._record_and_check(steps, caches, trains)
            if copies_outcomes:
                captured = [tensor.clone() for tensor in outcome.captured]
                outcome = outcome._replace(logits=outcome.logits.clone(), captured=captured)
            yield outcome

    def _drop_outdated_recordings(self, steps: DeviceSteps, caches: Sequence[Cache]) -> None:
        """Checking a new one takes collectives, so all workers record if any has to."""
        same_caches = [id(rows()) for rows in self._cached_rows] == [id(cache.rows) for cache in caches]
        is_current = same_caches and steps.version == self._steps_version
        if not all(own for (own,) in self._group.gather_integers([is_current])):
            self._recordings.clear()
        self._steps_version = steps.version
        self._cached_rows = [weakref.ref(cache.rows) for cache in caches]

    def _take(self, step: Step, caches: Sequence[Cache], trains: bool) -> Outcome:
        outcome = self._eager.take(step, caches, trains)
        self._statistics.add([outcome], trains)
        if not trains:
            self._eager.trainer.watch.check_predictions([outcome])
        return outcome

    def _record_and_check(self, steps: DeviceSteps, caches: Sequence[Cache], trains: bool) -> Outcome:
        """Take the next step eagerly, undo it, and take it again as the first replay of a new recording.

        The eager step also loads every kernel and library, which cannot be done while capturing.
        """
        changed = self._eager.trainer.changed_tensors().with_others(self._statistics.variables().values())
        step = steps.next_step()
        steps.cursor -= 1
        check = ReplayCheck(changed, caches, self._layouts, step)
        random_state = torch.cuda.get_rng_state()
        check.undo(self._outputs(self._take(step, caches, trains)))
        torch.cuda.set_rng_state(random_state)
        self._check_buffers_stay(changed.buffers)

        recording = self._record(steps, caches, trains)
        outcome = recording.replay()
        if name := check.disagreement(self._outputs(outcome)):
            raise InputError(
                f"--cuda-graph: the first replay and the eager step disagree in {name}. A replay runs none of the "
                f"model's Python code, so forward must depend on tensors alone. {_ADVICE}"
            )
        self._recordings[trains] = recording
        self._timers.count("graphs", 1)
        return outcome

    def _outputs(self, outcome: Outcome) -> dict[str, Tensor]:
        """Leave out the dumped parameters, which follow the modules' outputs: they are checked with all others."""
        dumped = zip(self._eager.capture.modules, outcome.captured, strict=False)
        return {"the logits": outcome.logits} | {f'the output of "{name}"': output for name, output in dumped}

    def _record(self, steps: DeviceSteps, caches: Sequence[Cache], trains: bool) -> Recording[Outcome]:
        try:
            return Recording(lambda: self._take(steps.next_step(), caches, trains))
        except (JobError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"--cuda-graph: the step cannot be captured ({reason}). The model must not read a tensor's values on "
                f"the host, nor bring data from there. {_ADVICE}"
            ) from error

    def _check_buffers_stay(self, before: Mapping[str, Tensor]) -> None:
        for name, buffer in self._eager.trainer.changed_tensors().buffers.items():
            if buffer is not before.get(name):
                raise InputError(
                    f'--cuda-graph: the model replaces its "{name}" by a new tensor, which a graph cannot follow. '
                    "Change it in place, or run without --cuda-graph."
                )
