"""Wide and deep: the perceptron plus the sum of every key's embed_w."""

from torch import Tensor

from psgpu.models.batch import Batch
from psgpu.models.dnn import Dnn
from psgpu.models.lr import wide_terms


class WideDeep(Dnn):
    def shortcuts(self, batch: Batch) -> list[Tensor]:
        return wide_terms(self.schema, batch)
