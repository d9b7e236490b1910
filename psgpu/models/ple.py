"""Progressive layered extraction: at each level, a target mixes experts of its own with shared ones."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from psgpu.models.arguments import check_layer_options, checked_count, checked_sizes
from psgpu.models.dnn import HIDDEN
from psgpu.models.layers import Layer
from psgpu.models.model_schema import ModelSchema
from psgpu.models.multi_task import Gate, Logits, MultiTask, one_each, tower_levels


class Ple(MultiTask):
    """Each size in `hidden` is a level of experts with one layer: `experts` for each target, and `shared` for all."""

    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        experts: int = 1,
        shared: int = 2,
        tower: Sequence[int] = (64,),
        dense_norm: bool = False,
    ) -> None:
        super().__init__(schema, dense_norm)
        check_layer_options(dropout, batch_norm)
        targets = len(schema.targets)
        counts = [checked_count("experts", experts)] * targets + [checked_count("shared", shared)]
        widths = [self.input_dim, *checked_sizes("hidden", hidden, may_be_empty=False)]
        tower_widths = [widths[-1], *checked_sizes("tower", tower)]
        for number, (inputs, outputs) in enumerate(pairwise(widths), start=1):
            new_expert = partial(Layer, inputs, outputs, dropout, batch_norm)
            groups = [Experts(new_expert() for _ in range(count)) for count in counts]
            self.levels.append(Extraction(inputs, groups, last=number == len(widths) - 1))
        self.levels.extend(tower_levels(targets, tower_widths, dropout, batch_norm))
        self.levels.append(Logits(targets, tower_widths[-1]))


class Experts(nn.ModuleList):
    def forward(self, weight: Tensor, input: Tensor) -> Tensor:
        """Return [batch, experts, width]."""
        return torch.stack([expert(weight, input) for expert in self], 1)


class Extraction(nn.Module):
    """Groups, inputs and outputs are each target's and then the shared one. The `last` level has no shared output."""

    def __init__(self, inputs: int, groups: Sequence[Experts], last: bool) -> None:
        super().__init__()
        *own_counts, shared_count = map(len, groups)
        self.groups = nn.ModuleList(groups)
        self.gates = nn.ModuleList(Gate(inputs, count + shared_count) for count in own_counts)
        self.shared_gate = None if last else Gate(inputs, sum(own_counts) + shared_count)

    def forward(self, weight: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        inputs = one_each(given, len(self.groups))
        outputs = [group(weight, input) for group, input in zip(self.groups, inputs, strict=True)]
        mixed = [
            gate(inputs[target], torch.cat([outputs[target], outputs[-1]], 1)) for target, gate in enumerate(self.gates)
        ]
        if self.shared_gate is not None:
            mixed.append(self.shared_gate(inputs[-1], torch.cat(outputs, 1)))
        return tuple(mixed)
