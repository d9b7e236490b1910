"""DCN V2, stacked: full-rank cross layers, then the perceptron."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psgpu.models.arguments import checked_count
from psgpu.models.batch import Batch
from psgpu.models.dnn import HIDDEN, Dnn
from psgpu.models.linear import Linear
from psgpu.models.model_schema import ModelSchema


class DcnV2(Dnn):
    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        crosses: int = 2,
        dense_norm: bool = False,
    ) -> None:
        super().__init__(schema, hidden, dropout, batch_norm, dense_norm)
        width = self.feature_dim()
        self.crosses = nn.ModuleList(Linear(width, width) for _ in range(checked_count("crosses", crosses, least=0)))

    def features(self, batch: Batch) -> list[Tensor]:
        first = torch.cat(super().features(batch), 1)
        crossed = first
        for cross in self.crosses:
            crossed = first * cross(crossed) + crossed
        return [crossed]
