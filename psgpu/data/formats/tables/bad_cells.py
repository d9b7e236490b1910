"""What becomes of the cells of a block that cannot be read: their rows are bad lines, or they count as missing."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.formats.cells.cell_arrays import is_list
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError

_QUOTED_CHARACTERS = 60  # of a bad cell, in its message


class BadCells:
    def __init__(self, columns: Mapping[str, pa.Array], origin: NDArray[np.int64], most_bad: int, source: str) -> None:
        """`origin` has each row's line. `source` says in messages where the rows are from."""
        self._columns = columns
        self._origin = origin
        self._most_bad = most_bad
        self.source = source
        self.is_bad = np.zeros(len(origin), bool)  # for each row
        self.lines: list[BadLine] = []  # not in order, and for each check no more than it takes to exceed `most_bad`
        self.notes: dict[str, str] = {}  # as in `Parser.notes`

    def refuse(self, name: str, rows: NDArray[np.int64], expected: str) -> None:
        newly_bad = rows[~self.is_bad[rows]]
        for row in newly_bad[: self._most_bad + 1].tolist():
            self.lines.append(BadLine(self._origin[row], self._describe(name, row, expected)))
        self.is_bad[rows] = True

    def coerce(self, name: str, rows: NDArray[np.int64], expected: str) -> None:
        """Note that the caller takes these rows' cells for missing. That most are is news even after a first one."""
        if not len(rows):
            return
        are_most = 2 * len(rows) > len(self.is_bad)
        self.notes[f"most of {name}" if are_most else name] = (
            f"{self.source}: {self._describe(name, int(rows[0]), expected)}. "
            f"Such cells{', which are most of those around it,' if are_most else ''} count as missing; "
            "--coerce '' makes bad lines of them, and --sparse categories of a dense column."
        )

    def text_of(self, name: str, row: int) -> str:
        """Return the start of a cell, in Python's spelling."""
        cell = self._columns[name][row]
        try:
            has_items = is_list(cell.type) and cell.is_valid
            value = cell.values[:_QUOTED_CHARACTERS].to_pylist() if has_items else cell.as_py()
        except UnicodeDecodeError as error:  # Parquet's text is not checked when it is read
            value = error.object
        except (ValueError, OverflowError, KeyError):  # such as a date beyond the year 9999, or an unknown zone
            return f"a value of type {cell.type}"
        return repr(value)[:_QUOTED_CHARACTERS]

    @contextlib.contextmanager
    def naming_unreadable_type(self, name: str) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f'{self.source}: column "{name}" has type {self._columns[name].type}, which cannot be read ({error})'
            ) from None

    def _describe(self, name: str, row: int, expected: str) -> str:
        return f'column "{name}" holds {self.text_of(name, row)}, which is not {expected}'
