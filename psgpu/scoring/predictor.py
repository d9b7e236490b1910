"""`psgpu.load`: a model and its tables in this process."""

import os
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.publications import check_followable
from psgpu.errors import InputError
from psgpu.models.model_schema import ModelSchema
from psgpu.scoring.model_rows import OwnRows
from psgpu.scoring.model_version import ModelVersion
from psgpu.scoring.served_model import ServedModel
from psgpu.server.follower import Follower
from psgpu.system.storage import locate


class Predictor:
    """Computes on the CPU. Safe from any thread, if the model's own forward is."""

    def __init__(self, served: ServedModel, follower: Follower | None = None) -> None:
        """The model has a version already. Its `follower` is stopped with this."""
        self._served = served
        self._following_in = os.getpid() if follower else None
        self._stop_following = weakref.finalize(self, follower.stop) if follower else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def schema(self) -> ModelSchema:
        return ModelSchema.of(self._version.model.schema)

    @property
    def version(self) -> int:
        """The number of the publication or the checkpoint that it predicts with."""
        return self._version.number

    def predict(self, table: Any) -> NDArray[np.float32]:
        """Predict for an Arrow table, a data frame or a dict of columns: [rows], or [rows, targets] for several.

        A prediction is a probability, or for a target with a squared loss the value itself. A slot of which the tables
        hold no key is named in a warning, once.
        """
        if self._following_in not in (None, os.getpid()):
            raise InputError("a model that follows publications cannot cross a fork. Load it in the child.")
        version = self._version
        parts = []
        first_samples = None
        all_counts = None
        for samples in version.reading.frames.parse(table):
            predictions, counts = version.score(samples)
            parts.append(predictions)
            if all_counts is None:
                first_samples = samples
                all_counts = counts
            else:
                all_counts += counts
        if first_samples is not None and all_counts is not None:
            version.reading.unknown_slots.judge(all_counts, first_samples)
        return np.concatenate([version.no_predictions(), *parts])

    def close(self) -> None:
        """Stop following. It goes on predicting with what it has."""
        if self._stop_following:
            self._stop_following()

    @property
    def _version(self) -> ModelVersion:
        version = self._served.version
        assert version
        return version


def load(checkpoint: str | os.PathLike[str], model: str | type | None = None, *, follow: bool = False) -> Predictor:
    """Load a checkpoint, a job's output directory, a publication, or the newest of a directory of publications.

    `model` is its class, or says where that is now. With `follow`, a thread applies later publications.
    """
    served = ServedModel(OwnRows(), model)
    if not follow:
        served.load(open_checkpoint(checkpoint))
        return Predictor(served)
    root = locate(checkpoint)
    check_followable(root, "follow=True")
    follower = Follower(root, served, loaded=None)
    follower.start()
    if served.version is None:
        follower.stop()
        raise InputError(follower.error or f"{root}: no base has been published there")
    return Predictor(served, follower)
