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
    catches_up: bool = False  # more files follow that the job had trained on before a crash
    earlier_passes: int = 0  # that the job had read before this run


@dataclass(frozen=True, kw_only=True)
class Gap:
    """No pass. One comes several times a second while the job waits, so that it can save, publish and stop."""

    amendment: Amendment = field(default_factory=Amendment)
    event: Note | Caution | SkippedFile | None = None
    catches_up: bool = False
