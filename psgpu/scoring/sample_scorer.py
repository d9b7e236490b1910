"""From parsed samples to predictions, with rows that are only read."""

import numpy as np
import torch
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, Columns, length_columns
from psgpu.data.samples import Samples
from psgpu.models.batch import Batch
from psgpu.scoring.pooling import KeyCounts, Pooling, Pull
from psgpu.scoring.trained_model import CPU, TrainedModel


class SampleScorer:
    """Safe from any thread."""

    def __init__(self, model: TrainedModel, columns: Columns, pull: Pull) -> None:
        """The samples will be laid out as `columns` says."""
        self.model = model
        self._pooling = Pooling(columns, model.settings.use_cvm, pull)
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
