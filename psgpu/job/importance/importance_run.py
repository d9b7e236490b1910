"""From a prediction's plan to the importance of its features."""

import contextlib
import sys
import time
from collections.abc import Iterator

import numpy as np

from psgpu.analysis.importance_file import Importance, Model
from psgpu.analysis.scored_rows import Floats
from psgpu.config.predict_options import IMPORTANCE_SAMPLES, ImportanceOptions
from psgpu.data.columns import Columns
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.errors import InputError
from psgpu.scoring.importance.measurement import LabelledSamples, Measurement
from psgpu.scoring.importance.reservoir import Reservoir
from psgpu.system.machine import cpu_allowance
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.cutter import Cutter
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Position
from psgpu.worker.record.sample_labels import labels_of

_MOST_ITEMS = 20_000_000  # keys, slots and numbers in the samples, unless the user has said how many to draw
_LOG_SECONDS = 10


def measure_importance(plan: JobPlan, options: ImportanceOptions, threads: int | None) -> Importance:
    """This reads the data and the checkpoint once more, and needs neither the workers nor the servers."""
    columns = plan.data.columns
    if options.importance_samples:
        reservoir = Reservoir(options.importance_samples)
    else:
        reservoir = Reservoir(IMPORTANCE_SAMPLES, _MOST_ITEMS)
    print("importance: drawing samples", file=sys.stderr, flush=True)
    for block in _all_samples(plan):
        reservoir.offer(block, np.flatnonzero(~np.isnan(_labels(columns, block)).all(axis=1)))
    if reservoir.offered < 2:
        raise InputError(f"--importance needs at least 2 samples with a valid label, and there are {reservoir.offered}")
    samples = reservoir.drawn()
    repeats = min(options.importance_repeats, len(samples) - 1)

    logged_at = time.monotonic()

    def show_progress(done: int, features: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at >= _LOG_SECONDS:
            logged_at = time.monotonic()
            print(f"importance: {done:,} of {features:,} features", file=sys.stderr, flush=True)

    assert plan.start.checkpoint
    with contextlib.redirect_stdout(sys.stderr):  # as in a worker, what a model prints stays out of the results
        measurement = Measurement(
            plan.start.checkpoint,
            plan.model.name,
            LabelledSamples(columns=columns, samples=samples, labels=_labels(columns, samples)),
            repeats=repeats,
            batch_size=plan.data.batch_size,
            threads=threads or cpu_allowance(),
        )
        labels = measurement.run(show_progress)
    return Importance(
        samples=len(samples),
        samples_in_data=reservoir.offered,
        repeats=repeats,
        labels=labels,
        model=Model.of(plan.start.checkpoint),
    )


def _all_samples(plan: JobPlan) -> Iterator[Samples]:
    """Yield them in the files' order, as a lone worker reads them."""
    data = plan.data
    cutter = Cutter(
        data,
        Phase.PREDICT,
        Position(),
        parser=data.format.parser(data.columns, data.max_bad_lines),
        group=Group(),
        readers=plan.topology.readers,
        most_readers=plan.topology.readers,
        timeout=plan.timeout,
        timers=StageTimers(),
        report_skipped=lambda skipped: None,  # the workers have named them
    )
    with contextlib.closing(cutter):
        while not cutter.finished():
            for piece in cutter.cut():
                yield piece.samples


def _labels(columns: Columns, samples: Samples) -> Floats:
    """Return [samples, targets], with NaN where one is missing."""
    by_target = [labels_of(columns, samples, number) for number in range(len(columns.schema.targets))]
    return np.stack(by_target, axis=1, dtype=np.float64)
