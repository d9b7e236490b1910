"""The content of small remote files, kept from when they were found.

Detection reads a job's first rows several times, file after file. In small files, that would be hundreds of requests in
a row.
"""

import itertools
from collections import deque
from collections.abc import Mapping

from psgpu.system.storage import Location

_MOST_BYTES = 8 << 20  # of one search for files
_MOST_SEARCHES = 3

Key = tuple[str, str]  # a file's path, and the fingerprint of all of its content

_searches: deque[Mapping[Key, bytes]] = deque(maxlen=_MOST_SEARCHES)


def worth_keeping(sizes: Mapping[Location, int]) -> set[Location]:
    """Return the first of a search's small files, as many as there is room for."""
    totals = itertools.accumulate(sizes.values())
    return {path for path, total in zip(sizes, totals, strict=True) if total <= _MOST_BYTES}


def keep(contents: Mapping[Key, bytes]) -> None:
    """Those of the oldest search are forgotten."""
    if contents:
        _searches.append(contents)


def kept(key: Key) -> bytes | None:
    return next((contents[key] for contents in tuple(_searches) if key in contents), None)
