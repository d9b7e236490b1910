"""Turning the predictions of finished steps into one worker's part of predictions.parquet."""

from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.dump import lines
from psgpu.dump.predictions import PredictionPart
from psgpu.worker.feed.deal import Order
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import Phase


class PredictionWriter:
    def __init__(self, plan: JobPlan, rank: Rank) -> None:
        self._part = PredictionPart(plan.output, rank.worker)
        self._file_names = lines.file_names(plan.data.files[Phase.PREDICT])

    def write(self, samples: Samples, order: Order, predictions: Tensor) -> None:
        """`predictions` has one value for each entry of `order`, padding included."""
        flat = order.reshape(-1)
        real = flat >= 0
        own = samples[flat[real]]
        self._part.write(lines.instance_ids(own, self._file_names), predictions.numpy()[real], own.origin)

    def close(self) -> None:
        self._part.close()
