"""Whether the files of a saved table are all there.

Paddle writes a file for each shard, even an empty one, and a key's shard is its remainder by their number. Nothing
records that number: the descriptor may be another than the one of the save. So lost last files show only in the keys.
"""

import math
import os
import re
from collections.abc import Sequence

import numpy as np

from psgpu.data.paths import DataFile
from psgpu.table.layout import Keys

# part-SERVER-SHARD, or SSDSparseTable's part-SHARD-SPLIT. Paddle adds only .gz, and people the other endings.
_NAME = re.compile(r"part-(?:\d{3}-(?P<shard>\d{5})|(?P<ssd_shard>\d{5})-\d{3})(?:\.gz|\.zst|\.txt)?", re.ASCII)
_ENOUGH_KEYS = 20  # that many have one remainder by chance less than once in a million times


def shard_of_file(file: DataFile) -> int | None:
    """Return None if it has not the name that Paddle gives."""
    match = _NAME.fullmatch(os.path.basename(file.path))
    return int(match["shard"] or match["ssd_shard"]) if match else None


class SavedParts:
    """Files with other names than Paddle's may hold any keys, and do not count."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._shards = {shard for shard in map(shard_of_file, files) if shard is not None}
        self._modulus = 0  # the greatest number by which each key so far has its file's shard as the remainder
        self._keys = 0  # those that tell something about it

    def gap(self) -> str | None:
        """Describe the files that are missing before the last one."""
        absent = sorted(set(range(max(self._shards, default=0))) - self._shards)
        if not absent:
            return None
        others = f" and {len(absent) - 1:,} more" if len(absent) > 1 else ""
        return f"it has no file for shard {absent[0]}{others}"

    def note_keys(self, file: DataFile, keys: Keys) -> None:
        shard = shard_of_file(file)
        if shard is None or self._modulus == 1:
            return
        distances = keys[keys > shard] - np.uint64(shard)
        self._modulus = math.gcd(self._modulus, int(np.gcd.reduce(distances)))
        self._keys += len(distances)

    def lost_end(self, shard_num: int) -> str | None:
        """Describe the files that are missing after the last one. `shard_num` is the descriptor's."""
        count = max(self._shards, default=0) + 1
        if self._keys < _ENOUGH_KEYS or self._modulus <= count:
            return None
        if shard_num > count and self._modulus % shard_num == 0:
            return f"it has files for {count:,} shards, and its keys are divided among {shard_num:,}"
        if self._modulus % count:  # or else the keys may just be round numbers
            return f"it has files for {count:,} shards, and its keys are divided among {self._modulus:,}"
        return None
