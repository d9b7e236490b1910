"""`psgpu.load(...).predict` beside the release's. Each runs in a process of its own, on a job that it has trained."""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.parquet

import psgpu
from tools.bench.peers import RELEASE, earlier_code
from tools.bench.probe import ROOT, Figures, environment_with, probe_command, run_probe

SIZES = (1, 200)  # rows in a call
FORMS = {
    "arrow": lambda table: table,
    "dict": lambda table: table.to_pydict(),
    "frame": lambda table: table.to_pandas(),
}
_DIFFERENT_CALLS = 100
_TURNS = 6
_TURN_SECONDS = 0.05


def predict_on_demand(checkpoint: str, rows: str, code: str) -> Figures:
    """For each line "SIZE_FORM" of the input, take a turn at such calls and print their times."""
    assert Path(psgpu.__file__).is_relative_to(Path(code, "psgpu")), psgpu.__file__
    predictor = psgpu.load(checkpoint)
    table = pyarrow.parquet.read_table(rows)
    cases = {}
    for size, (form, convert) in itertools.product(SIZES, FORMS.items()):
        parts = [convert(table.slice(number * size, size)) for number in range(_DIFFERENT_CALLS)]
        assert predictor.predict(parts[0]).shape == (size,)
        cases[f"{size}_{form}"] = itertools.cycle(parts)
    for line in sys.stdin:
        parts_in_turn = cases[line.strip()]
        times: list[float] = []
        while sum(times) < _TURN_SECONDS:
            part = next(parts_in_turn)
            began = time.perf_counter()
            predictor.predict(part)
            times.append(time.perf_counter() - began)
        print(json.dumps(times), flush=True)
    return {}


@contextlib.contextmanager
def _predicting(code: Path, checkpoint: Path, rows: Path) -> Iterator[Callable[[str], list[float]]]:
    """Start `predict_on_demand` on the psgpu in the folder `code`, and give a function that has it take a turn."""
    arguments = {"checkpoint": str(checkpoint), "rows": str(rows), "code": str(code)}
    command = probe_command("predicting:predict_on_demand", arguments)
    environment = environment_with(code) | {
        "PYTHONSAFEPATH": "1",  # the working directory holds today's code, and must not hide the release's
        "OMP_NUM_THREADS": "1",  # when a core is taken, torch's threads wait for each other for milliseconds
    }
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def take_turn(case: str) -> list[float]:
            assert child.stdin and child.stdout
            print(case, file=child.stdin, flush=True)
            times: list[float] = json.loads(child.stdout.readline())
            return times

        try:
            yield take_turn
        finally:
            child.kill()


def beside_release(hidden: list[int]) -> Figures:
    """The two take short turns, so a slow spell of the machine hits both."""
    from tools.bench.scoring_work import new_rows_file, trained  # the release could not import it

    rows = new_rows_file()
    todays_job = trained(hidden) / "out"
    released_job = trained(hidden, released=True) / "out"
    cases = [f"{size}_{form}" for size in SIZES for form in FORMS]
    times = defaultdict(list)
    with (
        _predicting(ROOT, todays_job, rows) as today,
        _predicting(earlier_code(RELEASE), released_job, rows) as released,
    ):
        for take_turn in (today, released):  # until both have loaded
            take_turn(cases[0])
        for case in cases * _TURNS:
            times[case] += today(case)
            times[f"released_{case}"] += released(case)
    return {f"{name}_p50_ms": 1e3 * statistics.median(own) for name, own in times.items()}


if __name__ == "__main__":
    run_probe(beside_release, predict_on_demand)
