"""The keys of a table's columns, from one column after another to one row after another, as `Samples` holds them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.formats.cells.cell_arrays import Cells
from psgpu.data.formats.cells.cell_kernels import GOOD, States
from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Offsets, Ragged, offsets_of

# More places in each slot's row, so that the rows do not all compete for the same sets of the CPU's cache.
_STAGGER = 72


class SlotKeys(NamedTuple):
    """The fields of `Samples` with these names."""

    sizes: NDArray[np.uint16]
    keys: Ragged
    weights: Ragged | None = None


def join_slots(slots: Sequence[Cells], weights: Sequence[NDArray[np.float32]] | None, rows: int) -> SlotKeys:
    """`weights` has, for each slot, a number for each of its values."""
    if weights is None and not any(found.has_lists for found in slots):
        return SlotKeys(*_single_keys(slots, rows))
    sizes = np.empty((len(slots), rows), np.uint16)  # transposed, so that a slot's are contiguous
    for slot, found in enumerate(slots):
        is_key = found.states == GOOD
        sizes[slot] = np.diff(offsets_of(is_key.view(np.uint8))[found.list_offsets]) if found.has_lists else is_key
    offsets = offsets_of(sizes.sum(axis=0, dtype=np.uint32))
    joined_weights = None
    if weights is not None:
        weight_slots = [found._replace(values=own) for found, own in zip(slots, weights, strict=True)]
        joined_weights = _row_by_row(weight_slots, offsets)
    return SlotKeys(np.ascontiguousarray(sizes.T), _row_by_row(slots, offsets), joined_weights)


def _row_by_row(slots: Sequence[Cells], offsets: Offsets) -> Ragged:
    """Return each row's GOOD values, slot after slot."""
    out = np.empty(offsets[-1], slots[0].values.dtype)
    next_place = offsets[:-1].copy()
    for found in slots:
        _append_slot(found.values, found.states, found.list_offsets, next_place, out)
    return Ragged(out, offsets)


def _single_keys(slots: Sequence[Cells], rows: int) -> tuple[NDArray[np.uint16], Ragged]:
    """Return `Samples.sizes` and `Samples.keys` for columns without lists."""
    keys_by_slot = np.empty((len(slots), rows + _STAGGER), np.uint64)
    states_by_slot = np.empty(keys_by_slot.shape, np.uint8)
    for slot, found in enumerate(slots):
        keys_by_slot[slot, :rows] = found.values
        states_by_slot[slot, :rows] = found.states
    sizes = np.empty((rows, len(slots)), np.uint16)
    keys = np.empty(sizes.size, np.uint64)
    offsets = np.empty(rows + 1, np.int64)
    _interleave(keys_by_slot, states_by_slot, sizes, keys, offsets)
    used = keys[: offsets[-1]]
    return sizes, Ragged(used if 2 * len(used) > len(keys) else used.copy(), offsets)  # a view keeps all alive


@kernel
def _interleave(
    keys_by_slot: NDArray[np.uint64],
    states_by_slot: States,
    sizes: NDArray[np.uint16],
    out: NDArray[np.uint64],
    offsets: Offsets,
) -> None:
    """Write the GOOD keys row by row. All are stored and only those counted, as a branch could not be predicted."""
    rows, slots = sizes.shape
    stride = keys_by_slot.shape[1]
    written = offsets[0] = 0
    for row in range(rows):
        size = at(sizes, row * slots)
        for slot in range(slots):
            is_key = at(states_by_slot, slot * stride + row)[0] == GOOD
            at(out, written)[0] = at(keys_by_slot, slot * stride + row)[0]
            size[slot] = is_key
            written += is_key
        offsets[row + 1] = written


@kernel
def _append_slot(
    keys: NDArray[Any], states: States, list_offsets: Offsets, next_key: Offsets, out: NDArray[Any]
) -> None:
    """Copy each row's GOOD keys or weights, as in `Cells`, to `out` at `next_key[row]`, and move that on."""
    has_lists = len(list_offsets) > 0
    key = at(keys, 0)
    state = at(states, 0)
    place = at(next_key, 0)
    for row in range(len(next_key)):
        start = list_offsets[row] if has_lists else row
        stop = list_offsets[row + 1] if has_lists else row + 1
        for i in range(start, stop):
            if state[i] == GOOD:
                at(out, place[row])[0] = key[i]
                place[row] += 1
