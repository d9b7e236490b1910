"""One thread's reading of W in several formats, and the metrics of a large dump."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from psgpu import JobConfig
from psgpu.data.paths import find_files
from psgpu.data.reader import units
from psgpu.dump.lines import field_lines
from psgpu.dump.number_format import format_keys
from psgpu.job.resolve.data_source import inspect_data
from psgpu.job.resolve.request import training_request
from psgpu.native.ragged import Ragged
from psgpu.worker.job_state import Phase
from tools.bench.probe import WORK, Figures, run_probe
from tools.bench.workloads import W

_FILES, _DUMP_LINES = 8, 10_000_000


def _tables(kind: str) -> list[Path]:
    paths = [WORK / f"w-{number}.{kind}" for number in range(_FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            label, dense, _, keys = W.draw(number)
            columns = {f"d{i}": column for i, column in enumerate(dense.T)} | {
                f"s{i}": column for i, column in enumerate(keys.reshape(len(label), -1).T)
            }
            if kind == "csv":
                pyarrow.csv.write_csv(
                    pa.table({"label": label} | columns), path, pyarrow.csv.WriteOptions(quoting_header="none")
                )
            else:
                pyarrow.parquet.write_table(pa.table({"label": label} | columns), path)
    return paths


def parse(kind: str, **options: Any) -> Figures:
    if kind == "multislot":
        options |= {
            "train": [W.written() / f"data/part-{number}" for number in range(_FILES)],
            "data_feed": W.written() / "feed",
        }
    else:
        options |= {"train": _tables(kind), "dense": "d*", "sparse": "s*"}
    config = JobConfig(**options, output="-")
    files = find_files(config.train)
    source = inspect_data(training_request(config), {Phase.TRAIN: files})
    parser = source.format.parser(source.columns)
    began = time.perf_counter()
    count = sum(
        len(parsed.samples)
        for unit in units(files, source.format, 1)
        for parsed in parser.read(files[unit.file], unit.start, unit.stop)
    )
    assert count == _FILES * W.lines
    return {"rate": count / (time.perf_counter() - began)}


def arrow_csv() -> Figures:
    """On one thread, with the types given, as uint64 would otherwise become floats."""
    types = pyarrow.csv.ConvertOptions(column_types={f"s{i}": pa.uint64() for i in range(W.slots)})
    paths, began = _tables("csv"), time.perf_counter()
    count = sum(
        len(pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False), convert_options=types))
        for path in paths
    )
    return {"rate": count / (time.perf_counter() - began)}


_PLAIN_LOOP = """
import json, pathlib, sys
from sklearn import metrics
labels, predictions = [], []
for path in pathlib.Path(sys.argv[1]).iterdir():
    for line in path.open():
        _, _, label, prediction = line.split("\\t")
        labels.append(int(label.split(":")[2]))
        predictions.append(float(prediction.split(":")[2]))
import numpy
names = dict(auc="roc_auc_score", logloss="log_loss", pr_auc="average_precision_score", mae="mean_absolute_error")
labels, predictions = numpy.array(labels), numpy.array(predictions)
print(json.dumps({name: getattr(metrics, function)(labels, predictions) for name, function in names.items()}))
"""


def dump_metrics() -> Figures:
    """Whole processes."""
    directory, size = WORK / "dump", _DUMP_LINES // 16
    directory.mkdir(exist_ok=True)
    for number in (number for number in range(16) if not (directory / f"part-{number}").exists()):
        rng = np.random.default_rng(number)
        predictions = np.float32(rng.beta(2, 6, (size, 1)))
        ids = format_keys(
            b"id", Ragged(np.arange(size, dtype=np.uint64) + np.uint64(number * size), np.arange(size + 1)), False
        )
        fields = {"label": np.float32(rng.random((size, 1)) < predictions), "prediction": predictions}
        (directory / f"part-{number}").write_bytes(field_lines(ids, None, fields).tobytes())
    figures, results = {}, []
    for name, words in (("psgpu", ["-m", "psgpu.cli.dump", "metrics", "--json"]), ("plain", ["-c", _PLAIN_LOOP])):
        began, process = (
            time.perf_counter(),
            subprocess.Popen([sys.executable, *words, directory], stdout=subprocess.PIPE),
        )
        results.append(json.load(process.stdout or sys.stdin))
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
        figures |= {f"{name}_seconds": time.perf_counter() - began, f"{name}_peak_bytes": peak}
    assert all(abs(results[0][name] - value) < 1e-9 for name, value in results[1].items())
    return figures


if __name__ == "__main__":
    run_probe(parse, arrow_csv, dump_metrics)
