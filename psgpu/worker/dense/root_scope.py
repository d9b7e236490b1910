"""The root scope: the job's one copy of the dense variables and the statistics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.distributed.collectives import Group
from psgpu.errors import InputError, listing, nearest


class RootScope:
    """Every worker keeps it, alike. Its statistic variables are zero on the workers when a pass starts."""

    def __init__(self, model: nn.Module, stat_vars: Sequence[str], group: Group, own: Collection[str] | None) -> None:
        """`own` names the variables of this process, if it is one stage of several."""
        self._model, self._group, self._own = model, group, own
        buffers = dict(model.named_buffers())
        for name in stat_vars:
            if name not in buffers:
                known = listing(list(buffers)) or "none"
                raise InputError(
                    f'--stat-vars: the model has no buffer "{name}".{nearest(name, buffers)} Buffers: {known}'
                )
        for tensor in self._only_own(dict(model.named_parameters()) | buffers).values():
            self._copy_from_first(tensor)
        self.totals = self._only_own({name: buffers[name].clone() for name in stat_vars})
        self.discard()

    def _only_own(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in named.items()
            if isinstance(value, Tensor) and (self._own is None or name in self._own)
        }

    @torch.no_grad()
    def merge(self) -> None:
        """Add the workers' statistic variables in, and take other buffers from worker 0."""
        for name, buffer in self._only_own(dict(self._model.named_buffers())).items():
            if name in self.totals:
                self.totals[name] += self._group.sum(buffer.contiguous())
            else:
                self._copy_from_first(buffer)
        self.discard()

    @torch.no_grad()
    def discard(self) -> None:
        for name in self.totals:
            self._model.get_buffer(name).zero_()

    def variables(self) -> dict[str, Tensor]:
        return self._only_own(dict(self._model.named_buffers()) | self._model.state_dict() | self.totals)

    @torch.no_grad()
    def _copy_from_first(self, tensor: Tensor) -> None:
        if self._group.size > 1:
            shared = tensor.detach().contiguous()
            self._group.broadcast(shared)
            tensor.copy_(shared)
