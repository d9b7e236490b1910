"""A job's passes, each read, dealt, planned and pulled while the one before it trains.

While pass N trains, N-1 is written back on one thread and N+1 is prepared on another. The pull for N+1
waits for that write-back, and leaves out the keys of N, whose final rows are carried over on the device.
A key always has the same owner, so a worker waits only for its own write-backs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from psgpu.data.parser import Parser
from psgpu.data.samples import Samples
from psgpu.embedding.cache import PulledRows
from psgpu.embedding.group import Group
from psgpu.embedding.kernels import Kernels
from psgpu.embedding.plan import Planner
from psgpu.errors import InputError, JobError
from psgpu.protos.service_pb2 import Lease
from psgpu.service.connection import Shards
from psgpu.service.rows import write_rows
from psgpu.stages import Stages
from psgpu.table.index import KeyIndex
from psgpu.table.layout import Keys
from psgpu.table.packing import all_finite
from psgpu.worker import dealing
from psgpu.worker.cutting import Cutter
from psgpu.worker.device import Device, check_room
from psgpu.worker.task import Task


class Place(NamedTuple):
    phase: str
    epoch: int  # counted from 1
    number: int  # within the phase and epoch, from 0


@dataclass
class Pass:
    place: Place
    last: bool
    fraction: float  # of the phase's bytes, at its end
    steps: list[Any]  # each Step, staged for the device
    rows: list[Any]  # each table's PulledRows, likewise
    keys: list[Keys]
    samples: Samples  # with only the keys that are dumped
    order: dealing.Positions  # [steps, local size] into `samples`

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
        stages: Stages,
    ) -> None:
        """`group` is for this object's thread alone."""
        self._task, self._kernels, self._shards, self._lease = task, kernels, shards, lease
        self._group, self._device, self._stages = group, device, stages
        self._parser = Parser(task.format, task.columns)
        self._preparer, self._writer = ThreadPoolExecutor(1, "prepare"), ThreadPoolExecutor(1, "write-back")
        self._written = self._writer.submit(lambda: None)
        self._previous = [KeyIndex() for _ in kernels]
        self._cutter: Cutter | None = None
        self._planners = [self._planner(number) for number in range(len(kernels))]
        self._no_samples = self._parser.empty()

    def __iter__(self) -> Iterator[Pass]:
        """A training pass must be given to `write_back` before the next pass is asked for."""
        place: Place | None = Place("train", 1, 0)
        coming = None
        while place:
            with self._stages.time("wait"):
                current = (coming or self._preparer.submit(self._prepare, place, self._written)).result()
            place = self._after(current)
            if place and self._task.config.prefetch:
                coming = self._preparer.submit(self._prepare, place, self._written)
            yield current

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

    def _after(self, current: Pass) -> Place | None:
        phase, epoch, number = current.place
        if not current.last:
            return Place(phase, epoch, number + 1)
        if phase == "train" and "eval" in self._task.files:
            return Place("eval", epoch, 0)
        return Place("train", epoch + 1, 0) if epoch < self._task.config.epochs else None

    def _prepare(self, place: Place, written: Future[None]) -> Pass:
        task = self._task
        if place.number == 0 or self._cutter is None:
            self._cutter = Cutter(task, place.phase, self._parser, self._group, self._stages)
        planners = self._planners
        for planner in planners:
            planner.start()
        samples, order = self._deal(self._cutter, place, planners)
        indexes, plans = zip(*(planner.finish(samples, order, self._group) for planner in planners), strict=True)
        with self._stages.time("deal"):
            sizes = self._cutter.size, task.batch_size, task.schema.dense_dim
            made = dealing.make_steps(samples, order, *sizes, list(zip(*plans, strict=True)))
            steps = [self._device.stage(step) for step in made]

        widths = (8 + 4 * kernels.layout.words for kernels in self._kernels)
        cache_bytes = sum(len(index) * width for index, width in zip(indexes, widths, strict=True))
        check_room(self._device.room, cache_bytes, self._cutter.size, task.batch_size)
        written.result()
        with self._stages.time("build"):
            rows = [
                self._device.stage(PulledRows.pull(self._shards, table.id, index.keys, previous))
                for table, index, previous in zip(task.schema.tables, indexes, self._previous, strict=True)
            ]
        self._previous = list(indexes)
        self._stages.count("rows", sum(map(len, indexes)))
        keys = [index.keys for index in indexes]
        return Pass(place, self._cutter.finished(), self._cutter.fraction, steps, rows, keys, samples, order)

    def _planner(self, number: int) -> Planner:
        task, names = self._task, self._task.schema.tables[number].slots
        slots, numbers = (
            [task.columns.keys.index(name) for name in names],
            [task.schema.slot_number(name) for name in names],
        )
        return Planner(self._kernels[number], slots, numbers, task.readers, self._stages)

    def _deal(self, cutter: Cutter, place: Place, planners: list[Planner]) -> tuple[Samples, dealing.Positions]:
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
            raise InputError(f"no samples in the --{place.phase} files")
        with self._stages.time("deal"):
            shuffle = task.config.shuffle and place.phase == "train"
            everyone = dealing.shuffled(cutter.size, (task.config.seed, place.epoch, place.number) if shuffle else None)
            places = np.concatenate([everyone[start : start + len(piece)] for start, piece in pieces])
            samples = Samples.concatenate([piece for _, piece in pieces])
            pieces.clear()
            if group.size > 1:
                samples, places = dealing.exchange(samples, places, task.batch_size, group)
            order = dealing.arrange(places, cutter.size, task.batch_size, task.local_size, group)
        return keep(samples) if group.size > 1 else samples, order
