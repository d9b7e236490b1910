"""Files to samples, the way a job reads them."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

from psgpu import JobConfig
from psgpu.data.paths import find_files
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine
from psgpu.job.resolve.request import find_origin
from psgpu.job.resolve.resolution import make_task


def read(directory, *contents, **options):
    shutil.rmtree(directory / "data", ignore_errors=True)
    (directory / "data").mkdir()
    for number, content in enumerate(contents):
        (directory / f"data/f{number}").write_bytes(content if isinstance(content, bytes) else content.encode())
    config = JobConfig(train=directory / "data", output=directory / "out", **options)
    task = make_task(config, find_origin(config, False), {"train": find_files(config.train)}, 1, 1)
    parser, parts, bad = task.format.parser(task.columns, config.max_bad_lines), [], []
    for file in (file for file in task.files["train"] if file.size):
        lines = 0
        for samples, count, faults, _ in parser.read(file, 0, None):
            parts.append(replace(samples, origin=samples.origin + lines))
            bad += [BadLine(lines + fault.line, str(fault)) for fault in faults]
            lines += count
    samples = Samples.concatenate(parts).with_slots([task.columns.keys.index(name) for name in task.schema.sparse])
    keys = [
        samples.keys.data[a:b].tolist() for a, b in zip(samples.keys.offsets, samples.keys.offsets[1:], strict=False)
    ]
    return SimpleNamespace(
        samples=samples, keys=keys, schema=task.schema, bad=bad, parser=parser, format=task.format.name
    )
