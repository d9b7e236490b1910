"""All that is done for a pass before its first step: reading it, finding its rows, and beginning to deal it."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, check_room
from psgpu.embedding.ownership import Ownership, assign_owners
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.table.layout import WORD_BYTES
from psgpu.worker.feed.dealing.deal import shuffled
from psgpu.worker.feed.dealing.windows import Dealing, Window
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading
from psgpu.worker.feed.reading.source import PassSource
from psgpu.worker.feed.rows.admission import Admission, Arrival
from psgpu.worker.feed.rows.key_census import FoundKeys, KeyCensus
from psgpu.worker.feed.watching.turns import Gap
from psgpu.worker.feed.watching.watch_source import WatchSource
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place

# What a pass takes of a GPU. Its rows are there beside the next pass's, those on their way back, and room to spare.
_COPIES_OF_ROWS = 4
_COPIES_OF_VALUES = 4  # as it trains, as the next one arrives, and twice more while that is dealt
_BYTES_PER_KEY = 80  # mostly for sorting the next pass's keys
_COPIES_IN_STEP = 4  # of the weights of a batch's keys: gathered and merged, in the graphs of training and evaluation


@dataclass(frozen=True, kw_only=True)
class Pass:
    """What the loop knows of a pass, and of one worker's part in it."""

    place: Place
    reading: Reading
    steps: int
    first_step: int  # an earlier run of the job has taken those before it
    found_keys: FoundKeys | None  # where the plan counts them

    @property
    def in_words(self) -> str:
        phase, epoch, number = self.place
        return f"in {phase.label} epoch {epoch}, pass {number + 1}"


@dataclass(frozen=True, kw_only=True)
class Prepared:
    summary: Pass
    take_arrivals: Callable[[], list[Arrival]]  # for the stepping thread, like the windows
    windows: Iterator[Window]


class Preparation:
    """It is for one thread, on which every worker prepares the same passes in the same order."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        source: PassSource | WatchSource,
        admission: Admission,
        dealing: Dealing,
        group: Group,
        device: Device,
        threads: Threads,
        timers: StageTimers,
    ) -> None:
        self._plan = plan
        self._source = source
        self._admission = admission
        self._dealing = dealing
        self._group = group
        self._device = device
        self._threads = threads
        self._timers = timers
        self._census: KeyCensus | None = None

    def prepare(self, place: Place, earlier_rows_written: Future[None]) -> Prepared | Gap:
        with self._device.on("feed"):
            parsed = self._source.take(place)
            return parsed if isinstance(parsed, Gap) else self._prepare(place, parsed, earlier_rows_written)

    def _prepare(self, place: Place, parsed: ParsedPass, earlier_rows_written: Future[None]) -> Prepared:
        share, reading = parsed
        with self._timers.time("build"):
            ownerships = [assign_owners(table.keys, self._group, self._device, self._threads) for table in share.tables]
        owned = [len(ownership.owned) for ownership in ownerships]
        self._timers.count("rows", sum(owned))
        self._timers.count("keys", share.occurrences)
        if self._device.room is not None:
            self._allot_room(self._device.room, parsed, owned)
        shuffles = self._plan.data.shuffle and place.phase is Phase.TRAIN
        with self._timers.time("deal"):
            places = shuffled(reading.size, (self._plan.seed, place.epoch, place.number) if shuffles else None)

        earlier_rows_written.result()
        counts_found_keys = self._plan.counts_found_keys(place)
        with self._timers.time("build"):
            arrivals = self._admission.admit([ownership.owned for ownership in ownerships], counts_found_keys)
            found_keys = self._count_found_keys(place, parsed, ownerships, arrivals) if counts_found_keys else None
        if place.phase is Phase.TRAIN:
            self._admission.note_training()
        steps = math.ceil(reading.size / self._plan.data.batch_size)
        steps_taken = self._source.steps_taken(place)
        summary = Pass(
            place=place,
            reading=reading,
            steps=steps,
            first_step=min(steps_taken, steps - 1),  # a pipe_command may give fewer lines this time
            found_keys=found_keys,
        )
        cache_rows = [arrival.rows for arrival in arrivals]
        with_samples = self._plan.needs_samples(place.phase)
        windows = self._dealing.prepare(
            share, places, ownerships, cache_rows, with_samples=with_samples, first_step=summary.first_step
        )
        return Prepared(summary=summary, take_arrivals=self._device.hand_over(arrivals), windows=windows)

    def _count_found_keys(
        self, place: Place, parsed: ParsedPass, ownerships: Sequence[Ownership], arrivals: Sequence[Arrival]
    ) -> FoundKeys:
        if place.number == 0:
            self._census = KeyCensus(self._plan.data.columns, self._group, self._device, self._threads)
        assert self._census
        is_stored = [arrival.is_stored for arrival in arrivals if arrival.is_stored is not None]
        return self._census.add(parsed, ownerships, is_stored)

    def _allot_room(self, room: int, parsed: ParsedPass, owned: Sequence[int]) -> None:
        """Estimate what the pass takes of a GPU. Refuse it if that is too much; else rows may stay in the rest."""
        share, reading = parsed
        batch_size = self._plan.data.batch_size
        schema = self._plan.schema
        keys = {table.id: len(numbered.numbers) for numbered, table in zip(share.tables, schema.tables, strict=True)}
        for sequence in schema.sequences:  # each position takes about as much as a key, even an empty one
            keys[sequence.table] += sequence.length * len(share.samples)
        weights_in_pass = sum(keys[table.id] * table.width for table in schema.tables)
        weights_in_batch = weights_in_pass * min(batch_size, reading.size) // reading.size
        step_bytes = _COPIES_IN_STEP * WORD_BYTES * weights_in_batch
        pass_bytes = (
            self._admission.bytes_of(owned, _COPIES_OF_ROWS)
            + _COPIES_OF_VALUES * share.samples.values.nbytes
            + _BYTES_PER_KEY * sum(keys.values())
        )
        check_room(room, pass_bytes=pass_bytes, step_bytes=step_bytes, samples=reading.size, batch_size=batch_size)
        self._admission.keep_within(spare_bytes=room - pass_bytes - step_bytes)
