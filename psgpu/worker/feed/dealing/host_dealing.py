"""Dealing and planning on the host, a window at a time. A whole pass's steps would double its memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.ownership import Ownership
from psgpu.native.threads import Pool, Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing.deal import Batching, BatchShape, Places, make_dealer
from psgpu.worker.feed.dealing.steps import make_steps
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.reading.parsed import Share

_KEYS_PER_THREAD = 1 << 20  # in a window, whose steps take about 12 bytes a key
_MOST_BATCHES_PER_THREAD = 256  # small ones cost memory for their objects

_MakeWindow = Callable[[int, Group, Threads], Window]


class HostDealing:
    """The first window is made with its pass, and the others ahead on threads of their own or between steps."""

    def __init__(
        self,
        *,
        shape: BatchShape,
        embeddings: Embeddings,
        groups: Groups,
        most_readers: int,
        preparing_threads: Threads,
        between_steps: Threads | None,
        timers: StageTimers,
    ) -> None:
        """If there are threads `between_steps`, they make the later windows. All workers agree on `most_readers`."""
        self._shape = shape
        self._embeddings = embeddings
        self._groups = groups
        self._most_readers = most_readers
        self._preparing_threads = preparing_threads
        self._between_steps = between_steps
        self._timers = timers
        self._window_thread = ThreadPoolExecutor(1, "plan")
        self._window_pool = Pool(preparing_threads.count, "plan pool")

    def prepare(
        self,
        share: Share,
        places: Places,
        ownerships: Sequence[Ownership],
        cache_rows: Sequence[Tensor],
        *,
        with_samples: bool,
        first_step: int = 0,
    ) -> Iterator[Window]:
        batching = self._batching(share, len(places))
        with self._timers.time("deal"):
            dealer = make_dealer(share, places, batching, ownerships, self._groups.feed)
        planners = self._embeddings.host_planners(ownerships, cache_rows)

        def make(window: int, group: Group, threads: Threads) -> Window:
            batches = batching.batches_of(window)
            with self._timers.time("deal"):
                dealt = dealer.deal(window, group, threads)
            steps = make_steps(
                dealt,
                [batching.samples_in(batch) for batch in batches],
                planners,
                schema=self._shape.schema,
                group=group,
                threads=threads,
                timers=self._timers,
            )
            skipped = max(0, first_step - batches.start)
            # An iterator lets go of its list at the end, so that the next window can have the memory.
            return Window(batches.start + skipped, iter(steps[skipped:]), dealt.samples, dealt.order[skipped:])

        first = first_step // batching.window_batches
        later = range(first + 1, batching.windows)
        return self._windows(make, later, make(first, self._groups.feed, self._preparing_threads))

    def close(self) -> None:
        self._window_thread.shutdown(wait=False, cancel_futures=True)
        self._window_pool.close()

    def _batching(self, share: Share, samples: int) -> Batching:
        all_keys = sum(keys for (keys,) in self._groups.feed.gather_integers([share.occurrences]))
        values_per_sample = all_keys / samples + share.samples.values.shape[1]
        values_per_sample += sum(sequence.length for sequence in self._shape.schema.sequences)
        values_per_slice = max(1, values_per_sample * self._shape.local_size)
        batches_per_thread = max(1, min(_MOST_BATCHES_PER_THREAD, int(_KEYS_PER_THREAD / values_per_slice)))
        return Batching(
            samples=samples,
            batch_size=self._shape.batch_size,
            local_size=self._shape.local_size,
            window_batches=self._most_readers * batches_per_thread,
        )

    def _windows(self, make: _MakeWindow, later: range, window: Window) -> Iterator[Window]:
        group = self._groups.planning
        for following in later:
            if self._between_steps:
                yield window
                with self._timers.time("wait"):
                    window = make(following, group, self._between_steps)
            else:
                coming = self._window_thread.submit(make, following, group, self._window_pool)
                yield window
                with self._timers.time("wait"):
                    window = coming.result()
        yield window
