"""What comes next in a job with `--watch`: a file to train on, or a gap between two files."""

from dataclasses import dataclass, field

from psgpu.checkpoint.records import TrainedFileRecord
from psgpu.data.paths import DataFile
from psgpu.worker.ledger import Amendment
from psgpu.worker.messages import Caution, Note, SkippedFile


@dataclass(frozen=True, kw_only=True)
class FileTurn:
    file: DataFile
    entry: TrainedFileRecord  # of the file as it is now, with the samples that were trained before
    continues_pass: bool = False  # it is the unchanged file of the pass that the job stopped in
    repeats_more: bool = False  # more files follow that the job had trained on before a crash
    others_may_catch_up: bool = False  # files that are settling or waiting may hold passes that the crash has lost
    earlier_passes: int = 0  # that the job had read before this run

    def catches_up(self, passes: int, ends_file: bool) -> bool:
        """Whether a job that has read that many passes has more ahead that it had trained before a crash."""
        has_more = self.others_may_catch_up or not ends_file
        return self.repeats_more or (passes < self.earlier_passes and has_more)


@dataclass(frozen=True, kw_only=True)
class Gap:
    """No pass. One comes several times a second while the job waits, so that it can save, publish and stop."""

    amendment: Amendment = field(default_factory=Amendment)
    event: Note | Caution | SkippedFile | None = None
    catches_up: bool = False
