"""One checkpoint's or publication's way from raw columns to predictions."""

import numpy as np
import torch
from numpy.typing import NDArray

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, length_columns
from psgpu.data.samples import Samples
from psgpu.models.batch import Batch
from psgpu.schema import Schema
from psgpu.scoring.inputs.frames import FrameParser
from psgpu.scoring.inputs.request_parser import RequestParser
from psgpu.scoring.pooling import KeyCounts, Pooling, Pull
from psgpu.scoring.trained_model import CPU, TrainedModel
from psgpu.scoring.unknown_slots import UnknownSlots


class Reading:
    """How callers' columns are read. The versions with one schema share it, and so give each warning once."""

    def __init__(self, schema: Schema, most_rows: int) -> None:
        """A request may have `most_rows`."""
        self.frames = FrameParser(schema)
        self.requests = RequestParser(schema, most_rows)
        self.columns = self.requests.columns
        self.unknown_slots = UnknownSlots(self.columns)


class ModelVersion:
    """Its dense model never changes, though a later delta changes the rows that it pulls. Safe from any thread."""

    def __init__(self, stored: Checkpoint, model: TrainedModel, reading: Reading, pull: Pull) -> None:
        self.id = stored.manifest.id
        self.number = number_of(stored)
        self.model = model
        self.reading = reading
        self._pooling = Pooling(reading.columns, model.settings.use_cvm, pull)
        self._other_columns = slice(DENSE, length_columns(model.schema).stop)

    def score(self, samples: Samples) -> tuple[NDArray[np.float32], KeyCounts]:
        """Return the predictions, [rows] or for several targets [rows, targets], and how many keys were found."""
        lookups, counts = self._pooling.lookups(samples)
        if not len(samples):
            return self.no_predictions(), counts
        values = samples.values
        tensors = [
            torch.from_numpy(values[:, LABEL]),
            torch.from_numpy(values[:, SHOW]),
            torch.from_numpy(values[:, WEIGHT]),
            torch.from_numpy(np.ascontiguousarray(values[:, self._other_columns])),
            torch.from_numpy(np.ones(len(samples), np.bool_)),
            *lookups,
        ]
        if self.model.device != CPU:
            tensors = [tensor.to(self.model.device) for tensor in tensors]
        click, show, weight, others, real, *lookups = tensors
        batch = Batch.of_values(self.model.schema, click=click, show=show, weight=weight, others=others, real=real)
        return self.model.predictions(batch.with_lookups(lookups)).numpy(force=True), counts

    def no_predictions(self) -> NDArray[np.float32]:
        targets = len(self.model.schema.targets)
        return np.empty((0, targets) if targets > 1 else 0, np.float32)


def number_of(stored: Checkpoint) -> int:
    """That in its directory's name, which its manifest lacks if it was written by psgpu-table."""
    name = stored.directory.name
    return int(name) if name.isdecimal() else stored.manifest.sequence
