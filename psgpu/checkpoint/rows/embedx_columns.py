"""The columns of a publication whose embedx is in fp16 or int8."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.config.table_config import RowPrecision
from psgpu.data.arrow_arrays import to_array, to_numbers
from psgpu.errors import InputError
from psgpu.native.half_floats import LARGEST_HALF
from psgpu.table import quantization
from psgpu.table.layout import PRECISIONS, Keys
from psgpu.table.quantization import Floats


def to_columns(
    precision: RowPrecision, keys: Keys, has_embedx: NDArray[np.bool_], embedx: Floats
) -> dict[str, pa.Array]:
    """Round the `embedx` [m, embedx_dim] of the m keys that have one. Raises for a weight that does not fit."""
    if precision == "fp16":
        _check_fits_fp16(keys[has_embedx], embedx)
    number = PRECISIONS.index(precision)
    embedx_dim = embedx.shape[1]
    words = quantization.encode_rows(number, embedx)
    offsets = np.zeros(len(keys) + 1, np.int32)
    np.cumsum(has_embedx * np.int32(embedx_dim), out=offsets[1:])
    codes = quantization.codes_of(number, words, embedx_dim)
    columns = {"embedx": pa.ListArray.from_arrays(to_array(offsets), to_array(codes))}
    if precision == "int8":
        scales = np.zeros(len(keys), np.float32)
        if embedx_dim:
            scales[has_embedx] = quantization.scales_of(words)
        columns["embedx_scale"] = to_array(scales)
    return columns


def from_columns(
    precision: RowPrecision, batch: pa.RecordBatch, has_embedx: NDArray[np.bool_], embedx_dim: int
) -> Floats:
    """Return the embedx [m, embedx_dim] of the m keys that have one, or raise ValueError."""
    number = PRECISIONS.index(precision)
    words = np.zeros((np.count_nonzero(has_embedx), quantization.encoded_words(number, embedx_dim)), np.float32)
    codes = quantization.codes_of(number, words, embedx_dim)
    codes[:] = to_numbers(batch["embedx"].values, codes.dtype).reshape(codes.shape)
    if precision == "int8":
        quantization.scales_of(words)[:] = to_numbers(batch["embedx_scale"])[has_embedx]
    embedx = quantization.decode_rows(number, words, embedx_dim)

    # A replica encodes these weights again, and must get the file's. That also rules out a half float's NaN and Inf.
    is_as_written = np.isfinite(embedx).all() and np.array_equal(
        quantization.encode_rows(number, embedx).view(np.uint32), words.view(np.uint32)
    )
    if not is_as_written:
        raise ValueError(f"a row holds what no finite weights give in {precision}")
    return embedx


def _check_fits_fp16(keys: Keys, embedx: Floats) -> None:
    if embedx.size and max(embedx.max(), -embedx.min()) > LARGEST_HALF:
        row, column = np.argwhere(np.abs(embedx) > LARGEST_HALF)[0]
        raise InputError(
            f"key {keys[row]} has the weight {embedx[row, column]:g}, and fp16 holds none beyond ±{LARGEST_HALF:g}. "
            "Nothing was published. Publish in int8 or fp32, or narrow the table's weight_bounds."
        )
