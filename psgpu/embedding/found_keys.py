"""Telling which slots have a key that the tables hold. Any other slot tells a model nothing."""

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.embedding.bags import Bags, Integers, Sizes
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.jit import kernel
from psgpu.table.layout import Layout, Rows

Flags = NDArray[np.bool_]

# What a search knows of a slot. A later finding replaces an earlier one only if it is greater.
NO_KEY, NONE_FOUND, FOUND = range(3)
Findings = NDArray[np.int8]  # one of those for each of `Columns.keys`

_FEW_KEYS = 0.1


def are_stored(rows: Rows, layout: Layout) -> Flags:
    """Return for each pulled row whether it has ever been pushed. An absent key gives a row that has not."""
    was_shown = layout.counts(rows)[:, 0] > 0
    has_slot = rows[:, layout.slot] >= 0
    stored: Flags = was_shown | has_slot
    return stored


def missing_keys_warning(data: str, slots: list[str], share_found: float | None = None) -> str | None:
    """Return the warning, if one is due, for `data` with these slots of unknown keys and that share of known ones."""
    facts = []
    if share_found is not None and share_found < _FEW_KEYS:
        facts.append(f"only {share_found:.1%} of {data}'s keys are in the tables")
    if slots:
        owner = "" if facts else f" of {data}"
        which = "this slot" if len(slots) == 1 else f"these {len(slots):,} slots"
        facts.append(f"no key was found for {which}{owner}: {', '.join(slots)}")
    if not facts:
        return None
    return f"{', and '.join(facts)}. Are the values written as in training, with the same types?"


class SlotSearch:
    """Looks through samples for one stored key of each slot. It holds no state, so any thread may use it."""

    def __init__(self, columns: Columns) -> None:
        self._slots = len(columns.keys)
        self._slot_of_bag = [
            np.array(TableFeatures.of(columns, table).bag_positions(), np.int32) for table in columns.schema.tables
        ]

    def no_findings(self) -> Findings:
        return np.full(self._slots, NO_KEY, np.int8)

    def lacks_any(self, table: int, is_settled: Flags) -> bool:
        """Whether the table has a slot that is not settled. `table` is a position among the schema's."""
        return not is_settled[self._slot_of_bag[table]].all()

    def search(self, table: int, bags: Bags, is_stored: Flags, findings: Findings) -> None:
        """Add to the findings. `is_stored` goes by the bags' numbers."""
        _search(bags.numbers, bags.sizes, self._slot_of_bag[table], is_stored, findings)


@kernel
def _search(numbers: Integers, sizes: Sizes, slot_of_bag: Integers, is_stored: Flags, findings: Findings) -> None:
    """Ends once every slot is found, which is usually within the first samples. A slot's bags are adjacent."""
    bags = len(slot_of_bag)
    slots_left = 0
    for bag in range(bags):
        begins_slot = bag == 0 or slot_of_bag[bag] != slot_of_bag[bag - 1]
        if begins_slot and findings[slot_of_bag[bag]] != FOUND:
            slots_left += 1

    start = 0
    sample = 0
    while slots_left and start < len(numbers):
        for bag in range(bags):
            stop = start + (sizes[sample, bag] if len(sizes) else 1)
            slot = slot_of_bag[bag]
            if findings[slot] != FOUND:
                for i in range(start, stop):
                    if is_stored[numbers[i]]:
                        findings[slot] = FOUND
                        slots_left -= 1
                        break
                    findings[slot] = NONE_FOUND
            start = stop
        sample += 1
