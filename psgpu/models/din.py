"""Deep Interest Network: the perceptron also sees each sequence, weighted by how its keys suit the candidate."""

from collections.abc import Sequence

from torch import Tensor, nn

from psgpu.models.arguments import checked_sizes
from psgpu.models.attention import ATTENTION, Attention
from psgpu.models.batch import Batch
from psgpu.models.dnn import HIDDEN, Dnn
from psgpu.models.model_schema import ModelSchema
from psgpu.models.sequences import query_of, require_queries


class Din(Dnn):
    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        attention: Sequence[int] = ATTENTION,
        dense_norm: bool = False,
    ) -> None:
        require_queries("din", schema)
        attention = checked_sizes("attention", attention, may_be_empty=False)
        super().__init__(schema, hidden, dropout, batch_norm, dense_norm)
        self.attentions = nn.ModuleList(Attention(sequence.width, attention) for sequence in schema.sequences)

    def feature_dim(self) -> int:
        return self.schema.input_dim + 2 * sum(sequence.width for sequence in self.schema.sequences)

    def features(self, batch: Batch) -> list[Tensor]:
        features = [*(table.flatten(1) for table in batch.embeddings), batch.dense]
        for sequence, attention in zip(self.schema.sequences, self.attentions, strict=True):
            query = query_of(sequence, batch)
            interest = attention(batch.sequences[sequence.name], query)
            features += [interest, interest * query]  # a perceptron is slow to learn a product
        return features
