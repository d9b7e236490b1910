"""The steps of a pass, made a window at a time. Those of a whole pass would take as much memory as its samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.plan import Planner
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing.deal import Batching, Dealer, LoneDealer, Order
from psgpu.worker.feed.dealing.steps import make_steps

_KEYS_PER_THREAD = 1 << 20  # in a window, whose steps take about 12 bytes a key
_MOST_BATCHES_PER_THREAD = 256  # small ones cost memory for their objects


class Window(NamedTuple):
    """Some consecutive steps of one worker."""

    first_step: int  # its number in the pass
    steps: list[Any]  # each Step, staged for the device
    samples: Samples  # with only the keys that are dumped
    order: Order  # into `samples`


def window_batches(keys_per_slice: float, threads: int) -> int:
    """Return how many batches make a window, if a worker's slice of one has that many keys."""
    return threads * max(1, min(_MOST_BATCHES_PER_THREAD, int(_KEYS_PER_THREAD / max(1, keys_per_slice))))


class WindowMaker:
    """Deals and plans the windows of one pass, for one caller at a time."""

    def __init__(
        self,
        *,
        batching: Batching,
        dealer: Dealer | LoneDealer,
        planners: Sequence[Planner],
        dense_dim: int,
        device: Device,
        timers: StageTimers,
    ) -> None:
        self.batching = batching
        self._dealer = dealer
        self._planners = planners
        self._dense_dim = dense_dim
        self._device = device
        self._timers = timers

    def make(self, window: int, group: Group, threads: Threads) -> Window:
        """Every worker of the group must call it."""
        batches = self.batching.batches_of(window)
        with self._timers.time("deal"):
            dealt = self._dealer.deal(window, group, threads)
        steps = make_steps(
            dealt,
            [self.batching.samples_in(batch) for batch in batches],
            self._planners,
            dense_dim=self._dense_dim,
            group=group,
            threads=threads,
            timers=self._timers,
        )
        with self._timers.time("deal"):
            staged = threads.map(self._device.stage, steps)
        return Window(batches.start, staged, dealt.samples, dealt.order)
