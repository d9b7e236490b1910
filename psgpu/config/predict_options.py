"""What a user asks of `psgpu-predict`."""

from dataclasses import dataclass

from psgpu.config import sections
from psgpu.config.job import JobOptions
from psgpu.config.options import GivenOptions, Options, option
from psgpu.errors import InputError


@dataclass(frozen=True, kw_only=True)
class _Predict(Options):
    section = "predict"
    checkpoint: str = option(metavar="DIR", help="a checkpoint, or the output directory of a training job")
    data: tuple[str, ...] = option(metavar="PATH", help="files, directories, globs or URIs, with or without labels")
    model: str | None = option(None, metavar="NAME", help="where the model's class is now, if it has moved")
    batch_size: int | None = option(None, minimum=1, maximum=2**24, help="samples in a step (default: as in training)")
    group: str | None = option(
        None, metavar="NAME", help="also give gauc, the mean AUC within each value of this column"
    )


@dataclass(frozen=True, kw_only=True)
class PredictConfig(
    GivenOptions,
    _Predict,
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

    def job_options(self) -> JobOptions:
        """Return those that it shares with training. Here `checkpoint` is the one to read, and there a switch."""
        shared = self.given_names() - {"checkpoint", "data"}
        return JobOptions(**{name: getattr(self, name) for name in shared}, checkpoint=False)
