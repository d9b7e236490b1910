"""A workload in the form of Criteo's raw log, as text and as Parquet: a label, 13 counts and 26 categories."""

from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tools.bench.probe import WORK
from tools.bench.workloads import Workload

Form = Literal["criteo", "parquet"]

_EMPTY_SHARE = 0.05  # of the features' cells
_HEX_DIGITS = 8  # of a category
_TAB_SEPARATED = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")


def criteo_files(workload: Workload, form: Form) -> list[Path]:
    """Return the files, and write those that are missing. Parquet has pyarrow's defaults, and so dictionaries."""
    directory = WORK / f"{workload.name}-{form}"
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"part-{number}" for number in range(workload.files)]
    unfinished = directory / "unfinished"
    for number, path in enumerate(paths):
        if path.exists():
            continue
        if form == "criteo":
            pyarrow.csv.write_csv(_table(workload, number), unfinished, _TAB_SEPARATED)
        else:
            pyarrow.parquet.write_table(_table(workload, number), unfinished)
        unfinished.rename(path)
    return paths


def _table(workload: Workload, file: int) -> pa.Table:
    drawn = workload.draw(file)
    rng = np.random.default_rng(file)

    def some_cells() -> np.ndarray:
        return rng.random(workload.lines) < _EMPTY_SHARE

    columns = {"label": pa.array(drawn.label.astype(np.int32))}
    for number, values in enumerate(drawn.dense.T, 1):
        counts = np.expm1(7 * values).astype(np.int32)  # from 0 to about 1,000, and mostly small
        columns[f"I{number}"] = pa.array(counts, mask=some_cells())
    for number, keys in enumerate(drawn.keys.reshape(workload.lines, workload.slots).T, 1):
        digits = keys.astype(np.uint32).tobytes().hex().encode()
        categories = pa.array(np.frombuffer(digits, f"S{_HEX_DIGITS}"), mask=some_cells())
        columns[f"C{number}"] = categories.cast(pa.string())
    return pa.table(columns)
