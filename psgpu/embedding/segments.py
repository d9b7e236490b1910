"""A batch's occurrences as segments, one for each distinct row, so that merging needs no atomics.

A segment's terms are added one after another, so a frequent key would keep the whole launch waiting. Earlier launches
therefore add up its *chunks* side by side. At level k, a segment longer than FAN_IN**k is cut into chunks of that span,
and each is the sum of up to FAN_IN chunks of the level below. Level 0 is the terms themselves.

Chunks are counted from their segment's start, so the order of a sum depends on nothing but the segment's own terms.
"""

from typing import NamedTuple

from torch import Tensor

FAN_IN_BITS = 5
FAN_IN = 1 << FAN_IN_BITS  # the most values that are added one after another


class Segments(NamedTuple):
    """The occurrences, stably sorted by distinct row. Unused ones come last, and lie in no segment."""

    terms: Tensor  # int32 [occurrences]: the bag of each
    rows: Tensor  # int32 [occurrences]: the distinct row of each, or `distinct` if it is unused
    starts: Tensor  # int32 [distinct + 1] into both; any segment may be empty
    longest: int  # a bound on a segment's length that holds for every batch
    factors: Tensor | None = None  # float32 [occurrences]: those of the routing, in this order

    @property
    def levels(self) -> int:
        """How many levels of chunks the longest segment could need."""
        levels = 0
        while FAN_IN ** (levels + 1) < self.longest:
            levels += 1
        return levels

    def chunks(self, level: int) -> int:
        """How many chunks a level has room for: two in each window of its span."""
        span: int = FAN_IN**level
        return 2 * ((len(self.terms) + span - 1) // span)
