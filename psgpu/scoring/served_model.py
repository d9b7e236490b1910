"""A whole model in this process, from one checkpoint or from publication to publication."""

from collections.abc import Callable

import torch

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.publications import with_ancestors
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.config.score_options import MOST_ROWS
from psgpu.scoring.model_rows import ModelRows
from psgpu.scoring.model_version import ModelVersion, Reading
from psgpu.scoring.pooling import Pull
from psgpu.scoring.trained_model import CPU, TrainedModel
from psgpu.system.pace import FULL_SPEED, Pace


class ServedModel:
    """Any thread may take `version`, and score with it. One thread gives it the next, as a `Follower` does."""

    def __init__(
        self,
        rows: ModelRows,
        model: str | type | None = None,
        *,
        device: torch.device = CPU,
        most_rows: int = MOST_ROWS,
        warm_up: Callable[[ModelVersion], None] = lambda version: None,
        on_first_version: Callable[[], None] = lambda: None,
    ) -> None:
        """`model` says where the class is. `warm_up` is first to get a version with new tables or a new schema."""
        self._rows = rows
        self._model_name = model
        self._device = device
        self._most_rows = most_rows
        self._warm_up = warm_up
        self._on_first_version = on_first_version
        self.version: ModelVersion | None = None

    @property
    def publication(self) -> str:
        return self.version.id if self.version else ""

    def load(self, stored: Checkpoint) -> None:
        """Take a checkpoint, a base, or a delta with all that it follows."""
        chain = with_ancestors(stored)
        warn_of_unfinished_pass(stored)
        model = TrainedModel(stored, self._model_name, self._device)
        for link in chain:
            pull = self._rows.prepare(link)(FULL_SPEED)
        self._serve(stored, model, pull)

    def prepare(self, publication: Checkpoint) -> Callable[[Pace], None]:
        earlier = self.version.model if self.version else None
        model = TrainedModel(publication, self._model_name, self._device, earlier)
        apply_rows = self._rows.prepare(publication)
        return lambda pace: self._serve(publication, model, apply_rows(pace))

    def _serve(self, stored: Checkpoint, model: TrainedModel, pull: Pull) -> None:
        earlier = self.version
        if earlier and earlier.model.schema == model.schema:
            reading = earlier.reading
        else:
            reading = Reading(model.schema, self._most_rows)
        version = ModelVersion(stored, model, reading, pull)
        if earlier is None or earlier.reading is not reading or stored.manifest.kind != "delta":
            self._warm_up(version)
        self.version = version
        if earlier is None:
            self._on_first_version()
