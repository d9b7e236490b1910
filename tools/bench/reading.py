"""One thread's reading of W in several formats, a short job on many columns, and the metrics of a large dump."""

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
from tools.bench.probe import WORK, Figures, run_probe, timing_processes
from tools.bench.workloads import W

_FILES = 8
_SHORT_ROWS = 256
_DUMP_FILES = 16
_DUMP_LINES = 10_000_000


def _tables(kind: str) -> list[Path]:
    """Return W's first files as "csv" or "parquet", and write those that are missing."""
    paths = [WORK / f"w-{number}.{kind}" for number in range(_FILES)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        drawn = W.draw(number)
        dense = {f"d{i}": column for i, column in enumerate(drawn.dense.T)}
        sparse = {f"s{i}": column for i, column in enumerate(drawn.keys.reshape(W.lines, W.slots).T)}
        table = pa.table({"label": drawn.label} | dense | sparse)
        if kind == "csv":
            pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_header="none"))
        else:
            pyarrow.parquet.write_table(table, path)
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
    source = inspect_data(training_request(config), {Phase.TRAIN: find_files(config.train)})
    files = source.files[Phase.TRAIN]
    parser = source.format.parser(source.columns)
    began = time.perf_counter()
    count = 0
    for unit in units(files, source.format, 1):
        for parsed in parser.read(files[unit.file], unit.start, unit.stop):
            count += len(parsed.samples)
    assert count == _FILES * W.lines
    return {"rate": count / (time.perf_counter() - began)}


def arrow_csv() -> Figures:
    """Time pyarrow's own reader on one thread. It is given the types, as uint64 would otherwise become floats."""
    types = pyarrow.csv.ConvertOptions(column_types={f"s{i}": pa.uint64() for i in range(W.slots)})
    one_thread = pyarrow.csv.ReadOptions(use_threads=False)
    paths = _tables("csv")
    began = time.perf_counter()
    count = sum(len(pyarrow.csv.read_csv(path, one_thread, convert_options=types)) for path in paths)
    return {"rate": count / (time.perf_counter() - began)}


def short_job(columns: int, model: str) -> Figures:
    """Time a whole job on 256 rows of CSV, whose roles are inferred. A third each are fractions, text and integers."""
    path = WORK / f"columns-{columns}.csv"
    if not path.exists():
        rng = np.random.default_rng(0)
        kinds = [
            lambda: rng.random(_SHORT_ROWS).round(3),
            lambda: rng.choice(list("abcdef"), _SHORT_ROWS),
            lambda: rng.integers(0, 9, _SHORT_ROWS),
        ]
        features = {f"c{number}": kinds[number % len(kinds)]() for number in range(columns - 1)}
        table = pa.table({"label": rng.integers(0, 2, _SHORT_ROWS)} | features)
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none"))
    options = ["--train", path, "--model", model, "--output", WORK / "short-job", "--overwrite"]
    with timing_processes() as spent:
        subprocess.run([sys.executable, "-m", "psgpu.cli.train", *map(str, options)], capture_output=True, check=True)
    return spent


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


def _dump() -> Path:
    """Return the directory of a dump of labels and predictions, and write the files that are missing."""
    directory = WORK / "dump"
    directory.mkdir(exist_ok=True)
    size = _DUMP_LINES // _DUMP_FILES
    for number in range(_DUMP_FILES):
        path = directory / f"part-{number}"
        if path.exists():
            continue
        rng = np.random.default_rng(number)
        predictions = np.float32(rng.beta(2, 6, (size, 1)))
        labels = np.float32(rng.random((size, 1)) < predictions)
        line_numbers = np.arange(number * size, (number + 1) * size, dtype=np.uint64)
        ids = format_keys(b"id", Ragged(line_numbers, np.arange(size + 1)), counted=False)
        path.write_bytes(field_lines(ids, None, {"label": labels, "prediction": predictions}).tobytes())
    return directory


def dump_metrics() -> Figures:
    """Time `psgpu-dump metrics` and a plain loop with scikit-learn, each as a whole process."""
    directory = _dump()
    programs = {"psgpu": ["-m", "psgpu.cli.dump", "metrics", "--json"], "plain": ["-c", _PLAIN_LOOP]}
    figures: Figures = {}
    metrics = {}
    for name, words in programs.items():
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words, directory], stdout=subprocess.PIPE)
        assert process.stdout
        metrics[name] = json.load(process.stdout)
        _pid, _status, usage = os.wait4(process.pid, 0)
        figures[f"{name}_seconds"] = time.perf_counter() - began
        figures[f"{name}_peak_bytes"] = usage.ru_maxrss * 1024
    for name, value in metrics["plain"].items():
        assert abs(metrics["psgpu"][name] - value) < 1e-9, name
    return figures


if __name__ == "__main__":
    run_probe(parse, arrow_csv, short_job, dump_metrics)
