"""A column of any type to numbers or to labels, in all the ways that those are written."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.cell_arrays import (
    Cells,
    as_text,
    distinct_texts,
    flattened,
    is_number,
    keys_of,
    numbers_of,
)
from psgpu.data.formats.cells.cell_kernels import BAD, GOOD, MISSING, WORD, cell_forms
from psgpu.data.formats.cells.number_forms import read_number

LABEL_FORMS = "a number, true or false, or yes or no. --positive names the values that mean a click"

_LABEL_WORDS = dict.fromkeys(["yes", "y", "t"], 1.0) | dict.fromkeys(["no", "n", "f"], 0.0)
_LABEL_SYNONYMS = {"true": "1", "false": "0", "?": "", "none": "no event"}  # "none" is a class, and not missing
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def written_numbers(column: pa.Array, mark: Mark) -> Cells:
    """Like `numbers_of`, and text may have decimal commas, separators of thousands and the like."""
    values, list_offsets = flattened(column)
    if is_number(values.type):
        return numbers_of(values)._replace(list_offsets=list_offsets)
    texts = as_text(values)
    found = numbers_of(_with_points(texts) if mark.is_comma else texts)
    if found.has_bad:
        may_be_number = (found.states == BAD) & (cell_forms(from_strings(texts)) != WORD)
        _read_again(texts, found, np.flatnonzero(may_be_number), lambda text: read_number(text, mark))
    return found._replace(list_offsets=list_offsets)


def written_labels(column: pa.Array, mark: Mark) -> Cells:
    """Like `written_numbers`, and yes is 1 and no is 0."""
    found = written_numbers(column, mark)
    if found.has_bad:
        texts = as_text(flattened(column)[0])
        _read_again(texts, found, np.flatnonzero(found.states == BAD), lambda text: _LABEL_WORDS.get(text.lower()))
    return found


def chosen_labels(column: pa.Array, positive: Sequence[str], mark: Mark) -> Cells:
    """Return 1 for the positive values, in any case, NaN for the missing ones, and 0 for all others."""
    import pyarrow.compute as pc  # slow to import

    def keys(texts: pa.Array) -> Cells:
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts.cast(pa.string())))
        for word, meaning in _LABEL_SYNONYMS.items():
            texts = pc.if_else(pc.equal(texts, word), meaning, texts)
        return keys_of(texts, "", spelling="number", mark=mark)

    values, list_offsets = flattened(column)
    found = keys(as_text(values))
    wanted = keys(pa.array(positive))
    labels = np.isin(found.values, wanted.values[wanted.states == GOOD]).astype(np.float32)
    is_missing = found.states != GOOD
    labels[is_missing] = np.nan
    return Cells(labels, np.where(is_missing, MISSING, GOOD).astype(np.uint8), list_offsets)


def _with_points(texts: pa.Array) -> pa.Array:
    """Make points of the commas. A cell that has a point already is spoiled, and so left to `read_number`."""
    validity, offsets, data = texts.buffers()
    translated = bytes(data or b"").translate(bytes.maketrans(b",.", b".?"))
    return pa.Array.from_buffers(
        texts.type, len(texts), [validity, offsets, pa.py_buffer(translated)], offset=texts.offset
    )


def _read_again(texts: pa.Array, found: Cells, places: NDArray[np.int64], read: Callable[[str], float | None]) -> None:
    """Mend the numbers at these places where `read` knows their text. It gets each text once."""
    if not len(places):
        return
    distinct, indices = distinct_texts(texts, places)
    numbers = np.array([read(text) for text in distinct], np.float64)[indices]  # None becomes NaN
    is_read = np.abs(numbers) <= _MAX_FLOAT32
    found.values[places[is_read]] = numbers[is_read]
    found.states[places[is_read]] = GOOD
