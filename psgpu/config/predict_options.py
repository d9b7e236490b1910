"""What a user asks of `psgpu-predict`."""

from dataclasses import dataclass, fields

from psgpu.config import sections
from psgpu.config.job import JobOptions
from psgpu.config.options import GivenOptions, Options, flag, option
from psgpu.errors import InputError

IMPORTANCE_SAMPLES = 100_000


@dataclass(frozen=True, kw_only=True)
class _Predict(Options):
    section = "predict"
    checkpoint: str = option(
        metavar="DIR", help="a checkpoint, the output directory of a training job, or a published base"
    )
    data: tuple[str, ...] = option(metavar="PATH", help="files, directories, globs or URIs, with or without labels")
    model: str | None = option(None, metavar="FILE.py:Class", help="where the model's class is now, if it has moved")
    batch_size: int | None = option(None, minimum=1, maximum=2**24, help="samples in a step (default: as in training)")
    group: str | None = option(
        None, metavar="NAME", help="also give gauc, the mean AUC within each value of this column"
    )


@dataclass(frozen=True, kw_only=True)
class ImportanceOptions(Options):
    section = "importance"
    importance: bool = option(
        False,
        help="also rank the features by how much worse the model predicts when one is shuffled among the samples; "
        "needs labels, and writes importance.json",
    )
    importance_samples: int | None = option(
        None,
        minimum=2,
        maximum=10_000_000,
        help=f"measure on at most this many, drawn from all the data (default: {IMPORTANCE_SAMPLES:,}, or fewer "
        "if they are large); four times as many halve the intervals",
    )
    importance_repeats: int = option(3, minimum=1, maximum=100, help="times that each feature is shuffled")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(
    GivenOptions,
    _Predict,
    ImportanceOptions,
    sections.Output,
    sections.Files,
    sections.Workers,
    sections.Readers,
    sections.Servers,
    sections.Dump,
):
    """Everything that `psgpu-predict` takes."""

    def check(self) -> None:
        if not self.data:
            raise InputError("--data needs at least one path")
        for name in ("importance_samples", "importance_repeats"):
            if name in self.changed_names() and not self.importance:
                raise InputError(f"{flag(name)} needs --importance")

    def job_options(self) -> JobOptions:
        """Return those that it shares with training. Here `checkpoint` is the one to read, and there a switch."""
        shared = self.given_names() - {"checkpoint", "data", *(field.name for field in fields(ImportanceOptions))}
        return JobOptions(**{name: getattr(self, name) for name in shared}, checkpoint=False)
