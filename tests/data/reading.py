"""Files to samples, the way a job reads them."""

import io
import shutil
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet

from psgpu import JobConfig
from psgpu.data.paths import find_files
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine
from psgpu.job.resolve.data_source import inspect_data
from psgpu.job.resolve.request import training_request
from psgpu.worker.job_state import Phase


def parquet(**columns):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(
        pa.table(columns), sink, row_group_size=2 if len(next(iter(columns.values()))) < 10 else 100
    )
    return sink.getvalue()


def data_source(directory, *contents, **options):
    """Write a file for each content, and let a job look at them."""
    shutil.rmtree(directory / "data", ignore_errors=True)
    (directory / "data").mkdir()
    for number, content in enumerate(contents):
        (directory / f"data/f{number}").write_bytes(content if isinstance(content, bytes) else content.encode())
    return _inspected(directory, directory / "data", options)


def _inspected(directory, paths, options):
    config = JobConfig(train=paths, output=directory / "out", **options)
    return inspect_data(training_request(config), {Phase.TRAIN: find_files(config.train)})


def read(directory, *contents, **options):
    return _read_all(data_source(directory, *contents, **options))


def read_paths(directory, *paths, **options):
    return _read_all(_inspected(directory, paths, options))


def _read_all(source):
    schema = source.columns.schema
    parser = source.format.parser(source.columns, source.options.max_bad_lines)
    parts = []
    bad = []
    for file in (file for file in source.files[Phase.TRAIN] if file.size):
        lines = 0
        for parsed in parser.read(file, 0, None):
            parts.append(replace(parsed.samples, origin=parsed.samples.origin + lines))
            bad += [BadLine(lines + fault.line, str(fault)) for fault in parsed.bad]
            lines += parsed.lines
    samples = Samples.concatenate(parts).with_slots([source.columns.keys.index(name) for name in schema.sparse])
    keys = [samples.keys.data[start:stop].tolist() for start, stop in pairwise(samples.keys.offsets)]
    return SimpleNamespace(samples=samples, keys=keys, schema=schema, bad=bad, parser=parser, format=source.format.name)
