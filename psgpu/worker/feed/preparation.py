"""All that is done for a pass before its first step: reading it, finding its rows, and making its first window."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, check_room
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.ownership import Ownership, assign_owners
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing import deal
from psgpu.worker.feed.dealing.windows import Window, WindowMaker, window_batches
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading
from psgpu.worker.feed.reading.source import PassSource
from psgpu.worker.feed.rows.admission import Admission, Arrival
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place


@dataclass(frozen=True, kw_only=True)
class Pass:
    """What the loop knows of a pass, and of one worker's part in it."""

    place: Place
    reading: Reading
    steps: int
    owned_keys: int  # over all tables
    stored_keys: int  # how many of them the servers had, where the plan counts that; else 0


@dataclass(frozen=True, kw_only=True)
class Prepared:
    summary: Pass
    arrivals: list[Arrival]
    windows: WindowMaker
    first_window: Window


class Preparation:
    """It is for one thread, on which every worker prepares the same passes in the same order."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        source: PassSource,
        admission: Admission,
        embeddings: Embeddings,
        group: Group,
        threads: Threads,
        device: Device,
        timers: StageTimers,
    ) -> None:
        self._plan = plan
        self._source = source
        self._admission = admission
        self._embeddings = embeddings
        self._group = group
        self._threads = threads
        self._device = device
        self._timers = timers

    def prepare(self, place: Place, earlier_rows_written: Future[None]) -> Prepared:
        parsed = self._source.take(place)
        with self._timers.time("build"):
            ownerships = [assign_owners(table.keys, self._group) for table in parsed.share.tables]
        owned = [len(ownership.owned) for ownership in ownerships]
        self._timers.count("rows", sum(owned))
        check_room(self._device.room, self._admission.bytes_of(owned), parsed.reading.size, self._plan.data.batch_size)
        batching = self._batching(parsed)
        with self._timers.time("deal"):
            dealer = self._dealer(place, parsed, batching, ownerships)

        earlier_rows_written.result()
        if place.phase is Phase.PREDICT:  # it reports the keys found in every pass, so it carries no rows over
            self._admission.forget()
        with self._timers.time("build"):
            arrivals, stored_keys = self._admission.admit(
                [ownership.owned for ownership in ownerships], counts_stored=self._plan.counts_found_keys(place)
            )
        windows = WindowMaker(
            batching=batching,
            dealer=dealer,
            planners=self._embeddings.planners(ownerships, [arrival.rows for arrival in arrivals]),
            dense_dim=self._plan.schema.dense_dim,
            device=self._device,
            timers=self._timers,
        )
        summary = Pass(
            place=place, reading=parsed.reading, steps=batching.batches, owned_keys=sum(owned), stored_keys=stored_keys
        )
        return Prepared(
            summary=summary,
            arrivals=arrivals,
            windows=windows,
            first_window=windows.make(0, self._group, self._threads),
        )

    def _batching(self, parsed: ParsedPass) -> deal.Batching:
        own_keys = sum(len(table.bags.numbers) for table in parsed.share.tables)
        self._timers.count("keys", own_keys)
        all_keys = sum(keys for (keys,) in self._group.gather_integers([own_keys]))
        size = parsed.reading.size
        values_per_sample = all_keys / size + self._plan.data.columns.value_count
        return deal.Batching(
            samples=size,
            batch_size=self._plan.data.batch_size,
            local_size=self._plan.local_size,
            window_batches=window_batches(values_per_sample * self._plan.local_size, self._plan.topology.readers),
        )

    def _dealer(
        self, place: Place, parsed: ParsedPass, batching: deal.Batching, ownerships: Sequence[Ownership]
    ) -> deal.Dealer | deal.LoneDealer:
        shuffles = self._plan.data.shuffle and place.phase is Phase.TRAIN
        places = deal.shuffled(batching.samples, (self._plan.seed, place.epoch, place.number) if shuffles else None)
        if self._group.size == 1:
            return deal.LoneDealer(parsed.share, places, batching)
        return deal.Dealer(parsed.share, places, batching, ownerships, self._group)
