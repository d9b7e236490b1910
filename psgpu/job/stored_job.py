"""The output directory of a job that has finished, as its result knows it."""

import json
from typing import TYPE_CHECKING, Any

from psgpu.checkpoint.manifest import complete_numbers
from psgpu.dump.output_directory import SUMMARY
from psgpu.errors import InputError
from psgpu.job.output import parse_summary
from psgpu.system.storage import locate, reading
from psgpu.system.temporary import TemporaryDirectory

if TYPE_CHECKING:
    from psgpu.scoring.predictor import Predictor


class StoredJob:
    def __init__(
        self, output: str, summary: dict[str, Any], model_class: type | None, temporary: TemporaryDirectory | None
    ) -> None:
        self.output = output
        self._summary = json.dumps(summary)
        self._model_class = model_class
        self._temporary = temporary  # it lasts as long as something holds it
        self._predictor: Predictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds neither the loaded tables nor the temporary directory."""
        return vars(self) | {"_temporary": None, "_predictor": None}

    def __deepcopy__(self, copied: object) -> "StoredJob":
        return self

    def predictor(self) -> "Predictor":
        """Load the model on the first call."""
        if self._predictor is None:
            from psgpu.scoring.predictor import load  # it imports torch

            self._check_holds_model()
            self._predictor = load(self.output, self._model_class)
        return self._predictor

    def _check_holds_model(self) -> None:
        """Another job's model must not pass for this one's. The timings in a summary tell any two jobs apart."""
        path = locate(self.output) / SUMMARY
        with reading(path):
            summary = parse_summary(path.read()) if path.kind == "file" else None
        if json.dumps(summary) != self._summary:
            raise InputError(f"{self.output} no longer holds this job's model: it has been replaced or removed")
        if not complete_numbers(locate(self.output) / "checkpoint"):
            raise InputError("the job has kept no model to predict with, as it had checkpoint=False")
