"""Behaviour Sequence Transformer: the candidate and the keys of a sequence all attend to each other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psgpu.models.arguments import checked_count
from psgpu.models.batch import Batch, SequenceBatch
from psgpu.models.dnn import HIDDEN, Dnn
from psgpu.models.model_schema import ModelSchema, SequenceSchema
from psgpu.models.sequences import ages_of, query_of, require_queries


class Bst(Dnn):
    """The perceptron sees what `dnn`'s does, and what a transformer makes of the candidate."""

    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        heads: int = 2,
        blocks: int = 1,
        dense_norm: bool = False,
    ) -> None:
        require_queries("bst", schema)
        heads = checked_count("heads", heads)
        blocks = checked_count("blocks", blocks)
        super().__init__(schema, hidden, dropout, batch_norm, dense_norm)
        self.encoders = nn.ModuleList(Encoder(sequence, heads, blocks) for sequence in schema.sequences)

    def feature_dim(self) -> int:
        return super().feature_dim() + sum(sequence.width for sequence in self.schema.sequences)

    def features(self, batch: Batch) -> list[Tensor]:
        features = super().features(batch)
        for sequence, encoder in zip(self.schema.sequences, self.encoders, strict=True):
            features.append(encoder(batch.sequences[sequence.name], query_of(sequence, batch)))
        return features


class Encoder(nn.Module):
    def __init__(self, sequence: SequenceSchema, heads: int, blocks: int) -> None:
        super().__init__()
        self.ages = nn.Embedding(sequence.length + 1, sequence.width)  # the candidate's age is 0
        nn.init.normal_(self.ages.weight, std=0.02)  # larger ones would drown the rows, which start small
        self.blocks = nn.ModuleList(Block(sequence.width, heads) for _ in range(blocks))

    def forward(self, sequence: SequenceBatch, query: Tensor) -> Tensor:
        """Return the output [batch, width] at the candidate's place, which is in front of the keys."""
        ages = ages_of(sequence)
        tokens = torch.cat([query[:, None], sequence.embeddings], 1) + self.ages(nn.functional.pad(ages, (1, 0)))
        present = nn.functional.pad(ages > 0, (1, 0), value=True)  # so no softmax is empty
        *earlier, last = self.blocks
        for block in earlier:
            tokens = block(tokens, tokens, present)
        encoded: Tensor = last(tokens[:, :1], tokens, present)
        return encoded.squeeze(1)


class Block(nn.Module):
    """Attention, then a perceptron for each token. Each adds to its input, and is followed by a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        inner = heads * -(-width // heads)  # embed_w makes most widths odd, so they are rounded up
        self.query = nn.Linear(width, inner)
        self.key = nn.Linear(width, inner, bias=False)  # the softmax would cancel a bias
        self.value = nn.Linear(width, inner)
        self.output = nn.Linear(inner, width)
        self.perceptron = nn.Sequential(nn.Linear(width, 4 * width), nn.LeakyReLU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, wanted: Tensor, tokens: Tensor, present: Tensor) -> Tensor:
        """Return new values for the `wanted` ones of `tokens` [batch, places, width]. `present` is [batch, places]."""
        query, key, value = (
            projected.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projected in (self.query(wanted), self.key(tokens), self.value(tokens))
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=present[:, None, None])
        mixed = self.norms[0](wanted + self.output(attended.transpose(1, 2).flatten(2)))
        result: Tensor = self.norms[1](mixed + self.perceptron(mixed))
        return result
