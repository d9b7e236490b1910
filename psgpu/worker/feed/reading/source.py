"""Where a parsed pass comes from: the cache if every worker has it there, and else the files."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from psgpu.data.file_watch import if_rewritten
from psgpu.data.formats.parser import Parser
from psgpu.data.globs import side_by_side
from psgpu.data.text_blocks import BadLine
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.numbering import Numbering
from psgpu.errors import InputError, JobError, listing, warn
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Cutter, Skipped
from psgpu.worker.feed.reading.input_identity import Identity, identify
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading
from psgpu.worker.feed.reading.pass_cache import PassCache
from psgpu.worker.feed.reading.phase_values import PhaseValues
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place, Position

_NO_TOKEN = -1


class PassSource:
    """Every worker asks for the job's passes in their order. They come with their keys on the device."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        numberings: Sequence[Numbering],
        cache: PassCache,
        group: Group,
        device: Device,
        threads: Threads,
        timers: StageTimers,
    ) -> None:
        self._plan = plan
        self._data = plan.data
        self._cache = cache
        self._group = group
        self._device = device
        self._threads = threads
        self._timers = timers
        self._parser = self._new_parser(plan.schedule.first.phase)
        dumped_slots = [plan.data.columns.keys.index(name) for name in plan.dumped_slots]
        self._collector = Collector(self._parser.empty(), numberings, dumped_slots, threads, timers)
        self._cutter: Cutter | None = None  # only while it stands at the next pass
        self._position = plan.state.position  # of the next pass
        self._last_reading: Reading | None = None  # within the phase
        self._identity: Identity | None = None  # of the phase's input, if the cache is in use
        self._values = {phase: PhaseValues(plan.slots_with_values, group) for phase in plan.data.files}
        self._skipped: list[Skipped] = []
        self._is_closed = False
        timers.count("bytes", 0)  # the summary has that count even if all comes from the cache

    def take(self, place: Place) -> ParsedPass:
        if place.number == 0 and place.epoch > 1:
            self._take_rewritten_files(place)
        if place.number == 0 or place == self._plan.state.place:
            self._identity = self._identify(place)
        needed_again = place.epoch < self._plan.schedule.epochs
        parsed = self._from_cache(place, needed_again)
        if parsed:
            self._stop_reading()
            for skipped in parsed.reading.skipped:
                self._name_bad_line(place, skipped)
        else:
            parsed = self._from_files(place)
            if self._identity and self._cache.would_keep(needed_again):
                with self._timers.time("read"):
                    on_host = parsed._replace(share=parsed.share.moved(self._download))
                    self._cache.keep(self._identity, place.number, on_host, needed_again)

        values = self._values[place.phase].add(parsed.reading.values)
        reading = replace(self._with_earlier_slots(parsed.reading), values=values)
        self._position = reading.next_position
        self._last_reading = reading
        if reading.ends_phase:
            self._last_reading = None
            self._stop_reading()
        return ParsedPass(parsed.share, reading)

    def steps_taken(self, place: Place) -> int:
        """Of the pass that was taken last, by an earlier run of the job."""
        return self._plan.state.steps if place == self._plan.state.place else 0

    def close(self) -> None:
        """Any thread may call it. A `take` that is under way then fails, or at least starts no reader and no file."""
        self._is_closed = True
        self._cache.close()
        self._stop_reading()

    def _take_rewritten_files(self, place: Place) -> None:
        """An epoch may read lines that differ from the last epoch's. A table's columns are known only as they were."""
        if self._data.format.tabular:
            return
        files = self._data.files[place.phase]
        rewritten = {file.path: file for file in side_by_side(if_rewritten, files) if file}
        if not rewritten:
            return
        if self._group.rank == 0:
            warn(f"changed after the start, so epoch {place.epoch} reads other samples: {listing(rewritten, 12)}")
        present = [rewritten.get(file.path, file) for file in files]
        self._data = replace(self._data, files={**self._data.files, place.phase: present})

    def _stop_reading(self) -> None:
        cutter = self._cutter
        self._cutter = None
        if cutter:
            cutter.close()

    def _with_earlier_slots(self, reading: Reading) -> Reading:
        """The phase's earlier passes may have been read by another parser, in another job."""
        before = self._last_reading
        if before is None:
            return reading
        return replace(
            reading,
            unknown_slots=reading.unknown_slots | before.unknown_slots,
            empty_slots=reading.empty_slots & before.empty_slots,
            notes=reading.notes | before.notes,
        )

    def _name_bad_line(self, place: Place, skipped: Skipped) -> None:
        """A cutter that starts within a block or a compressed file meets earlier passes' bad lines again."""
        met_before = self._last_reading.bad_lines if self._last_reading else 0
        if place.epoch == 1 and skipped.number >= met_before:
            file = self._data.files[place.phase][skipped.file]
            warn(f"skipped {BadLine(skipped.line, skipped.reason).at(file, lines_before=0)}")

    def _identify(self, place: Place) -> Identity | None:
        settings = self._plan.cache
        has_use = settings.directory or self._plan.schedule.epochs > 1
        if not (settings.keeps_parsed and has_use):
            return None
        return identify(
            self._data, place.phase, self._plan.dumped_slots, self._plan.slots_with_values, self._group.size
        )

    def _from_cache(self, place: Place, needed_again: bool) -> ParsedPass | None:
        parsed = None
        if self._identity:
            with self._timers.time("read"):
                parsed = self._cache.find(self._identity, place.number, needed_again)
        token = parsed.reading.token if parsed else _NO_TOKEN
        all_agree = all(other == token for (other,) in self._group.gather_integers([token]))
        if parsed is None or not all_agree:
            return None
        with self._timers.time("build"):
            return parsed._replace(share=parsed.share.moved(self._upload))

    def _upload(self, tensor: Tensor) -> Tensor:
        return self._device.upload(tensor.numpy(), self._threads)

    def _download(self, tensor: Tensor) -> Tensor:
        return torch.from_numpy(self._device.download(tensor, self._threads))

    def _from_files(self, place: Place) -> ParsedPass:
        cutter = self._cutter or self._start_cutter(place)
        self._skipped = []
        share = self._collector.collect(cutter.cut())
        if not cutter.size and place.phase in self._data.selections:
            selection = self._data.selections[place.phase]
            flag = "--eval-fraction" if selection.eval_fraction else "--negative-rate"
            raise InputError(f"{flag} leaves no sample of --train for {place.phase.label}")
        if not cutter.size:
            raise InputError(f"no samples in the {place.phase.flag} files")
        ends_phase = cutter.finished()
        (first_workers_token,), *_ = self._group.gather_integers([secrets.randbits(62)])
        reading = Reading(
            token=first_workers_token,
            size=cutter.size,
            ends_phase=ends_phase,
            next_position=Position() if ends_phase else cutter.position,
            fraction=cutter.fraction,
            bad_lines=cutter.bad_lines,
            skipped=tuple(self._skipped),
            unknown_slots=frozenset(self._parser.unknown.copy()),  # readers are adding to it
            empty_slots=frozenset(self._parser.always_empty),
            notes=self._parser.notes.copy(),
            values=self._parser.noted_values(),
        )
        return ParsedPass(share, reading)

    def _start_cutter(self, place: Place) -> Cutter:
        def report_skipped(skipped: Skipped) -> None:
            self._skipped.append(skipped)
            self._name_bad_line(place, skipped)

        self._parser = self._new_parser(place.phase)  # what it notes of the slots must be about these files alone
        self._parser.note_values_of(self._plan.slots_with_values)
        cutter = Cutter(
            self._data,
            place.phase,
            start=self._position,
            parser=self._parser,
            group=self._group,
            readers=self._threads.count,
            most_readers=self._plan.topology.readers,
            timeout=self._plan.timeout,
            timers=self._timers,
            report_skipped=report_skipped,
        )
        self._cutter = cutter
        if self._is_closed:  # perhaps just now, too early to see this cutter
            self._stop_reading()
            raise JobError("the job has ended")
        return cutter

    def _new_parser(self, phase: Phase) -> Parser:
        return self._data.format.parser(self._data.columns_of(phase), self._data.max_bad_lines)
