"""Some rows of a table, as a reader hands them to the converter."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.dialect import Marks
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import plain


class TableBlock(NamedTuple):
    """One block of a table, with its cells not yet converted. Lines count from 1 within the block."""

    table: pa.Table
    origin: NDArray[np.int64]  # [rows]: the line on which each row begins
    lines: int  # with the blank and the bad ones
    bad: list[BadLine]  # the lines left out, in order
    size: int  # in bytes
    marks: Marks = Marks()
    has_odd_quotes: bool = False  # they may belong to another quoting than the one that was detected


def places_of(wanted: Iterable[str], names: Sequence[str], source: str) -> list[int]:
    """Return the position of each wanted column among `names`, whatever its case. Each must be there exactly once."""
    places_by_name: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places_by_name.setdefault(plain(name), []).append(place)
    chosen = []
    for name in wanted:
        places = places_by_name.get(plain(name))
        if not places:
            raise InputError(f'{source}: no column "{name}".{nearest(name, names)} Columns: {listing(names)}')
        if len(places) > 1:
            raise InputError(f'{source}: {len(places)} columns are named "{name}"')
        chosen.append(places[0])
    return chosen
