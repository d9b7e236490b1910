"""DIN's attention: a small perceptron weighs each key of a sequence against a query, such as the candidate item."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from psgpu.models.batch import SequenceBatch
from psgpu.models.sequences import ages_of

ATTENTION = (32,)


class Attention(nn.Module):
    """The perceptron sees query, key and their product. A linear layer can form their difference by itself."""

    def __init__(self, width: int, hidden: Sequence[int] = ATTENTION) -> None:
        super().__init__()
        self.first = nn.Linear(3 * width, hidden[0])
        self.later = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(hidden))
        self.score = nn.Linear(hidden[-1], 1, bias=False)  # the softmax would cancel a bias
        self.recency = nn.Parameter(torch.ones(1))  # a key's weight falls with this power of its age

    def forward(self, sequence: SequenceBatch, query: Tensor) -> Tensor:
        """Return the weighted mean [batch, width], which is zero for an empty sequence."""
        keys = sequence.embeddings
        hidden = self._first_layer(keys, query).relu_()
        for layer in self.later:
            hidden = layer(hidden).relu()
        ages = ages_of(sequence)
        scores = self.score(hidden).squeeze(2) - self.recency * ages.clamp(min=1).log()
        # With -inf, an empty sequence would get NaN. So it gets equal weights, on keys that are all zero.
        weights = scores.masked_fill(ages == 0, torch.finfo(scores.dtype).min).softmax(1)
        return (weights[:, :, None] * keys).sum(1)

    def _first_layer(self, keys: Tensor, query: Tensor) -> Tensor:
        """Return first(cat(query, key, query * key)) for every key, without that concatenation.

        A·q + B·k + C·(q * k) is A·q + (B + C·diag(q))·k, so each sample has one bias and one matrix for all its keys.
        """
        of_query, of_key, of_product = self.first.weight.T.contiguous().chunk(3)
        biases = torch.addmm(self.first.bias, query, of_query)
        matrices = torch.addcmul(of_key, query[:, :, None], of_product)
        return torch.baddbmm(biases[:, None], keys, matrices)
