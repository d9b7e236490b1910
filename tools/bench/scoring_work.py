"""What the scoring probes share: trained models, and rows to score. Each is made on first use."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

import psgpu
from tools.bench.criteo_files import criteo_files
from tools.bench.jobs import job
from tools.bench.probe import WORK
from tools.bench.workloads import W

ROWS = 20_000  # that are scored, in turn
_TRAINED_FILES = 4
_EPOCHS = 4  # with a publication after each file


class ModelInputs(NamedTuple):
    arrays: dict[str, NDArray[np.float32]]  # by the export's names, for all of `new_rows`
    known_share: float  # of their keys, which the table has


def trained(hidden: list[int], released: bool = False) -> Path:
    """Return the folder of a job on raw Criteo-shaped columns. It has `out`, and with today's code `published`."""
    sizes = ",".join(map(str, hidden))
    home = WORK / "scoring" / (f"{sizes}-released" if released else sizes)
    if not (home / "out/summary.json").exists():
        publishing = {"publish": home / "published", "publish_every": 1, "base_threshold": 0, "delta_threshold": 0}
        options = {} if released else publishing | {"epochs": _EPOCHS, "pass_size": W.lines}
        job(form="parquet", files=_TRAINED_FILES, released=released, hidden=sizes, output=home / "out", **options)
    return home


def new_rows_file() -> Path:
    """Return a Parquet file of rows that no job has trained on, without their labels."""
    path = WORK / "scoring/new.parquet"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pyarrow.parquet.read_table(criteo_files(W, "parquet")[_TRAINED_FILES])
        pyarrow.parquet.write_table(table.slice(0, ROWS).drop_columns("label"), path)
    return path


def new_rows() -> pa.Table:
    return pyarrow.parquet.read_table(new_rows_file()).combine_chunks()


def exported(home: Path) -> Path:
    """Return the ONNX file of a job's dense model. Its description stands beside it."""
    path = home / "model.onnx"
    if not path.exists():
        command = [sys.executable, "-m", "psgpu.cli.table", "export", home / "out", "--to", "onnx", "--output", path]
        path.with_suffix(".json").write_bytes(subprocess.check_output(command))
    return path


def model_inputs(home: Path) -> ModelInputs:
    """Look up and transform `new_rows`, as a user of the export does. Each slot has one key or none."""
    pooled, dense = json.loads(exported(home).with_suffix(".json").read_text())["inputs"]
    table = new_rows()
    keys = np.column_stack([psgpu.hash_keys(name, table[name].fill_null("none")) for name in pooled["features"]])
    has_key = np.column_stack([table[name].is_valid() for name in pooled["features"]])
    with psgpu.serve(load=home / "out", read_only=True) as address, psgpu.Client(address) as client:
        embeddings, found = client.pull(keys, found=True)
    counts = np.column_stack([table[column["name"]].fill_null(0) for column in dense["columns"]])
    arrays = {pooled["name"]: embeddings * has_key[:, :, None], dense["name"]: np.log1p(counts).astype(np.float32)}
    return ModelInputs(arrays, known_share=float(found[has_key].mean()))
