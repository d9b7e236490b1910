"""The order of a watching job's files and ends of days. The first worker decides it for all.

After a resume, the file that the job stopped in comes first, and then those of the journal. Others follow as they are
found complete. Files that are found in one look go by the day on which they arrived, and then by name.
"""

import copy
import time
from collections import deque
from dataclasses import replace

from psgpu.checkpoint.records import TakenFileRecord, TrainedFileRecord
from psgpu.config.watching import DAY_SECONDS
from psgpu.data.lookout import Lookout, Reminder, Sighting
from psgpu.data.paths import natural_order
from psgpu.errors import InputError, listing
from psgpu.worker.feed.watching.file_content import FileContent
from psgpu.worker.feed.watching.file_verdicts import judge
from psgpu.worker.feed.watching.journal import Journal
from psgpu.worker.feed.watching.rotated_names import age_of, log_of
from psgpu.worker.feed.watching.turns import FileTurn, Gap
from psgpu.worker.job_plan import WatchPlan
from psgpu.worker.ledger import Amendment, Ledger
from psgpu.worker.messages import Caution, Note, SkippedFile

REMEMBERED_GONE_FILES = 1000  # the newest. At twice as many, the older ones are forgotten
_LEAST_FORGOTTEN_AGE_SECONDS = 3600  # so that a file that is a little late is never taken for a forgotten one
_LONGEST_WAIT_SECONDS = 0.25  # in one call


class FileQueue:
    """It has its own copy of the ledger, which is ahead of the job's by what has been read and not yet trained."""

    def __init__(self, watch: WatchPlan, ledger: Ledger, journal: Journal, quiet_seconds: float) -> None:
        """After `quiet_seconds` without a file it says what it is waiting for."""
        self._watch = watch
        self._ledger = copy.deepcopy(ledger)
        self._journal = journal
        self._lookout = Lookout(watch.paths, watch.not_data, watch.settle_seconds)
        # The size and the time with which each file was last dealt with. Skipped ones get a new chance in each run.
        self._settled = {file.path: (file.size, file.modified) for file in ledger.files.values() if file.finished}
        self._waiting: deque[str] = deque()  # real paths of complete files
        self._vacated: set[str] = set()  # the ledger's paths that were seen without a file, or with an empty one
        self._may_forget = False  # once after each look
        self._all_seen_until = 0.0  # no file that arrived before this time is still to be found complete
        self._stopped_in = ledger.current
        self._to_journal: Sighting | None = None  # the file of the last turn, until its first pass is read
        self._obstacle = ""  # why the last look has failed
        self._obstacle_told = ""
        self._unreadable_told: set[str] = set()
        self._reminder = Reminder(quiet_seconds)

    def next(self) -> FileTurn | Gap:
        """A gap is entered in the ledger at once, and a file by `note_pass`."""
        turn = self._next()
        repeats_more = bool(self._journal.to_repeat)
        if isinstance(turn, FileTurn):
            return replace(
                turn,
                repeats_more=repeats_more,
                others_may_catch_up=self._may_catch_up(),
                earlier_passes=self._journal.earlier_passes,
            )
        self._ledger.amend(turn.amendment)
        self._reconsider_copies(turn.amendment.vacated)
        return replace(turn, catches_up=repeats_more or self._may_catch_up())

    def note_pass(self, number: int, entry: TrainedFileRecord) -> None:
        """The pass of that number has been read, and will bring the file to this state."""
        begun = None
        if file := self._to_journal:
            arrived = max(file.arrived, self._ledger.day_began)
            is_new = entry.path not in self._ledger.files
            begun = TakenFileRecord(path=entry.path, size=entry.size, arrived=arrived, first_pass=number, is_new=is_new)
            self._to_journal = None
        self._journal.add_pass(number, begun)
        self._ledger.note(entry)
        self._reminder.restart()

    def _next(self) -> FileTurn | Gap:
        has_work = bool(self._stopped_in or self._journal.to_repeat or self._waiting)
        if not (has_work and self._lookout.looked_at):
            time.sleep(min(self._lookout.seconds_to_next_look, _LONGEST_WAIT_SECONDS))
        if not self._lookout.seconds_to_next_look and (caution := self._look()):
            return Gap(event=caution)
        if not self._lookout.looked_at:
            return Gap(event=self._waiting_note())
        if self._stopped_in:
            return self._continue_file()
        if self._vacated:
            vacated = tuple(sorted(self._vacated))
            self._vacated.clear()
            return Gap(amendment=Amendment(vacated=vacated))
        if skipped := self._unreadable_entry():
            return Gap(event=skipped)
        if self._journal.to_repeat:
            return self._repeat_file()
        if amendment := self._forgetting():
            return Gap(amendment=amendment)
        if self._waiting:
            file = self._lookout.files[self._waiting[0]]
            return self._new_day(file.arrived) or self._take(self._waiting.popleft(), file)
        return self._new_day(self._all_seen_until) or Gap(event=self._waiting_note())

    def _may_catch_up(self) -> bool:
        """Whether passes that a crash has lost may be in a file that is still to have its turn.

        Any such file counts, as one that has grown or was rotated meanwhile has to settle, perhaps under a new name.
        """
        if not self._journal.is_behind:
            return False
        return not self._lookout.looked_at or any(self._is_new(*entry) for entry in self._lookout.files.items())

    def _reconsider_copies(self, vacated: tuple[str, ...]) -> None:
        """A copy that was skipped beside its log is all that is left of it now, and may have samples to train."""
        if vacated:
            logs = set(vacated)
            for path in [path for path in self._settled if path not in self._ledger.files and log_of(path) in logs]:
                del self._settled[path]

    def _look(self) -> Caution | None:
        try:
            self._lookout.look()
        except InputError as error:
            persists = str(error) == self._obstacle  # one that passes is a directory that was removed just then
            self._obstacle = str(error)
            if not persists or self._obstacle == self._obstacle_told:
                return None
            self._obstacle_told = self._obstacle
            return Caution(f"no new file can be found until this is mended: {error}")
        self._obstacle = ""
        self._obstacle_told = ""

        files = self._lookout.files
        self._settled = {path: state for path, state in self._settled.items() if path in files}
        self._vacated.update(path for path in self._ledger.files if self._is_vacant(path))
        self._unreadable_told.intersection_update(self._lookout.unreadable)
        self._may_forget = len(self._ledger.gone) >= 2 * REMEMBERED_GONE_FILES
        unsettled = [file.arrived for file in files.values() if not self._lookout.is_complete(file)]
        self._all_seen_until = min([self._lookout.looked_at, *unsettled])
        ready = {path for path, file in files.items() if self._is_new(path, file) and self._lookout.is_complete(file)}
        found_now = sorted(ready.difference(self._waiting), key=self._order)
        self._waiting = deque([*(path for path in self._waiting if path in ready), *found_now])
        return None

    def _is_vacant(self, path: str) -> bool:
        file = self._lookout.files.get(path)
        return file is None or (file.status.size == 0 and self._lookout.is_complete(file))

    def _unreadable_entry(self) -> SkippedFile | None:
        for path, cause in self._lookout.unreadable.items():
            if path not in self._unreadable_told:
                self._unreadable_told.add(path)
                return SkippedFile(path, f"{path}: {cause}")
        return None

    def _is_new(self, path: str, file: Sighting) -> bool:
        return self._settled.get(path) != (file.status.size, file.status.modified)

    def _order(self, path: str) -> tuple[object, ...]:
        """New names go before known ones, and a log after its rotated files, so that older samples come first."""
        file = self._lookout.files[path]
        day = self._day_of(max(file.arrived, self._ledger.day_began))
        own_place = natural_order(file.location.path)
        if log_of(path) != path and (log := self._lookout.files.get(log_of(path))):
            place_in_rotation = (-age_of(path), 0, own_place)  # a dated name has no age, and goes by its date
            return day, log_of(path) in self._ledger.files, natural_order(log.location.path), place_in_rotation
        return day, path in self._ledger.files, own_place, (0, 1, own_place)

    def _day_of(self, moment: float) -> int:
        offset = self._watch.day_offset
        return 0 if offset is None else int((moment - offset) // DAY_SECONDS)

    def _new_day(self, moment: float) -> Gap | None:
        is_later_day = self._day_of(moment) > self._day_of(self._ledger.day_began)
        return Gap(amendment=Amendment(new_day=moment)) if is_later_day else None

    def _continue_file(self) -> FileTurn | Gap:
        entry = self._ledger.files[self._stopped_in]
        self._stopped_in = ""
        if self._journal.to_repeat and self._journal.to_repeat[0].path == entry.path:  # it stopped in its first pass
            self._journal.to_repeat.popleft()
        file = self._lookout.files.get(entry.path)
        if file is None:
            reason = f"{entry.path}: gone since the job stopped in it, after {entry.samples:,} samples"
            return Gap(event=SkippedFile(entry.path, reason))
        return self._take(entry.path, file) if file.status.size == entry.size else Gap()  # else it has to settle

    def _repeat_file(self) -> FileTurn | Gap:
        taken = self._journal.to_repeat[0]
        if gap := self._new_day(taken.arrived):
            return gap
        if taken.is_new and taken.path in self._ledger.files:  # the job had seen that file leave
            self._settled.pop(taken.path, None)
            return Gap(amendment=Amendment(vacated=(taken.path,)))
        self._journal.to_repeat.popleft()
        file = self._lookout.files.get(taken.path)
        if file is None:
            reason = f"{taken.path}: taken after the checkpoint and gone, so the model lacks its samples for now"
            return Gap(event=SkippedFile(taken.path, reason))
        if file.status.size != taken.size or not self._is_new(taken.path, file):
            return Gap()  # it has to settle, or has had its turn
        return self._take(taken.path, file._replace(arrived=taken.arrived))

    def _take(self, path: str, file: Sighting) -> FileTurn | Gap:
        if path in self._waiting:
            self._waiting.remove(path)
        self._settled[path] = (file.status.size, file.status.modified)
        if not file.status.size and any(old.path == path for old in self._ledger.gone.values()):
            return Gap()  # a log that has just been rotated
        try:
            content = FileContent(path, self._watch.later_files.describe(file.location, file.status))
            turn: FileTurn | Gap = judge(content, self._ledger, self._lookout.files)
        except InputError as error:
            turn = Gap(event=SkippedFile(path, str(error)))
        if file.has_changed():  # so the verdict may be about another file. The next look finds it again
            del self._settled[path]
            return Gap()
        if isinstance(turn, FileTurn):
            self._to_journal = file
        elif self._changes_owner(path, turn.amendment):  # it may have samples to train, and its old name another file
            for changed in (path, *turn.amendment.vacated):
                self._settled.pop(changed, None)
            self._waiting.appendleft(path)
        return turn

    def _changes_owner(self, path: str, amendment: Amendment) -> bool:
        owner = self._ledger.files.get(path)
        return bool(amendment.vacated) or any(not owner or file.number != owner.number for file in amendment.placed)

    def _forgetting(self) -> Amendment | None:
        """A file that still waits must not become too old by it."""
        if not self._may_forget:
            return None
        self._may_forget = False
        untrained = [file for path, file in self._lookout.files.items() if self._is_new(path, file)]
        long_ago = time.time_ns() - _LEAST_FORGOTTEN_AGE_SECONDS * 10**9
        limit = min([long_ago, *(file.status.modified for file in untrained)])
        gone = sorted(self._ledger.gone.values(), key=lambda file: file.modified)
        forgotten = [file for file in gone[:-REMEMBERED_GONE_FILES] if file.modified < limit]
        if not forgotten:
            return None
        return Amendment(forgotten=tuple(file.number for file in forgotten), forgotten_until=forgotten[-1].modified)

    def _waiting_note(self) -> Note | None:
        if not self._reminder.take_if_due():
            return None
        reasons = [self._obstacle] if self._obstacle else self._lookout.reasons_to_wait()
        silence = f"nothing to train on for {self._reminder.seconds:,.0f} s in {listing(self._watch.paths, 8)}"
        return Note("; ".join([silence, *reasons]))
