"""What is left of a step for the records."""

from typing import NamedTuple

from torch import Tensor


class Outcome(NamedTuple):
    logits: Tensor  # [batch] for one target, and [batch, targets] for several
    labels: Tensor  # these two as in `Batch`
    labelled: Tensor
    show: Tensor
    real: Tensor  # false for padding
    captured: list[Tensor]  # for the dump, from `Capture.take`


class OpenChunk(NamedTuple):
    """The first steps of a chunk, which are dumped and not yet counted. A sum's rounding depends on its chunk."""

    steps: int
    outcomes: list[Outcome]  # one may hold several steps' rows
