"""The input of a model's forward."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Later releases may add fields: use them by name."""

    embeddings: tuple[Tensor, ...]  # sum-pooled [batch, slots, width] for each table, in id order
    dense: Tensor  # [batch, values]
    label: Tensor  # [batch]
    weight: Tensor  # [batch]; 0 for padding
