"""One field's values, read from the cells that `index_cells` found.

The kernel loads eight bytes at a time, so the text must end in a newline that PADDING readable bytes follow.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.text_blocks import Text
from psgpu.dump.cell_index import COUNT, START, STOP, Spans
from psgpu.dump.dump_block import ABSENT, Column
from psgpu.native.jit import Pointer, at, inline, kernel, load, signed
from psgpu.native.number_text import SPACE, read_double, read_unsigned

_COLON, _COMMA, _MINUS = b":,-"
_NAN = int.from_bytes(b"nan", "little")
_INF = int.from_bytes(b"inf", "little")


class BadValue(NamedTuple):
    instance: int
    position: int  # of what is not a number; or the cell's stop, if the values are too few or too many


def read_column(text: Text, spans: Spans, instances: int) -> Column | BadValue:
    """Read one field from its spans [part, instance], or else find its first bad value."""
    counts = spans[COUNT, :instances].astype(np.int64)
    total = int(np.maximum(counts, 0).sum())
    values = np.empty(total)
    exact = np.empty(total, np.uint64)
    bad_instance, position, whole = _read_values(text, spans[START], spans[STOP], counts, values, exact)
    if bad_instance >= 0:
        return BadValue(bad_instance, position)
    return Column(values, exact, counts, whole)


@inline
def _ends_value(text: Pointer, i: int, stop: int) -> bool:
    """Paddle has put commas, colons and spaces between values."""
    return bool(i == stop or text[i] == _COMMA or text[i] == _COLON or text[i] == SPACE)


@inline
def _read_nan_or_inf(text: Pointer, i: int) -> tuple[float, int]:
    """The value and the position after it, or -1 for any other word."""
    negative = text[i] == _MINUS
    if negative:
        i += 1
    # Three letters as one number: bit 0x20 makes each lower case, and the mask drops the fourth byte.
    word = (signed(load(at(text, i), np.uint32)) | 0x202020) & 0xFFFFFF
    if word == _NAN:
        return np.nan, i + 3
    if word == _INF:
        return (-np.inf if negative else np.inf), i + 3
    return 0.0, -1


@kernel
def _read_values(
    block: Text,
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    counts: NDArray[np.int64],
    values: NDArray[np.float64],
    exact: NDArray[np.uint64],
) -> tuple[int, int, bool]:
    """Fill `values` and `exact`, which have room for the sum of the positive counts.

    Returns the first bad instance or -1, the position of its fault, and whether all values are whole.
    """
    text = at(block, 0)
    written = 0
    whole = True
    for instance in range(len(counts)):
        if counts[instance] == ABSENT:
            continue
        i = signed(starts[instance])
        stop = signed(stops[instance])
        for values_after in range(counts[instance] - 1, -1, -1):
            if i >= stop:
                return instance, stop, whole
            number, end = read_unsigned(text, i)  # first, because a key has more digits than a float64 keeps
            if end >= 0 and _ends_value(text, end, stop):
                values[written] = number
                exact[written] = number
            else:
                value, end = read_double(text, i)
                if end < 0:
                    value, end = _read_nan_or_inf(text, i)
                if end < 0 or not _ends_value(text, end, stop):
                    return instance, i, whole
                values[written] = value
                exact[written] = load(at(values, written), np.uint64)
                whole = False
            written += 1
            i = end + 1 if values_after else end
        if i != stop:
            return instance, stop, whole
    return -1, 0, whole
