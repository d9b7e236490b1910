"""Finding a pass's keys among the rows on the device, by binary search there."""

import torch
from torch import Tensor

from psgpu.embedding.row_index import Found, Placed, RowIndex


class SortedIndex(RowIndex):
    def __init__(self, device: torch.device) -> None:
        self._keys = torch.empty(0, dtype=torch.int64, device=device)  # sorted
        self._rows = torch.empty(0, dtype=torch.int32, device=device)  # of each of those

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, keys: Tensor) -> Found:
        if not len(self):
            return Found(keys, torch.full_like(keys, -1, dtype=torch.int32), absent=len(keys))
        positions = torch.searchsorted(self._keys, keys).clamp_(max=len(self) - 1)
        is_absent = self._keys[positions] != keys
        return Found(keys, self._rows[positions].masked_fill_(is_absent, -1), absent=int(is_absent.sum()))

    def append(self, found: Found) -> Placed:
        is_absent = found.rows < 0
        rows = torch.where(is_absent, len(self) + _ranks(is_absent), found.rows)
        new_keys = found.keys[is_absent]
        self._hold(torch.cat([self._keys, new_keys]), torch.cat([self._rows, rows[is_absent]]))
        return Placed(rows, kept=None, keys=new_keys)

    def begin_anew(self, found: Found) -> Placed:
        is_absent = found.rows < 0
        kept = found.rows[~is_absent]
        rows = torch.where(is_absent, len(kept) + _ranks(is_absent), _ranks(~is_absent))
        self._hold(found.keys, rows)
        return Placed(rows, kept, keys=torch.empty_like(found.keys).index_copy_(0, rows.long(), found.keys))

    def _hold(self, keys: Tensor, rows: Tensor) -> None:
        self._keys, order = keys.sort()
        self._rows = rows[order]


def _ranks(chosen: Tensor) -> Tensor:
    """Number the true items from 0."""
    return chosen.cumsum(0, dtype=torch.int32) - 1
