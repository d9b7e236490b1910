"""The passes of a job with `--watch`. None holds samples of two files, so the steps do not depend on when files come.

A file is trained whole or not at all. A pass is read before its first step anyway, and a file of several passes is
parsed to its end once more before the first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from psgpu.checkpoint.records import TrainedFileRecord
from psgpu.data.file_watch import RESTART_ADVICE
from psgpu.data.text_blocks import BadLine
from psgpu.distributed.collectives import Group
from psgpu.embedding.numbering import Numbering
from psgpu.errors import InputError, JobError, warn
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Cutter, Piece, Skipped
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading
from psgpu.worker.feed.watching.file_queue import FileQueue
from psgpu.worker.feed.watching.journal import Journal
from psgpu.worker.feed.watching.turns import FileTurn, Gap
from psgpu.worker.job_plan import JOURNAL, JobPlan
from psgpu.worker.job_state import Phase, Place, Position
from psgpu.worker.messages import SkippedFile


@dataclass(frozen=True, kw_only=True)
class FileReading(Reading):
    """Of a pass of one file. Its `bad_lines` are the file's so far."""

    before: TrainedFileRecord
    after: TrainedFileRecord
    catches_up: bool  # more passes follow that the job had trained before a crash


class WatchSource:
    """Every worker asks for the same place until it gets a pass, and all get the same gaps."""

    def __init__(
        self, *, plan: JobPlan, numberings: Sequence[Numbering], group: Group, threads: Threads, timers: StageTimers
    ) -> None:
        assert plan.watch and plan.state.ledger
        self._plan = plan
        self._group = group
        self._threads = threads
        self._timers = timers
        self._parser = plan.data.format.parser(plan.data.columns, plan.data.max_bad_lines)
        self._collector = Collector(self._parser.empty(), numberings, [], threads, timers)
        self._journal: Journal | None = None  # this and the queue are the first worker's
        self._queue: FileQueue | None = None
        if group.rank == 0:
            self._journal = Journal(plan.output / JOURNAL, plan.state.passes)
            self._queue = FileQueue(plan.watch, plan.state.ledger, self._journal, quiet_seconds=plan.timeout)
        self._turn: FileTurn | None = None  # of the file that has passes left
        self._cutters: list[Cutter] = []  # that file's, and for a while the one that checks it
        self._skipped: list[Skipped] = []
        self._steps_to_continue = plan.state.steps
        self._is_closed = False
        timers.count("bytes", 0)

    def take(self, place: Place) -> ParsedPass | Gap:
        if self._turn:
            return self._read(self._turn, place, is_first=False)
        turn: FileTurn | Gap = self._group.broadcast_object(self._queue.next() if self._queue else None)
        if isinstance(turn, Gap) or not turn.continues_pass:
            self._steps_to_continue = 0
        if isinstance(turn, Gap):
            return turn
        self._start_cutter(turn, Position(samples=turn.entry.samples), self._skipped.append)
        return self._read(turn, place, is_first=True)

    def steps_taken(self, place: Place) -> int:
        """Of the pass that was taken last, by an earlier run of the job."""
        return self._steps_to_continue if place == self._plan.state.place else 0

    def note_checkpoint(self, passes: int) -> None:
        """One with that many passes is complete. Any thread may call it."""
        if self._journal:
            self._journal.saved_passes = passes

    def close(self) -> None:
        """Any thread may call it."""
        self._is_closed = True
        self._end_file()

    def _read(self, turn: FileTurn, place: Place, is_first: bool) -> ParsedPass | Gap:
        (cutter,) = self._cutters
        faults: list[InputError] = []
        share = self._collector.collect(_until_fault(cutter.cut(), faults))
        ends_file = not faults and cutter.finished()
        if is_first and not (faults or ends_file):
            self._check_rest(turn, cutter.position, faults)
        if faults:
            return self._skip(turn, place, str(faults[0]).removesuffix(f". {RESTART_ADVICE}"))
        if not cutter.size:
            return self._skip(turn, place, f"{turn.file.path}: no {'new ' if turn.entry.samples else ''}samples")

        for skipped in self._skipped:
            warn(f"skipped {BadLine(skipped.line, skipped.reason).at(turn.file, lines_before=0)}")
        self._skipped.clear()
        after = turn.entry._replace(samples=turn.entry.samples + cutter.size, finished=ends_file)
        if self._queue:
            self._queue.note_pass(place.number, after)
        self._turn = replace(turn, entry=after)
        if ends_file:
            self._end_file()
        reading = FileReading(
            token=0,
            size=cutter.size,
            ends_phase=False,
            next_position=Position(),
            fraction=0,
            bad_lines=cutter.bad_lines,
            skipped=(),
            unknown_slots=frozenset(self._parser.unknown.copy()),
            empty_slots=frozenset(),
            notes=self._parser.notes.copy(),
            before=turn.entry,
            after=after,
            catches_up=turn.catches_up(place.number + 1, ends_file),
        )
        return ParsedPass(share, reading)

    def _check_rest(self, turn: FileTurn, start: Position, faults: list[InputError]) -> None:
        cutter = self._start_cutter(turn, start, lambda skipped: None)
        while not faults and not cutter.finished():
            for _ in _until_fault(cutter.cut(), faults):
                pass
        cutter.close()
        del self._cutters[1:]

    def _skip(self, turn: FileTurn, place: Place, reason: str) -> Gap:
        self._end_file()
        self._skipped.clear()
        self._steps_to_continue = 0
        if turn.entry.samples:
            reason += f" (its first {turn.entry.samples:,} samples were trained before)"
        return Gap(event=SkippedFile(turn.entry.path, reason), catches_up=turn.catches_up(place.number, ends_file=True))

    def _start_cutter(self, turn: FileTurn, start: Position, report_skipped: Callable[[Skipped], None]) -> Cutter:
        data = self._plan.data
        selections = {  # or every file would lose the same lines
            phase: replace(selection, seed=selection.seed + (turn.entry.number << 64))
            for phase, selection in data.selections.items()
        }
        cutter = Cutter(
            replace(data, files={Phase.TRAIN: [turn.file]}, selections=selections),
            Phase.TRAIN,
            start=start,
            parser=self._parser,
            group=self._group,
            readers=self._threads.count,
            most_readers=self._plan.topology.readers,
            timeout=self._plan.timeout,
            timers=self._timers,
            report_skipped=report_skipped,
        )
        self._cutters.append(cutter)
        if self._is_closed:  # perhaps just now, too early to see this cutter
            self._end_file()
            raise JobError("the job has ended")
        return cutter

    def _end_file(self) -> None:
        self._turn = None
        cutters = self._cutters
        self._cutters = []
        for cutter in cutters:
            cutter.close()


def _until_fault(pieces: Iterator[Piece], faults: list[InputError]) -> Iterator[Piece]:
    """Put the error into `faults`, so that the collector finishes and is empty for the next pass."""
    try:
        yield from pieces
    except InputError as fault:
        faults.append(fault)
