"""A checkpoint from within a training pass keeps that pass's rows beside its tables, for `--resume` alone."""

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.errors import warn


def warn_of_unfinished_pass(checkpoint: Checkpoint) -> None:
    """For whoever takes the tables of a checkpoint that a user has named."""
    progress = checkpoint.manifest.progress
    if progress and progress.steps and progress.place and progress.place.phase == "train":
        warn(
            f"{checkpoint.directory} is from a job that stopped within a pass, and its tables lack that pass's "
            f"{progress.steps:,} steps. Only --resume takes them up."
        )
