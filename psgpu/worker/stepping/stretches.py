"""How a pass is divided into stretches of steps, between which the workers agree whether to go on.

Their lengths follow the clock, and have no bearing on any result.
"""

import enum
import time
from collections.abc import Callable

from psgpu.distributed.collectives import Group

_MOST_STEPS = 64  # at each multiple of this, the workers also tell each other whether one has seen a NaN
_SECONDS = 0.25  # that a stretch should take
_FINISHING_SECONDS = 2  # a pass that needs no longer is finished before a pause


class Verdict(enum.Enum):
    GO_ON = enum.auto()
    NOT_FINITE = enum.auto()
    PAUSE = enum.auto()


class Stretches:
    """All workers make the same calls, and get the same answers."""

    def __init__(self, group: Group, pause_asked: Callable[[], bool]) -> None:
        self.start = 0  # the stretch under way has the pass's steps from this one,
        self.stop = 0  # and up to this one
        self._group = group
        self._pause_asked = pause_asked
        self._length = 1
        self._steps_in_pass = 0
        self._began = 0.0
        self._noticed: tuple[float, int] | None = None  # the time and the step at which the pause was first seen

    def begin_pass(self, first_step: int, steps: int) -> None:
        self._steps_in_pass = steps
        self._begin(first_step)

    def next(self, saw_not_finite: bool) -> Verdict:
        """End a stretch that is not the pass's last, and begin another."""
        now = time.perf_counter()
        seconds_per_step = max(now - self._began, 1e-9) / (self.stop - self.start)
        is_too_long = self._cannot_finish(now)
        own = [saw_not_finite, is_too_long, 1 if self._noticed else int(_SECONDS / seconds_per_step)]
        not_finite, cannot_finish, lengths = zip(*self._group.gather_integers(own), strict=True)
        self._length = max(1, min(lengths))
        self._begin(self.stop)
        if any(not_finite) and self.start % _MOST_STEPS == 0:
            return Verdict.NOT_FINITE
        return Verdict.PAUSE if any(cannot_finish) else Verdict.GO_ON

    def _begin(self, step: int) -> None:
        next_multiple = (step // _MOST_STEPS + 1) * _MOST_STEPS
        self.start = step
        self.stop = min(step + self._length, next_multiple, self._steps_in_pass)
        self._began = time.perf_counter()

    def _cannot_finish(self, now: float) -> bool:
        """Whether a pause is asked for, and the pass is too long at the pace since then."""
        if self._noticed is None:
            if self._pause_asked():
                self._noticed = (now, self.stop)
            return False
        then, step = self._noticed
        seconds_per_step = (now - then) / (self.stop - step)
        return seconds_per_step * (self._steps_in_pass - step) > _FINISHING_SECONDS
