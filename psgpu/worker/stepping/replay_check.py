"""Undoing an eager step, and comparing its effects with those of a CUDA graph's replay."""

import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from psgpu.embedding.backend import Cache
from psgpu.table.layout import Layout
from psgpu.worker.dense.dense_step import ChangedTensors
from psgpu.worker.feed.dealing.steps import Step

# Both ways run the same kernels, but some of torch's add in no fixed order. Adam magnifies that where a gradient is
# nearly 0, so the parameters are judged as a whole. Its moments show a gradient's scale, which its first step hides.
_OUTPUT_TOLERANCE = 1e-3  # of an output's norm
_CHANGE_TOLERANCE = 2e-2  # of the norm of what the step has changed
_ROUNDING = 1e-6  # of the norm of the result

Compared = dict[str, list[Tensor]]  # by a name for messages


class ReplayCheck:
    """Made before a step. Of the caches it copies only the batch's rows, as a whole copy may not fit."""

    def __init__(self, changed: ChangedTensors, caches: Sequence[Cache], layouts: Sequence[Layout], step: Step) -> None:
        self._changed = changed
        self._caches = caches
        self._layouts = layouts
        self._places = [plan.targets[plan.targets >= 0].long() for plan in step.plans]
        self._tensors_before = changed.copies()
        self._rows_before = self._batch_rows()
        self._after_eager: Compared = {}
        self._eager_outputs: Mapping[str, Tensor] = {}

    def undo(self, eager_outputs: Mapping[str, Tensor]) -> None:
        """Note what the eager step has done, and put everything back. The outputs' names are for messages."""
        self._eager_outputs = eager_outputs
        self._after_eager = self._compared(self._changed.copies(), self._batch_rows())
        for tensor, before in zip(self._changed.all(), self._tensors_before.all(), strict=True):
            tensor.detach().copy_(before)
        for cache, places, before in zip(self._caches, self._places, self._rows_before, strict=True):
            cache.rows.index_copy_(0, places, before)

    def disagreement(self, replayed_outputs: Mapping[str, Tensor]) -> str | None:
        """Name the first thing in which the replay differs from the eager step."""
        for name, output in self._eager_outputs.items():
            if _distance([replayed_outputs[name]], [output]) > _OUTPUT_TOLERANCE * _norm([output]):
                return name
        before = self._compared(self._tensors_before, self._rows_before)
        for name, found in self._compared(self._changed, self._batch_rows()).items():
            expected = self._after_eager[name]
            allowed = _CHANGE_TOLERANCE * _distance(expected, before[name]) + _ROUNDING * _norm(expected)
            if _distance(found, expected) > allowed:
                return name
        return None

    def _batch_rows(self) -> list[Tensor]:
        return [cache.rows.index_select(0, places) for cache, places in zip(self._caches, self._places, strict=True)]

    def _compared(self, tensors: ChangedTensors, rows: Sequence[Tensor]) -> Compared:
        """Pick what the model's code can affect. A row's show, click and slot would drown the change of its weights."""
        compared = {f'"{name}"': [buffer] for name, buffer in tensors.buffers.items()}
        compared["the parameters"] = tensors.parameters
        compared["the dense optimizer's state"] = tensors.moments
        tables = list(zip(rows, self._layouts, strict=True))
        compared["the embeddings"] = [own[:, layout.weights : layout.embed_state] for own, layout in tables]
        compared["the sparse rules' state"] = [own[:, words] for own, layout in tables for words in layout.moments()]
        return compared


def _distance(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    return _norm(tensor.detach().double() - other.double() for tensor, other in zip(tensors, others, strict=True))


def _norm(tensors: Iterable[Tensor]) -> float:
    """The Euclidean one of all together. What is not finite counts as 0: the job reports that by itself."""
    return math.hypot(*(float(tensor.double().nan_to_num(nan=0, posinf=0, neginf=0).norm()) for tensor in tensors))
