"""Text cells that hold lists: with a separator, or in brackets as Python, JSON and NumPy print them."""

import ast
import json
import re
import warnings

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings, to_numbers
from psgpu.data.formats.cells.cell_arrays import as_text, flattened, is_list, plain_column, validity

PRINTED_LIST = r"(?s)^\s*\[\s*(.*?)\s*\]\s*$"  # its group is what lies between the brackets

_BETWEEN_ITEMS = "\x1f"  # ASCII's unit separator
_BARE_POINT = r"(\d)\.(\s|$)"  # NumPy prints 2.0 as 2.
_NEEDS_PARSING = r"""['"(]|None|null"""
_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)", re.DOTALL)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"np\.\w+\((?:{_QUOTED}|[^)]*)\)|{_QUOTED}|[^\s,]+")


def as_lists(column: pa.Array, separator: str | None, printed: bool) -> pa.Array:
    """Split a column's cells at the separator, and if they may be `printed` lists, those in brackets into their items.

    A column that holds lists already, or that nothing would split, is returned as it is.
    """
    if not (separator or printed):
        return column
    column = plain_column(column)
    if is_list(column.type):
        return column
    import pyarrow.compute as pc  # slow to import

    texts = as_text(column)
    is_printed = pc.match_substring_regex(texts, PRINTED_LIST) if printed else None
    if is_printed is None or not is_printed.true_count:
        return pc.split_pattern(texts, separator) if separator else column
    others = pc.replace_substring(texts, separator, _BETWEEN_ITEMS) if separator else texts
    items = _joined_items(pc.replace_substring_regex(texts.filter(is_printed), PRINTED_LIST, r"\1"))
    return pc.split_pattern(pc.replace_with_mask(others, is_printed, items), _BETWEEN_ITEMS)


def rows_with_more_items(column: pa.Array, separator: str | None, printed: bool, most: int) -> NDArray[np.int64]:
    """Find the rows whose lists would have more than `most` items, without splitting any."""
    if not (separator or printed or is_list(column.type)):
        return np.empty(0, np.int64)
    column = plain_column(column)
    if is_list(column.type):
        lengths = to_numbers(column.value_lengths().cast(pa.int64()), np.int64) * validity(column)
        return np.flatnonzero(lengths > most)
    texts = from_strings(as_text(flattened(column)[0]))
    separators = [text.encode() for text in (separator, "," if printed else None) if text]
    long_rows = np.flatnonzero(np.diff(texts.offsets) >= most)
    cells = {row: texts[row : row + 1].data.tobytes() for row in long_rows.tolist()}
    return np.array([row for row, cell in cells.items() if max(map(cell.count, separators)) >= most], np.int64)


def without_rows(column: pa.Array, rows: NDArray[np.int64]) -> pa.Array:
    """Return the column with nulls in these rows."""
    if not len(rows):
        return column
    everything = np.arange(len(column))
    return plain_column(column).take(pa.array(everything, mask=np.isin(everything, rows)))


def _joined_items(insides: pa.Array) -> pa.Array:
    """Put _BETWEEN_ITEMS between the items of lists that have lost their brackets. NumPy writes no commas."""
    import pyarrow.compute as pc  # slow to import

    has_commas = pc.match_substring(insides, ",")
    of_numpy = pc.replace_substring_regex(insides.filter(pc.invert(has_commas)), _BARE_POINT, r"\1\2")
    of_numpy = pc.replace_substring_regex(of_numpy, r"\s+", _BETWEEN_ITEMS)
    joined = pc.replace_with_mask(pc.replace_substring(insides, ",", _BETWEEN_ITEMS), pc.invert(has_commas), of_numpy)
    needs_parsing = pc.match_substring_regex(insides, _NEEDS_PARSING)
    if not needs_parsing.true_count:
        return joined
    texts = insides.filter(needs_parsing).cast(pa.string()).to_pylist()
    parsed = [_BETWEEN_ITEMS.join(map(_item_text, _ITEM.findall(text))) for text in texts]
    return pc.replace_with_mask(joined, needs_parsing, pa.array(parsed, joined.type))


def _item_text(item: str) -> str:
    if scalar := _NUMPY_SCALAR.fullmatch(item):
        item = scalar[1]
    if item in ("None", "null"):
        return ""
    if len(item) < 2 or item[0] not in "'\"" or item[-1] != item[0]:
        return item
    if "\\" not in item:
        return item[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape that Python does not know
            text = str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
    except (ValueError, SyntaxError):
        return item[1:-1]
    return text.encode(errors="replace").decode()  # half of a surrogate pair is no text to Arrow
