"""What a job with `--watch` knows of the files that it has trained on. A checkpoint holds it beside the rows."""

from dataclasses import dataclass, field
from typing import Self

from psgpu.checkpoint.records import LedgerRecord, TrainedFileRecord


@dataclass(frozen=True, kw_only=True)
class Amendment:
    """A change to the ledger that comes without training."""

    vacated: tuple[str, ...] = ()  # paths whose files have left them
    placed: tuple[TrainedFileRecord, ...] = ()  # known files as they are now. Any other at such a path has left it
    forgotten: tuple[int, ...] = ()  # the numbers of files that are gone
    forgotten_until: int = 0
    new_day: float | None = None  # a time within the day that begins


@dataclass(kw_only=True)
class Ledger:
    files: dict[str, TrainedFileRecord] = field(default_factory=dict)  # by real path
    gone: dict[int, TrainedFileRecord] = field(default_factory=dict)  # by number, those that have left their path
    current: str = ""  # the path of the file that is being trained, if one is
    # Files that are gone are forgotten in time. None of those was modified later than this, in nanoseconds.
    forgotten_until: int = 0
    files_begun: int = 0
    samples: int = 0
    day_began: float  # a time within the present day, in seconds since the epoch
    day_samples: int = 0
    days: int = 0  # that have ended

    @classmethod
    def from_record(cls, record: LedgerRecord) -> Self:
        return cls(
            files={file.path: file for file in record.files},
            gone={file.number: file for file in record.gone},
            current=record.current,
            forgotten_until=record.forgotten_until,
            files_begun=record.files_begun,
            samples=record.samples,
            day_began=record.day_began,
            day_samples=record.day_samples,
            days=record.days,
        )

    def to_record(self) -> LedgerRecord:
        return LedgerRecord(
            files=tuple(self.files.values()),
            gone=tuple(self.gone.values()),
            current=self.current,
            forgotten_until=self.forgotten_until,
            files_begun=self.files_begun,
            samples=self.samples,
            day_began=self.day_began,
            day_samples=self.day_samples,
            days=self.days,
        )

    def note(self, file: TrainedFileRecord) -> None:
        """Record how far a file has been trained. Its `samples` may only rise."""
        earlier = self.files.get(file.path)
        new_samples = file.samples - (earlier.samples if earlier else 0)
        self.samples += new_samples
        self.day_samples += new_samples
        self.files_begun = max(self.files_begun, file.number + 1)
        self.files[file.path] = file
        self.current = "" if file.finished else file.path

    def ends_day(self, amendment: Amendment) -> bool:
        """A day without samples passes unnoticed, so that the rows do not decay while no data comes."""
        return amendment.new_day is not None and self.day_samples > 0

    def amend(self, amendment: Amendment) -> None:
        """That happens between files, so a file that was being trained has been given up."""
        self.current = ""
        for path in (*amendment.vacated, *(file.path for file in amendment.placed)):
            if left := self.files.pop(path, None):
                self.gone[left.number] = left
        for file in amendment.placed:
            del self.gone[file.number]
            self.files[file.path] = file
        for number in amendment.forgotten:
            del self.gone[number]
        self.forgotten_until = max(self.forgotten_until, amendment.forgotten_until)
        if self.ends_day(amendment):
            self.days += 1
        if amendment.new_day is not None:
            self.day_began = amendment.new_day
            self.day_samples = 0
