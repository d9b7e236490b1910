"""Which of a phase's samples it takes, under --eval-fraction and --negative-rate.

A sample's lot is a hash of its file's number and its line, so no layout changes it and it is the same in every epoch.
A hash of its content would give equal samples the same lot, and in data with few distinct values that is a bias.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.data.columns import label_columns
from psgpu.data.samples import Samples
from psgpu.data.xxh64 import xxh64
from psgpu.native.jit import at, kernel
from psgpu.schema import Schema
from psgpu.worker.job_plan import Selection

_ORIGIN_BYTES = 8


def selected_rows(selection: Selection, schema: Schema, samples: Samples, origin_before: int) -> NDArray[np.int64]:
    """`origin_before` turns the samples' origins into their file and line."""
    origins = samples.origin + origin_before
    is_taken = np.ones(len(samples), bool)
    if selection.eval_fraction:
        is_held_out = _lots(origins, "held out") < selection.eval_fraction
        is_taken = is_held_out if selection.takes_held_out else ~is_held_out
    if selection.negative_rate < 1:
        is_negative = samples.values[:, label_columns(schema).start] == 0  # a missing label is NaN
        is_taken &= ~is_negative | (_lots(origins, f"negatives {selection.seed}") < selection.negative_rate)
    return np.flatnonzero(is_taken)


def _lots(origins: NDArray[np.int64], draw: str) -> NDArray[np.float64]:
    """Return numbers that are spread evenly from 0 to 1, and independent between draws of different names."""
    hashes = np.empty(len(origins), np.uint64)
    _hash_origins(origins.view(np.uint8), np.uint64(xxhash.xxh64_intdigest(draw.encode())), hashes)
    return hashes / 2.0**64


@kernel
def _hash_origins(origin_bytes: NDArray[np.uint8], seed: np.uint64, hashes: NDArray[np.uint64]) -> None:
    for i in range(len(hashes)):
        hashes[i] = xxh64(at(origin_bytes, i * _ORIGIN_BYTES), _ORIGIN_BYTES, seed)
