"""Turning the predictions of finished steps into one worker's part of predictions.parquet."""

from psgpu.dump import lines
from psgpu.dump.predictions import PredictionPart
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import Phase
from psgpu.worker.record.chunk import Chunk


class PredictionWriter:
    def __init__(self, plan: JobPlan, rank: Rank) -> None:
        self._part = PredictionPart(plan.output, rank.worker, plan.schema.targets)
        self._file_names = lines.file_names(plan.data.files[Phase.PREDICT])

    def write(self, chunk: Chunk) -> None:
        samples, rows = chunk.real_samples()
        self._part.write(lines.instance_ids(samples, self._file_names), chunk.predictions_at(rows), samples.origin)

    def close(self) -> None:
        self._part.close()
