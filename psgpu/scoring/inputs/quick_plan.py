"""Where the kernels of `quick_columns.py` find each column of a request.

What one header says is worked out in Python and remembered, as headers repeat. Whole requests do not: the number of
candidates and of missing values varies. So a kernel puts the headers together, and gives up unless they fit.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.errors import InputError
from psgpu.native.jit import kernel
from psgpu.scoring.inputs.model_inputs import MOST_VALUES, ModelInputs
from psgpu.scoring.inputs.tensors import Header

Integers = NDArray[np.int64]

TEXT_KIND, INT32, INT64, UINT64, FP32, FP64 = range(6)
KINDS = {"BYTES": TEXT_KIND, "INT32": INT32, "INT64": INT64, "UINT64": UINT64, "FP32": FP32, "FP64": FP64}

# A plan has a row for each column, with these fields. TENSOR and LENGTHS are positions among the request's tensors.
KIND, COUNT, ROWS, LIST_SIZE, MAY_HAVE_NAN, TENSOR, LENGTHS, LENGTHS_KIND = range(8)
NONE = -1
# What is remembered of a header has the first five of those fields, and then these.
_COLUMN, _IS_LENGTHS = range(5, 7)
_FACTS = struct.Struct("<7q")
_UNUSUAL = _FACTS.pack(*[NONE] * 7)
_REMEMBERED_HEADERS = 1 << 15


class Plan(NamedTuple):
    columns: Integers
    rows: int
    cells: int  # the number of values in all tensors
    values: int  # the same, with each column of one row counted for all rows


class Planner:
    """Safe from any thread."""

    def __init__(self, inputs: ModelInputs, most_rows: int, is_usual: Callable[[str, str, bool], bool]) -> None:
        """`is_usual` gets a column's name, a datatype, and whether the values are lists."""
        self._inputs = inputs
        self._most_rows = most_rows
        self._is_usual = is_usual
        self.column_of = {name: column for column, name in enumerate(inputs.names)}
        self._remembered_facts = lru_cache(_REMEMBERED_HEADERS)(self._facts_of)

    def plan(self, headers: Sequence[Header]) -> Plan | None:
        """Return None if the request is unusual or wrong, or has no rows. It may also raise what is wrong."""
        facts = np.frombuffer(b"".join(map(self._remembered_facts, headers)), np.int64).reshape(-1, _IS_LENGTHS + 1)
        columns = np.empty((len(self.column_of), LENGTHS_KIND + 1), np.int64)
        rows, cells, values = _put_together(facts, columns)
        if not 0 < rows <= self._most_rows or values > MOST_VALUES:
            return None
        return Plan(columns, rows, cells, values)

    def _facts_of(self, header: Header) -> bytes:
        name, is_lengths = self._inputs.identify(header)
        kind = KINDS.get(header.datatype)
        if kind is None or header.size > MOST_VALUES or not (is_lengths or self._is_usual(name, header.datatype, True)):
            return _UNUSUAL
        rows, list_size = (header.size, 1) if is_lengths else self._form_without_lengths(name, header)
        return _FACTS.pack(kind, header.size, rows, list_size, header.nan_is_missing, self.column_of[name], is_lengths)

    def _form_without_lengths(self, name: str, header: Header) -> tuple[int, int]:
        """Return the rows and the values in each. The rows are NONE if the column is usual only with lengths."""
        try:
            rows, list_size = self._inputs.form_without_lengths(name, header)
        except InputError:
            return NONE, 0
        if list_size is not None:
            return rows, list_size
        return (rows, 1) if self._is_usual(name, header.datatype, False) else (NONE, 0)


@kernel
def _put_together(facts: Integers, columns: Integers) -> tuple[int, int, int]:
    """Fill in the columns, and return the other fields of a `Plan`. Its rows are NONE to give up."""
    columns[:] = NONE
    for tensor in range(len(facts)):
        if facts[tensor, _COLUMN] == NONE:
            return NONE, 0, 0
        column = columns[facts[tensor, _COLUMN]]
        field = LENGTHS if facts[tensor, _IS_LENGTHS] else TENSOR
        if column[field] != NONE:
            return NONE, 0, 0
        column[field] = tensor

    rows = 1
    for column in columns:
        if column[TENSOR] == NONE:
            return NONE, 0, 0
        for field in (KIND, COUNT, ROWS, LIST_SIZE, MAY_HAVE_NAN):
            column[field] = facts[column[TENSOR], field]
        if column[LENGTHS] != NONE:
            column[ROWS] = facts[column[LENGTHS], ROWS]
            column[LENGTHS_KIND] = facts[column[LENGTHS], KIND]
        if column[ROWS] != 1:
            if column[ROWS] < 1 or (rows != 1 and rows != column[ROWS]):
                return NONE, 0, 0
            rows = column[ROWS]

    cells = 0
    values = 0
    for column in columns:
        cells += column[COUNT]
        values += column[COUNT] * (rows if column[ROWS] == 1 else 1)
    return rows, cells, values
