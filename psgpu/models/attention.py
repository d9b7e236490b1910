"""DIN's attention: a small perceptron weighs each key of a sequence against a query, such as the candidate item."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from psgpu.models.batch import SequenceBatch
from psgpu.models.sequences import ages_of

ATTENTION = (32,)
_PACKED_BELOW = 0.6  # with a smaller share of places filled, picking the keys out costs less than it saves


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
        ages = ages_of(sequence)
        # Only a CPU can look at the lengths for free. A GPU's step and a compiled one keep their shapes.
        if keys.is_cpu and not torch.compiler.is_compiling() and ages.count_nonzero() < _PACKED_BELOW * ages.numel():
            return self._without_empty_places(keys, ages, query)
        scores = self._scores(self._first_layer(keys, query), ages.clamp(min=1))
        # With -inf, an empty sequence would get NaN. So it gets equal weights, on keys that are all zero.
        weights = scores.masked_fill(ages == 0, torch.finfo(scores.dtype).min).softmax(1)
        return (weights[:, :, None] * keys).sum(1)

    def _without_empty_places(self, keys: Tensor, ages: Tensor, query: Tensor) -> Tensor:
        """The same, computed on one list of the keys that the samples have."""
        places = ages.flatten().nonzero().squeeze(1)
        samples = places // ages.shape[1]
        present = keys.flatten(0, 1).index_select(0, places)
        queries = query.index_select(0, samples)
        first = self.first(torch.cat([queries, present, queries * present], 1))
        scores = self._scores(first, ages.flatten().index_select(0, places))
        by_place = scores.new_full([ages.numel()], torch.finfo(scores.dtype).min).index_copy(0, places, scores)
        weights = by_place.view_as(ages).softmax(1).flatten().index_select(0, places)
        weighted = weights[:, None] * present
        return weighted.new_zeros(query.shape).index_add(0, samples, weighted)

    def _scores(self, first: Tensor, ages: Tensor) -> Tensor:
        """Return a score for each key, from the first layer's outputs and from its age, which is at least 1."""
        hidden = first.relu_()
        for layer in self.later:
            hidden = layer(hidden).relu()
        scores: Tensor = self.score(hidden).squeeze(-1) - self.recency * ages.log()
        return scores

    def _first_layer(self, keys: Tensor, query: Tensor) -> Tensor:
        """Return first(cat(query, key, query * key)) for every key, without that concatenation.

        A·q + B·k + C·(q * k) is A·q + (B + C·diag(q))·k, so each sample has one bias and one matrix for all its keys.
        """
        of_query, of_key, of_product = self.first.weight.T.contiguous().chunk(3)
        biases = torch.addmm(self.first.bias, query, of_query)
        matrices = torch.addcmul(of_key, query[:, :, None], of_product)
        return torch.baddbmm(biases[:, None], keys, matrices)
