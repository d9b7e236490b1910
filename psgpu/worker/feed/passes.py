"""A job's passes, each read, dealt, planned and pulled while the one before it trains.

While pass N trains, N-1 is written back on one thread and N+1 is prepared on another. The pull for N+1
waits for that write-back, and leaves out the keys of N, whose final rows are carried over on the device.
A key always has the same owner, so a worker waits only for its own write-backs.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, check_room
from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.plan import Plan
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.system.timers import StageTimers
from psgpu.table.layout import WORD_BYTES, Keys
from psgpu.worker.feed import deal
from psgpu.worker.feed.cutter import Cutter, Piece
from psgpu.worker.feed.steps import make_steps
from psgpu.worker.feed.write_back import WriteBack
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place, Position


@dataclass(kw_only=True)
class Pass:
    """One worker's part of a pass, ready to be stepped through."""

    place: Place
    ends_phase: bool
    next_position: Position  # where the following pass begins
    fraction: float  # of the phase's bytes, at its end
    bad_lines: int  # in the phase so far
    steps: list[Any]  # each Step, staged for the device
    rows: list[Any]  # each table's PulledRows, staged likewise
    keys: list[Keys]  # of those rows
    stored_keys: int  # how many of them the servers had, where the plan counts that; else 0
    samples: Samples  # with only the keys that are dumped
    order: deal.Order  # into `samples`

    def caches(self, device: Device, carried_from: Sequence[Cache]) -> list[Cache]:
        """Put the rows on the device. `carried_from` are the previous pass's caches, if there was one."""
        previous: Sequence[Cache | None] = carried_from or [None] * len(self.rows)
        return [rows.to_cache(before) for rows, before in zip(device.upload(self.rows), previous, strict=True)]

    def release(self) -> None:
        """Free the plans now: the loop still refers to this pass while it waits for the next."""
        self.steps.clear()
        self.rows.clear()


class Passes:
    def __init__(
        self,
        *,
        plan: JobPlan,
        readers: int,
        prefetch: bool,
        embeddings: Embeddings,
        write_back: WriteBack,
        group: Group,
        device: Device,
        timers: StageTimers,
    ) -> None:
        """`group` is for this object's thread alone."""
        self._plan = plan
        self._data = plan.data
        self._readers = readers
        self._prefetch = prefetch
        self._embeddings = embeddings
        self._write_back = write_back
        self._group = group
        self._device = device
        self._timers = timers
        self.parser = plan.data.format.parser(plan.data.columns, plan.data.max_bad_lines)
        self._no_samples = self.parser.empty()
        self._planners = embeddings.planners(readers, timers)
        self._dumped_slots = [plan.data.columns.keys.index(name) for name in plan.dumped_slots]
        self._thread = ThreadPoolExecutor(1, "prepare")
        self._cutter: Cutter | None = None
        self._previous_keys: Sequence[KeyIndex] = ()  # those whose rows carry over

    def __iter__(self) -> Iterator[Pass]:
        """The write-back of a training pass must be started before the next pass is asked for."""
        schedule = self._plan.schedule
        place = self._plan.state.place
        coming = None
        while place:
            with self._timers.time("wait"):
                current = (coming or self._start_preparing(place)).result()
            place = schedule.after(current.place, current.ends_phase)
            coming = None
            if schedule.ends_day(current.place, current.ends_phase):  # its rows are about to change on the servers
                self._previous_keys = ()
            elif place and self._prefetch:
                coming = self._start_preparing(place)
            yield current

    def close(self) -> None:
        if self._cutter:
            self._cutter.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start_preparing(self, place: Place) -> Future[Pass]:
        return self._thread.submit(self._prepare, place, self._write_back.latest)

    def _prepare(self, place: Place, earlier_rows_written: Future[None]) -> Pass:
        cutter = self._cutter_for(place)
        for planner in self._planners:
            planner.start()
        samples, order = self._deal(cutter, place)
        indexes, plans = self._plan_batches(samples, order)
        with self._timers.time("deal"):
            steps = make_steps(
                samples,
                order,
                plans,
                pass_samples=cutter.size,
                batch_size=self._data.batch_size,
                dense_dim=self._plan.schema.dense_dim,
            )
            staged_steps = [self._device.stage(step) for step in steps]
        check_room(self._device.room, self._cache_bytes(indexes), cutter.size, self._data.batch_size)

        earlier_rows_written.result()
        staged_rows, stored_keys = self._pull(place, indexes)
        ends_phase = cutter.finished()
        return Pass(
            place=place,
            ends_phase=ends_phase,
            next_position=Position() if ends_phase else cutter.position,
            fraction=cutter.fraction,
            bad_lines=cutter.bad_lines,
            steps=staged_steps,
            rows=staged_rows,
            keys=[index.keys for index in indexes],
            stored_keys=stored_keys,
            samples=samples,
            order=order,
        )

    def _cutter_for(self, place: Place) -> Cutter:
        if self._cutter is None or place.number == 0:
            is_first_of_run = self._cutter is None
            self._cutter = Cutter(
                self._data,
                place,
                start=self._plan.state.position if is_first_of_run else Position(),
                parser=self.parser,
                group=self._group,
                readers=self._readers,
                most_readers=self._plan.topology.readers,
                timeout=self._plan.timeout,
                timers=self._timers,
            )
        return self._cutter

    def _deal(self, cutter: Cutter, place: Place) -> tuple[Samples, deal.Order]:
        """Return this worker's samples of the pass and their order. Their keys have gone to the planners."""
        # A lone worker keeps every sample, so it numbers a piece's keys while later pieces are being parsed.
        is_alone = self._group.size == 1
        pieces = []
        for start, samples in self._cut(cutter):
            pieces.append(Piece(start, self._hand_keys_over(samples) if is_alone else samples))
        if not cutter.size:
            raise InputError(f"no samples in the {place.phase.flag} files")

        with self._timers.time("deal"):
            shuffles = self._data.shuffle and place.phase is Phase.TRAIN
            all_places = deal.shuffled(cutter.size, (self._plan.seed, place.epoch, place.number) if shuffles else None)
            places = np.concatenate([all_places[piece.start : piece.start + len(piece.samples)] for piece in pieces])
            samples = Samples.concatenate([piece.samples for piece in pieces])
            pieces.clear()  # frees their memory before the exchange takes more
            if not is_alone:
                samples, places = deal.exchange(samples, places, self._data.batch_size, self._group)
            order = deal.arrange(places, cutter.size, self._data.batch_size, self._plan.local_size, self._group)
        if not is_alone:
            samples = self._hand_keys_over(samples)
        return samples, order

    def _cut(self, cutter: Cutter) -> Iterator[Piece]:
        yield Piece(0, self._no_samples)  # so that a worker that has read none still has the columns
        yield from cutter.cut()

    def _hand_keys_over(self, samples: Samples) -> Samples:
        """Give the samples' keys to the planners, and return the samples with only the keys that are dumped."""
        for planner in self._planners:
            planner.add(samples)
        return samples.with_slots(self._dumped_slots)

    def _plan_batches(self, samples: Samples, order: deal.Order) -> tuple[list[KeyIndex], list[tuple[Plan, ...]]]:
        """Return each table's keys that this worker owns, and for each batch a plan for each table."""
        indexes = []
        plans_by_table = []
        for planner in self._planners:
            index, plans = planner.finish(samples, order, self._group)
            indexes.append(index)
            plans_by_table.append(plans)
        return indexes, list(zip(*plans_by_table, strict=True))

    def _cache_bytes(self, indexes: Sequence[KeyIndex]) -> int:
        total = 0
        for index, layout in zip(indexes, self._embeddings.layouts, strict=True):
            total += index.keys.nbytes + len(index) * layout.words * WORD_BYTES
        return total

    def _pull(self, place: Place, indexes: Sequence[KeyIndex]) -> tuple[list[Any], int]:
        """Return each table's staged rows and, where the plan counts them, how many of them were stored."""
        stored_keys = 0
        with self._timers.time("build"):
            pulled = self._embeddings.pull(indexes, self._previous_keys)
            if self._plan.counts_found_keys(place):
                for rows, layout in zip(pulled, self._embeddings.layouts, strict=True):
                    stored_keys += rows.count_stored(layout)
            staged = [self._device.stage(rows) for rows in pulled]
        if place.phase is not Phase.PREDICT:  # it reports the keys found in every pass, so it carries no rows over
            self._previous_keys = indexes
        self._timers.count("rows", sum(map(len, indexes)))
        return staged, stored_keys
