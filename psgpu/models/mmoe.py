"""Multi-gate mixture of experts: all targets share the experts, and each has a gate and a tower of its own."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from psgpu.models.arguments import check_layer_options, checked_count, checked_sizes
from psgpu.models.dnn import HIDDEN
from psgpu.models.layers import Layer
from psgpu.models.model_schema import ModelSchema
from psgpu.models.multi_task import Gate, Logits, MultiTask, tower_levels


class Mmoe(MultiTask):
    """Each expert has the `hidden` layers."""

    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        experts: int = 4,
        tower: Sequence[int] = (64,),
        dense_norm: bool = False,
    ) -> None:
        super().__init__(schema, dense_norm)
        check_layer_options(dropout, batch_norm)
        experts = checked_count("experts", experts)
        expert_widths = [self.input_dim, *checked_sizes("hidden", hidden, may_be_empty=False)]
        tower_widths = [expert_widths[-1], *checked_sizes("tower", tower)]
        targets = len(schema.targets)
        self.levels.append(Mixture(targets, experts, expert_widths, dropout, batch_norm))
        self.levels.extend(tower_levels(targets, tower_widths, dropout, batch_norm))
        self.levels.append(Logits(targets, tower_widths[-1]))


class Mixture(nn.Module):
    def __init__(self, targets: int, experts: int, widths: Sequence[int], dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            Expert(Layer(inputs, outputs, dropout, batch_norm) for inputs, outputs in pairwise(widths))
            for _ in range(experts)
        )
        self.gates = nn.ModuleList(Gate(widths[0], experts) for _ in range(targets))

    def forward(self, weight: Tensor, input: Tensor) -> tuple[Tensor, ...]:
        outputs = torch.stack([expert(weight, input) for expert in self.experts], 1)
        return tuple(gate(input, outputs) for gate in self.gates)


class Expert(nn.ModuleList):
    def forward(self, weight: Tensor, values: Tensor) -> Tensor:
        for layer in self:
            values = layer(weight, values)
        return values
