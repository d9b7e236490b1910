"""Undoing an eager step, and comparing its effects with those of a CUDA graph's replay."""

import math
from collections.abc import Sequence

from torch import Tensor

from psgpu.embedding.backend import Cache
from psgpu.worker.dense.dense_step import ChangedTensors
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.record.outcome import Outcome

# Both ways run the same kernels, but some of torch's add in no fixed order. Adam magnifies that where a gradient is
# nearly 0, so the parameters are judged as a whole, and the optimizer's state not at all.
_LOGITS_TOLERANCE = 1e-3  # of their norm
_CHANGE_TOLERANCE = 2e-2  # of the norm of what the step has changed
_ROUNDING = 1e-6  # of the norm of the result

Effects = dict[str, list[Tensor]]  # by a name for messages


class ReplayCheck:
    """Made before a step. Of the caches it copies only the batch's rows, as a whole copy may not fit."""

    def __init__(self, changed: ChangedTensors, caches: Sequence[Cache], step: Step) -> None:
        self._changed = changed
        self._rows = [
            (cache.rows, plan.targets[plan.targets >= 0].long()) for cache, plan in zip(caches, step.plans, strict=True)
        ]
        self._others_before = [tensor.clone() for tensor in changed.others]
        self._before = self._copies()
        self._expected: Effects = {}

    def undo(self, eager: Outcome) -> None:
        """Note what the eager step has done, and put everything back."""
        self._expected = {"the logits": [eager.logits]} | self._copies()
        for name, tensors in self._variables().items():
            _copy_each(tensors, self._before[name])
        _copy_each(self._changed.others, self._others_before)
        for (rows, targets), before in zip(self._rows, self._before["the rows"], strict=True):
            rows.index_copy_(0, targets, before)

    def disagreement(self, replayed: Outcome) -> str | None:
        """Name the first thing in which the replay differs from the eager step."""
        for name, found in ({"the logits": [replayed.logits]} | self._copies()).items():
            expected = self._expected[name]
            if name in self._before:
                allowed = _CHANGE_TOLERANCE * _distance(expected, self._before[name]) + _ROUNDING * _norm(expected)
            else:
                allowed = _LOGITS_TOLERANCE * _norm(expected)
            if _distance(found, expected) > allowed:
                return name
        return None

    def _variables(self) -> Effects:
        buffers = {f'"{name}"': [buffer] for name, buffer in self._changed.buffers.items()}
        return buffers | {"the parameters": [parameter.detach() for parameter in self._changed.parameters]}

    def _copies(self) -> Effects:
        copies = {name: [tensor.clone() for tensor in tensors] for name, tensors in self._variables().items()}
        return copies | {"the rows": [rows.index_select(0, targets) for rows, targets in self._rows]}


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _distance(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    return _norm([tensor.double() - other.double() for tensor, other in zip(tensors, others, strict=True)])


def _norm(tensors: Sequence[Tensor]) -> float:
    """The Euclidean one of all together. What is not finite counts as 0: the job reports that by itself."""
    return math.hypot(*(float(tensor.double().nan_to_num(nan=0, posinf=0, neginf=0).norm()) for tensor in tensors))
