"""A job's passes, each read, dealt, planned and pulled while the one before it trains.

While pass N trains, N-1 is written back on one thread and N+1 is prepared on another. The pull for N+1
waits for that write-back, and leaves out the keys of N, whose final rows are carried over on the device.
A key always has the same owner, so a worker waits only for its own write-backs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from psgpu.client.connection import Shards
from psgpu.client.row_transfer import write_rows
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, check_room
from psgpu.embedding.backend import Kernels
from psgpu.embedding.cache import PulledRows
from psgpu.embedding.plan import Planner
from psgpu.errors import InputError, JobError
from psgpu.native.key_index import KeyIndex
from psgpu.protos.service_pb2 import Lease
from psgpu.system.timers import StageTimers
from psgpu.table.layout import Keys
from psgpu.table.store.packed_rows import all_finite
from psgpu.worker.feed import deal
from psgpu.worker.feed.cutter import Cutter
from psgpu.worker.job_plan import Place, Position, Task


@dataclass
class Pass:
    place: Place
    following: Place | None
    position: Position  # where that one begins
    bad_lines: int  # in the phase so far
    stored_keys: int  # of its keys, those that the servers had; counted where that is reported
    fraction: float  # of the phase's bytes, at its end
    steps: list[Any]  # each Step, staged for the device
    rows: list[Any]  # each table's PulledRows, likewise
    keys: list[Keys]
    samples: Samples  # with only the keys that are dumped
    order: deal.Positions  # [steps, local size] into `samples`

    @property
    def last(self) -> bool:
        """Of its phase and epoch."""
        return not (self.following and self.following.number)

    def release(self) -> None:
        """Free the plans now: the loop still refers to this pass while it waits for the next."""
        self.steps.clear()
        self.rows.clear()


class Passes:
    def __init__(
        self,
        task: Task,
        kernels: Sequence[Kernels],
        shards: Shards,
        lease: Lease,
        group: Group,
        device: Device,
        stages: StageTimers,
    ) -> None:
        """`group` is for this object's thread alone."""
        self._task, self._kernels, self._shards, self._lease = task, kernels, shards, lease
        self._group, self._device, self._stages = group, device, stages
        self.parser = task.format.parser(task.columns, task.config.max_bad_lines)
        self._preparer, self._writer = ThreadPoolExecutor(1, "prepare"), ThreadPoolExecutor(1, "write-back")
        self._written = self._writer.submit(lambda: None)
        self._previous = [KeyIndex() for _ in kernels]
        self._cutter: Cutter | None = None
        self._planners = [self._planner(number) for number in range(len(kernels))]
        self._no_samples = self.parser.empty()

    def __iter__(self) -> Iterator[Pass]:
        """A training pass must be given to `write_back` before the next pass is asked for."""
        place, coming, config = self._task.state.place, None, self._task.config
        while place:
            with self._stages.time("wait"):
                current = (coming or self._preparer.submit(self._prepare, place, self._written)).result()
            place, coming = current.following, None
            shrinks = config.end_of_day and current.last and current.place[:2] == ("train", config.epochs)
            if shrinks:  # its rows are about to change on the servers
                self._previous = [KeyIndex() for _ in self._kernels]
            elif place and config.prefetch:
                coming = self._preparer.submit(self._prepare, place, self._written)
            yield current

    def close(self) -> None:
        if self._cutter:
            self._cutter.close()
        for pool in (self._preparer, self._writer):
            pool.shutdown(wait=False, cancel_futures=True)

    def write_back(self, keys: Sequence[Keys], fetch: Callable[[], Sequence[Tensor]]) -> None:
        """Send each table's rows, which `fetch` gives on the host, to the servers in the background."""
        self.flush()
        self._written = self._writer.submit(self._write, keys, fetch)

    def flush(self) -> None:
        """Wait until the servers have this worker's rows."""
        with self._stages.time("wait"):
            self._written.result()

    def _write(self, keys: Sequence[Keys], fetch: Callable[[], Sequence[Tensor]]) -> None:
        with self._stages.time("write-back"):
            tables = [
                *zip(
                    self._task.schema.tables,
                    self._kernels,
                    keys,
                    (rows.numpy() for rows in fetch()),
                    strict=True,
                )
            ]
            for table, kernels, _, rows in tables:
                if not all_finite(kernels.layout, rows):
                    raise JobError(
                        f"a row of table {table.id} overflowed to NaN or Inf, and was not stored. Lower the rates."
                    )
            for table, _, own_keys, rows in tables:
                write_rows(self._shards, self._lease, table.id, own_keys, rows)

    def _after(self, place: Place, last: bool) -> Place | None:
        phase, epoch, number = place
        if not last:
            return Place(phase, epoch, number + 1)
        if phase == "train" and "eval" in self._task.files:
            return Place("eval", epoch, 0)
        return Place("train", epoch + 1, 0) if epoch < self._task.config.epochs else None

    def _prepare(self, place: Place, written: Future[None]) -> Pass:
        task = self._task
        first = self._cutter is None
        if place.number == 0 or self._cutter is None:
            start = task.state.position if first else Position()
            self._cutter = Cutter(task, place, start, self.parser, self._group, self._stages)
        planners = self._planners
        for planner in planners:
            planner.start()
        samples, order = self._deal(self._cutter, place, planners)
        indexes, plans = zip(*(planner.finish(samples, order, self._group) for planner in planners), strict=True)
        with self._stages.time("deal"):
            sizes = self._cutter.size, task.batch_size, task.schema.dense_dim
            made = deal.make_steps(samples, order, *sizes, list(zip(*plans, strict=True)))
            steps = [self._device.stage(step) for step in made]

        widths = (8 + 4 * kernels.layout.words for kernels in self._kernels)
        cache_bytes = sum(len(index) * width for index, width in zip(indexes, widths, strict=True))
        check_room(self._device.room, cache_bytes, self._cutter.size, task.batch_size)
        written.result()
        with self._stages.time("build"):
            pulled = [
                PulledRows.pull(self._shards, table.id, index.keys, previous)
                for table, index, previous in zip(task.schema.tables, indexes, self._previous, strict=True)
            ]
            counted = zip(pulled, self._kernels, strict=True) if task.predicting or (first and task.parts) else ()
            stored = sum(rows.stored(kernels.layout) for rows, kernels in counted)
            rows = list(map(self._device.stage, pulled))
        if not task.predicting:
            self._previous = list(indexes)
        self._stages.count("rows", sum(map(len, indexes)))
        cutter, keys = self._cutter, [index.keys for index in indexes]
        last = cutter.finished()
        ahead = self._after(place, last), Position() if last else cutter.position
        return Pass(place, *ahead, cutter.bad_lines, stored, cutter.fraction, steps, rows, keys, samples, order)

    def _planner(self, number: int) -> Planner:
        task, names = self._task, self._task.schema.tables[number].slots
        slots, numbers = (
            [task.columns.keys.index(name) for name in names],
            [task.schema.slot_numbers()[name] for name in names],
        )
        return Planner(self._kernels[number], slots, numbers, task.config.readers or 1, self._stages)

    def _deal(self, cutter: Cutter, place: Place, planners: list[Planner]) -> tuple[Samples, deal.Positions]:
        task, group = self._task, self._group
        dumped = [task.columns.keys.index(name) for name in task.dumped_slots]

        def keep(piece: Samples) -> Samples:
            for planner in planners:
                planner.add(piece)
            return piece.with_slots(dumped)

        # One worker keeps every sample, so it numbers a piece's keys while later pieces are being parsed.
        pieces = [(0, self._no_samples)]
        pieces = [
            (start, piece if group.size > 1 else keep(piece)) for start, piece in itertools.chain(pieces, cutter.cut())
        ]
        if not cutter.size:
            raise InputError(f"no samples in the --{'data' if task.predicting else place.phase} files")
        with self._stages.time("deal"):
            shuffle = task.config.shuffle and place.phase == "train"
            everyone = deal.shuffled(cutter.size, (task.config.seed, place.epoch, place.number) if shuffle else None)
            places = np.concatenate([everyone[start : start + len(piece)] for start, piece in pieces])
            samples = Samples.concatenate([piece for _, piece in pieces])
            pieces.clear()
            if group.size > 1:
                samples, places = deal.exchange(samples, places, task.batch_size, group)
            order = deal.arrange(places, cutter.size, task.batch_size, task.local_size, group)
        return keep(samples) if group.size > 1 else samples, order
