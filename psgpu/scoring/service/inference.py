"""What the Open Inference Protocol asks of a server, whichever way a request has come."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.errors import InputError, JobError, listing, nearest, warn
from psgpu.rpc import wire
from psgpu.schema import Schema
from psgpu.scoring.inputs.model_inputs import ANY_SIZE
from psgpu.scoring.inputs.tensors import Header, Tensors
from psgpu.scoring.model_version import ModelVersion
from psgpu.scoring.served_model import ServedModel
from psgpu.scoring.service.slot_counts import SlotCounts

SERVER_NAME = "psgpu-score"
PLATFORM = "psgpu"
EXTENSIONS = ("binary_tensor_data",)
PREDICTION = "prediction"
OUTPUT_TYPE = "FP32"
ID_PARAMETER = "publication_id"  # a number alone does not name one, as its directory may be cleared and filled again

_MOST_TRACEBACKS = 10


class Scored(NamedTuple):
    version: ModelVersion
    outputs: dict[str, NDArray[np.float32]]


class ModelDescription(NamedTuple):
    version: ModelVersion
    inputs: list[Header]
    outputs: list[Header]


class Inference:
    """Safe from any thread. A request names the model, and a version or else an empty text for the one served."""

    def __init__(self, name: str, served: ServedModel) -> None:
        self.name = name
        self.slot_counts = SlotCounts()
        self.is_stopping = False
        self._served = served
        self._tracebacks = 0

    @property
    def is_ready(self) -> bool:
        return self._served.version is not None and not self.is_stopping

    def has_ready(self, name: str, version: str) -> bool:
        try:
            self._version(name, version)
        except (wire.NotFound, wire.Unavailable):
            return False
        return self.is_ready

    def describe(self, name: str, version: str) -> ModelDescription:
        served = self._version(name, version)
        schema = served.model.schema
        targets = len(schema.targets)
        outputs = [Header(PREDICTION, OUTPUT_TYPE, (ANY_SIZE, targets) if targets > 1 else (ANY_SIZE,))]
        outputs += [Header(label, OUTPUT_TYPE, (ANY_SIZE,)) for label in _label_outputs(schema)]
        return ModelDescription(served, served.reading.requests.inputs.described(), outputs)

    def infer(self, name: str, version: str, tensors: Tensors, wanted: Sequence[str]) -> Scored:
        """Return the `wanted` outputs, or without any all of them."""
        served = self._version(name, version)
        labels = _label_outputs(served.model.schema)
        for output in wanted:
            if output != PREDICTION and output not in labels:
                known = [PREDICTION, *labels]
                raise InputError(
                    f'the model has no output "{output[:200]}".{nearest(output[:200], known)} Outputs: {listing(known)}'
                )
        samples = served.reading.requests.parse(tensors)
        try:
            predictions, counts = served.score(samples)
        except (JobError, MemoryError):
            raise
        except Exception as error:
            raise self._model_failure(error) from None
        if not np.isfinite(predictions).all():
            row = np.argwhere(~np.isfinite(predictions))[0, 0]
            raise JobError(f"row {row}: the model's prediction is NaN or Inf. Is one of its numbers far too large?")
        self.slot_counts.add(served.reading.columns, counts)
        served.reading.unknown_slots.judge(counts, samples)

        outputs = {}
        for output in wanted or [PREDICTION, *labels]:
            is_whole = output == PREDICTION or predictions.ndim == 1
            outputs[output] = predictions if is_whole else predictions[:, labels[output]]
        return Scored(served, outputs)

    def _version(self, name: str, version: str) -> ModelVersion:
        if name != self.name:
            raise wire.NotFound(f'there is no model "{name[:200]}"; this server has "{self.name}"')
        served = self._served.version
        if served is None:
            raise wire.Unavailable(f'the model "{name}" is not ready: no base has been loaded yet')
        if version and version != str(served.number):
            raise wire.NotFound(f'the model "{name}" is at version {served.number}, and not at "{version[:200]}"')
        return served

    def _model_failure(self, error: Exception) -> JobError:
        """It is a bug, in a user's model or here. The log gets the first few tracebacks."""
        self._tracebacks += 1
        if self._tracebacks <= _MOST_TRACEBACKS:
            warn(f"the model has failed on a request:\n{''.join(traceback.format_exception(error))}")
        return JobError(f"the model has failed: {type(error).__name__}: {error}")


def _label_outputs(schema: Schema) -> dict[str, int]:
    """Return each label's column of the predictions."""
    return {target.name: column for column, target in enumerate(schema.targets) if target.name != PREDICTION}
