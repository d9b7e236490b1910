"""The importance of each input column for each label, on samples that are in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from psgpu.analysis.importance_estimates import Baseline, Blocks
from psgpu.analysis.importance_file import FeatureImportance, LabelImportance
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.data.columns import SHOW, Columns
from psgpu.data.samples import MAX_KEYS_IN_SLOT, Samples
from psgpu.errors import JobError, listing, warn
from psgpu.native.key_index import KeyIndex
from psgpu.schema import Target
from psgpu.scoring.importance.shuffling import InputColumn, Shuffler, input_columns
from psgpu.scoring.model_rows import pull_of_chosen_keys
from psgpu.scoring.sample_scorer import SampleScorer
from psgpu.scoring.trained_model import TrainedModel


@dataclass(frozen=True, kw_only=True)
class LabelledSamples:
    columns: Columns
    samples: Samples  # in a random order
    labels: Floats  # [samples, targets]; NaN where one is missing, and rates if the data counts clicks


class Measurement:
    """Computes on the CPU, and holds only the rows of the tables that these samples need."""

    def __init__(
        self, stored: Checkpoint, model: str, data: LabelledSamples, *, repeats: int, batch_size: int, threads: int
    ) -> None:
        """`model` says where the class is. This sets the number of torch's threads."""
        torch.set_num_threads(threads)
        self._data = data
        self._batch_size = batch_size
        self._targets = data.columns.schema.targets
        self._inputs = input_columns(data.columns)
        self._blocks = Blocks(len(data.samples), repeats)
        self._shuffler = Shuffler(data.columns, data.samples, batch_size)
        pull = pull_of_chosen_keys(stored, self._needed_keys())
        self._scorer = SampleScorer(TrainedModel(stored, model), data.columns, pull)

    def run(self, on_progress: Callable[[int, int], None]) -> tuple[LabelImportance, ...]:
        """`on_progress` is told how many columns are done, and how many there are."""
        baselines = self._baselines()
        features: dict[int, list[FeatureImportance]] = {number: [] for number in baselines}
        for done, column in enumerate(self._inputs):
            on_progress(done, len(self._inputs))
            shuffled = self._shuffled_predictions(column)
            for number, baseline in baselines.items():
                feature = FeatureImportance(
                    name=column.name,
                    loss_rise=baseline.loss_rise(shuffled[:, :, number]),
                    auc_fall=baseline.auc_fall(shuffled[:, :, number]),
                    derived=tuple(column.derived),
                )
                features[number].append(feature)
        if self._shuffler.unmoved:
            warn(
                f"the importance of {listing(sorted(self._shuffler.unmoved))} is too low: some samples have kept their "
                f"own value, as another's would give a cross more than {MAX_KEYS_IN_SLOT} keys"
            )
        return tuple(
            _label_importance(target, baselines.get(number), features.get(number, []))
            for number, target in enumerate(self._targets)
        )

    def _needed_keys(self) -> KeyIndex:
        """Only crosses make keys that the samples do not have."""
        keys = KeyIndex()
        keys.insert(self._data.samples.keys.data)
        for column in self._inputs:
            if column.is_crossed:
                for repeat in range(self._blocks.repeats):
                    for batch in self._shuffler.batches(column, self._blocks.donors(repeat)):
                        keys.insert(batch.keys.data)
        return keys

    def _baselines(self) -> dict[int, Baseline]:
        """Return those of the targets that some sample has a label for, by their number."""
        samples = self._data.samples
        size = self._batch_size
        batches = (samples[start : start + size] for start in range(0, len(samples), size))
        predictions = self._predictions(batches, "nothing")
        shows = samples.values[:, SHOW].astype(np.float64) if self._data.columns.schema.click_counts else None
        baselines = {}
        for number, target in enumerate(self._targets):
            rows = ScoredRows(self._data.labels[:, number], predictions[:, number], shows)
            if not np.isnan(rows.labels).all():
                baselines[number] = Baseline(target.loss, rows, self._blocks)
        return baselines

    def _shuffled_predictions(self, column: InputColumn) -> Floats:
        """Return [repeats, samples, targets]."""
        shuffles = (
            self._shuffler.batches(column, self._blocks.donors(repeat)) for repeat in range(self._blocks.repeats)
        )
        return np.stack([self._predictions(batches, f'"{column.name}"') for batches in shuffles])

    def _predictions(self, batches: Iterable[Samples], shuffled: str) -> Floats:
        """Return [samples, targets]. `shuffled` is for the error."""
        predictions = np.concatenate([self._scorer.score(batch)[0] for batch in batches], dtype=np.float64)
        if not np.isfinite(predictions).all():
            raise JobError(f"--importance: with {shuffled} shuffled, the model predicts NaN or Inf")
        return predictions.reshape(-1, len(self._targets))


def _label_importance(
    target: Target, baseline: Baseline | None, features: Sequence[FeatureImportance]
) -> LabelImportance:
    return LabelImportance(
        name=target.name,
        loss=target.loss,
        samples=baseline.samples if baseline else 0,
        base_loss=baseline.loss if baseline else None,
        base_auc=baseline.auc if baseline else None,
        features=tuple(sorted(features, key=lambda feature: -feature.loss_rise.value)),
    )
