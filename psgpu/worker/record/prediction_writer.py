"""Turning the predictions of finished steps into one worker's part of predictions.parquet."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.dump import lines
from psgpu.dump.predictions import PredictionPart
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import Phase


class PredictionWriter:
    def __init__(self, plan: JobPlan, rank: Rank) -> None:
        self._part = PredictionPart(plan.output, rank.worker)
        self._file_names = lines.file_names(plan.data.files[Phase.PREDICT])

    def write(self, samples: Samples, real: NDArray[np.bool_], predictions: Tensor) -> None:
        """`predictions` has one value for each entry of `real`, which is false for padding."""
        own = predictions.numpy()[real.reshape(-1)]
        self._part.write(lines.instance_ids(samples, self._file_names), own, samples.origin)

    def close(self) -> None:
        self._part.close()
