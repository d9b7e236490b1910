"""DeepFM: wide and deep, plus the dot product of every pair of slots within a table."""

from torch import Tensor

from psgpu.models.batch import Batch
from psgpu.models.sequences import tables_with_means
from psgpu.models.wide_deep import WideDeep


class DeepFm(WideDeep):
    def shortcuts(self, batch: Batch) -> list[Tensor]:
        terms = super().shortcuts(batch)
        for table, pooled in zip(self.schema.tables, tables_with_means(self.schema, batch), strict=True):
            vectors = pooled[:, :, table.embedx :]
            # The square of a sum holds each square once and the product of each pair twice.
            terms.append((vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2)
        return terms
