"""A job's passes, and what runs beside what.

While pass N trains, the rows that it has evicted are written back on one thread. With prefetch, N+1 is prepared on
another, and on the CPU the next window of N on a third. The pull for N+1 waits for that write-back, and leaves out
the keys that are on the device. A key always has the same owner, so a worker waits only for its own write-backs.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.embeddings import Embeddings
from psgpu.native.threads import Pool, Threads
from psgpu.system.machine import memory_allowance
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing.deal import BatchShape
from psgpu.worker.feed.dealing.host_dealing import HostDealing
from psgpu.worker.feed.dealing.windows import Dealing, Window
from psgpu.worker.feed.preparation import Pass, Preparation, Prepared
from psgpu.worker.feed.reading.pass_cache import PassCache
from psgpu.worker.feed.reading.source import PassSource
from psgpu.worker.feed.rows.admission import Admission
from psgpu.worker.feed.rows.key_gate import KeyGate
from psgpu.worker.feed.rows.resident import ResidentRows
from psgpu.worker.feed.rows.write_back import WriteBack
from psgpu.worker.feed.watching.turns import Gap
from psgpu.worker.feed.watching.watch_source import WatchSource
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import Phase, Place

_MEMORY_PARTS = 8  # each cache may take one part of a worker's memory. The servers may need most of it
_GPU_PARTS = 3  # resident rows may take one part of what is free: growing the cache needs the other two
_POLL_SECONDS = 0.25


class Passes:
    def __init__(
        self,
        *,
        plan: JobPlan,
        rank: Rank,
        prefetch: bool,
        temporary_directory: str,
        embeddings: Embeddings,
        write_back: WriteBack,
        gate: KeyGate,
        groups: Groups,
        compute_threads: Threads,
        device: Device,
        timers: StageTimers,
        pause_asked: Callable[[], bool],
    ) -> None:
        """Without `prefetch`, the `compute_threads` make the CPU's windows, between the steps."""
        self._plan = plan
        self._prefetch = prefetch
        self._write_back = write_back
        self._gate = gate
        self._timers = timers
        self._workers = groups.workers
        self._pause_asked = pause_asked
        self.resident = ResidentRows(embeddings.layouts, device, write_back, keeps_addresses=plan.step.cuda_graph)

        self._preparing_thread = ThreadPoolExecutor(1, "prepare")
        self._preparing_pool = Pool(rank.readers, "prepare pool")
        self._dealing = self._new_dealing(embeddings, groups, device, None if prefetch else compute_threads)

        self._source = self._new_source(rank, temporary_directory, embeddings, groups, device)
        self._admission = Admission(embeddings, device, _resident_bytes(plan, rank, device), self._preparing_pool)
        self._preparation = Preparation(
            plan=plan,
            source=self._source,
            admission=self._admission,
            dealing=self._dealing,
            group=groups.feed,
            device=device,
            threads=self._preparing_pool,
            timers=timers,
        )

    def __iter__(self) -> Iterator[tuple[Pass, Iterator[Window]]]:
        """Yield each pass with its windows, once its rows are in `resident`.

        The workers make each window together, so all must take the same. If a pause is asked for while a pass is
        awaited, it ends early on all of them.
        """
        return (turn for turn in self.with_gaps() if not isinstance(turn, Gap))

    def with_gaps(self) -> Iterator[tuple[Pass, Iterator[Window]] | Gap]:
        """Likewise, and under --watch also the gaps between files. Nothing is prepared while a gap is handled."""
        schedule = self._plan.schedule
        place = self._plan.state.place
        coming = None
        while place:
            coming = coming or self._start_preparing(place)
            if not self._arrives_before_pause(coming):
                return
            if gap := self._gap_in(coming):
                coming = None
                yield gap
                continue
            current, windows = self._begin(coming)
            ends_phase = current.reading.ends_phase
            place = schedule.after(current.place, ends_phase)
            coming = None
            if schedule.ends_day(current.place, ends_phase) or self._gate.may_evict:  # the servers will change rows
                self._admission.forget()
            elif place and self._prefetch:
                coming = self._start_preparing(place)
            yield current, windows

    def note_checkpoint(self, passes: int) -> None:
        """Under --watch: one with that many passes is complete."""
        assert isinstance(self._source, WatchSource)
        self._source.note_checkpoint(passes)

    def close(self) -> None:
        self._source.close()
        self._preparing_thread.shutdown(wait=False, cancel_futures=True)
        self._preparing_pool.close()
        self._dealing.close()

    def _new_source(
        self, rank: Rank, temporary_directory: str, embeddings: Embeddings, groups: Groups, device: Device
    ) -> PassSource | WatchSource:
        plan = self._plan
        threads = self._preparing_pool
        numberings = embeddings.numberings()
        if plan.watch:
            return WatchSource(
                plan=plan, numberings=numberings, group=groups.feed, threads=threads, timers=self._timers
            )
        cache = PassCache(
            memory_bytes=_parsed_bytes(plan, rank),
            directory=Path(plan.cache.directory or temporary_directory),
            outlives_job=bool(plan.cache.directory),
            rank=rank,
            threads=threads,
        )
        return PassSource(
            plan=plan,
            numberings=numberings,
            cache=cache,
            group=groups.feed,
            device=device,
            threads=threads,
            timers=self._timers,
        )

    def _new_dealing(
        self, embeddings: Embeddings, groups: Groups, device: Device, between_steps: Threads | None
    ) -> Dealing:
        plan = self._plan
        shape = BatchShape(plan.data.batch_size, plan.local_size, plan.schema)
        if not embeddings.on_device:
            return HostDealing(
                shape=shape,
                embeddings=embeddings,
                groups=groups,
                most_readers=plan.topology.readers,
                preparing_threads=self._preparing_pool,
                between_steps=between_steps,
                timers=self._timers,
            )
        from psgpu.worker.feed.dealing.device_dealing import DeviceDealing  # Triton may not be installed

        return DeviceDealing(
            shape=shape,
            embeddings=embeddings,
            device=device,
            groups=groups,
            preparing_threads=self._preparing_pool,
            timers=self._timers,
        )

    def _start_preparing(self, place: Place) -> Future[Prepared | Gap]:
        return self._preparing_thread.submit(self._preparation.prepare, place, self._write_back.last_write)

    def _arrives_before_pause(self, coming: Future[Prepared | Gap]) -> bool:
        with self._timers.time("wait"):
            while True:
                is_here = bool(wait([coming], _POLL_SECONDS).done)
                if is_here:
                    coming.result()  # raises a failure at once
                everyone = self._workers.gather_integers([is_here, self._pause_asked()])
                if all(here for here, _ in everyone):
                    return True
                if any(asked for _, asked in everyone):
                    return False

    def _gap_in(self, coming: Future[Prepared | Gap]) -> Gap | None:
        gap = coming.result()
        if not isinstance(gap, Gap):
            return None
        if gap.amendment.new_day is not None:  # the servers may change rows
            self._admission.forget()
        return gap

    def _begin(self, coming: Future[Prepared | Gap]) -> tuple[Pass, Iterator[Window]]:
        """Afterwards only the windows refer to the pass's samples, so their memory is free once those are used up."""
        prepared = coming.result()
        assert isinstance(prepared, Prepared)
        with self._timers.time("build"):
            arrivals = prepared.take_arrivals()
            trains = prepared.summary.place.phase is Phase.TRAIN
            self.resident.begin_pass(arrivals, trains)
            if trains:
                self._gate.begin_training_pass(self.resident, [arrival.rows for arrival in arrivals])
        return prepared.summary, prepared.windows


def _parsed_bytes(plan: JobPlan, rank: Rank) -> int:
    return _part_of_memory(rank) if plan.cache.parsed_bytes is None else plan.cache.parsed_bytes


def _resident_bytes(plan: JobPlan, rank: Rank, device: Device) -> int:
    asked = plan.cache.resident_bytes
    if device.room is None:
        return _part_of_memory(rank) if asked is None else asked
    most = max(0, device.room // _GPU_PARTS)
    return most if asked is None else min(asked, most)


def _part_of_memory(rank: Rank) -> int:
    return memory_allowance() // (_MEMORY_PARTS * rank.workers_on_machine)
