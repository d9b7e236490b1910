"""The root scope: the job's one copy of the dense variables and the statistic variables."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.distributed.collectives import Group, widened
from psgpu.errors import InputError, listing, nearest


class RootScope:
    """Every worker keeps it, and all keep the same.

    A *statistic variable* is a buffer that the model adds to. It is zero on the workers when a pass starts, and after
    the pass the workers' values are added to its total here. Parameters need no merging, as each step sums their
    gradients.
    """

    def __init__(self, model: nn.Module, stat_vars: Sequence[str], group: Group, own: Collection[str] | None) -> None:
        """`own` names the variables of this process, if it is one stage of several."""
        self._model = model
        self._group = group
        self._own = own
        buffers = dict(model.named_buffers())
        for name in stat_vars:
            if name not in buffers:
                known = listing(buffers) or "none"
                raise InputError(
                    f'--stat-vars: the model has no buffer "{name}".{nearest(name, buffers)} Buffers: {known}'
                )
        for tensor in self._only_own(dict(model.named_parameters()) | buffers).values():
            self._copy_from_first_worker(tensor)
        self._totals = self._only_own({name: buffers[name].clone() for name in stat_vars})
        self.zero_statistics()

    @torch.no_grad()
    def merge(self) -> None:
        """After a training pass: add the workers' statistic variables in, and take other buffers from worker 0."""
        for name, buffer in self._only_own(dict(self._model.named_buffers())).items():
            if name in self._totals:
                total = self._totals[name]
                total.copy_(widened(total) + self._group.sum(widened(buffer).contiguous()))
            else:
                self._copy_from_first_worker(buffer)
        self.zero_statistics()

    @torch.no_grad()
    def zero_statistics(self) -> None:
        """Zero the statistic variables on this worker. Their totals stay."""
        for name in self._totals:
            self._model.get_buffer(name).zero_()

    def variables(self) -> dict[str, Tensor]:
        buffers = dict(self._model.named_buffers())  # a state_dict lacks those that are not persistent
        return self._only_own(buffers | self._model.state_dict() | self._totals)

    def _only_own(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in named.items()
            if isinstance(value, Tensor) and (self._own is None or name in self._own)
        }

    @torch.no_grad()
    def _copy_from_first_worker(self, tensor: Tensor) -> None:
        if self._group.size > 1:
            shared = tensor.detach().contiguous()
            self._group.broadcast(shared)
            tensor.copy_(shared)
