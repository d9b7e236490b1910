"""Run the probes in turn, several times, and print medians, spreads and ratios."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from psgpu.cli.printer import print_table
from psgpu.system.machine import cpu_allowance
from tools.bench.peers import python_of
from tools.bench.probe import ROOT, WORK, Figures, probe_command
from tools.bench.targets import TARGETS, Probe, Target, probes
from tools.bench.workloads import W

_PROBE_SECONDS = 1800
_ERROR_CHARACTERS = 8000  # of a failed probe's output, from its end
# Small, but with several passes and epochs and a dump, so that it calls the kernels that the measured jobs call.
_WARM_UP_JOB = {"workload": "tiny", "batch_size": 128, "pass_size": 256, "epochs": 2, "dump_fields": "label,prediction"}

# The chart's panels, and in each the probe of each bar. psgpu's bar comes first.
_PANELS = {
    "Whole job": {"psgpu": "w", "Paddle": "paddle"},
    "Training steps": {
        "psgpu": "small",
        "FBGEMM": "small_fbgemm",
        "TorchRec": "small_torchrec",
        "nn.Embedding": "small_embedding",
    },
    "Embedding step": {"psgpu": "alone", "FBGEMM": "alone_fbgemm", "nn.Embedding": "alone_embedding"},
}


class ProbeError(Exception):
    """Its text ends with what the probe has printed last."""


def measure(probe: Probe) -> Figures:
    command = probe_command(probe.call, probe.arguments, python=python_of(probe.peer))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_PROBE_SECONDS, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        last_words = (error.stderr or b"").decode(errors="replace")[-_ERROR_CHARACTERS:]
        raise ProbeError(f"{error}\n{last_words}") from None
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def warm_up(chosen: Collection[Probe]) -> None:
    """Compile the kernels of the jobs: they depend on the code, on the data's form and on there being other workers."""
    # pip has done this for the release and the peers. With PYTHONDONTWRITEBYTECODE, nothing would for a checkout.
    compileall.compile_dir(ROOT / "psgpu", quiet=1)
    kinds = set()
    for probe in chosen:
        if probe.call in ("jobs:job", "jobs:cached_job"):
            given = probe.arguments
            kinds.add((given.get("released", False), given.get("form", "multislot"), min(given.get("workers", 1), 2)))
    for released, form, workers in sorted(kinds):
        measure(Probe("", "jobs:job", _WARM_UP_JOB | {"released": released, "form": form, "workers": workers}))
    for probe in chosen:
        if probe.call == "din_jobs:psgpu_din":  # sequences and another width have kernels of their own
            measure(probe)


def measure_in_rounds(chosen: dict[str, Probe], rounds: int) -> tuple[dict[str, list[float]], list[str]]:
    """Return the values of each "probe.figure", and the probes that failed, whose errors are printed at once.

    The probes take turns, so a slow spell of the machine hits all. Every second round runs backwards: on a virtual
    machine, memory that the probe before has just freed is much cheaper to touch than any other.
    """
    runs: dict[str, list[float]] = {}
    failed: list[str] = []
    for number in range(1, rounds + 1):
        in_turn = chosen.items() if number % 2 else reversed(chosen.items())
        for name, probe in in_turn:
            if name in failed or (probe.slow and number > 1):
                continue
            print(f"round {number}: {name}", file=sys.stderr, flush=True)
            try:
                figures = measure(probe)
            except ProbeError as error:
                print(f"{name} failed: {error}", file=sys.stderr, flush=True)
                failed.append(name)
                continue
            for figure, value in figures.items():
                runs.setdefault(f"{name}.{figure}", []).append(value)
    return runs, failed


def judge(target: Target, medians: Figures) -> dict[str, Any] | None:
    """Return the target's row of the report, or None if a probe that it needs has not run."""
    try:
        value = target.value(medians)
    except KeyError:
        return None
    row = {"measure": target.name, "value": round(value, 2), "target": "", "met": ""}
    if target.least is not None:
        row["target"] = f">= {target.least}"
        row["met"] = "met" if value >= target.least else "MISSED"
    elif target.most is not None:
        row["target"] = f"<= {target.most}"
        row["met"] = "met" if value <= target.most else "MISSED"
    return row


def plot(medians: Figures, path: Path) -> None:
    """Draw the chart, if all of its probes have run."""
    if not all(f"{probe}.rate" in medians for bars in _PANELS.values() for probe in bars.values()):
        return
    from matplotlib.figure import Figure

    figure = Figure((10, 2.2), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        rates = [medians[f"{probe}.rate"] / 1000 for probe in bars.values()]
        drawn = axes.barh(list(bars), rates, color=["#1f6feb", "#999", "#999", "#999"])
        axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
        axes.set(title=title, xlabel="thousand samples/s", xlim=(0, 1.25 * max(rates)), ylim=(3.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def print_process_times(names: Iterable[str], medians: Figures) -> None:
    """Print the wall time and the CPU time of the probes that run whole programs."""
    columns = {
        "rate": "samples/s",
        "seconds": "training, s",
        "process_seconds": "start to exit, s",
        "process_cpu_seconds": "CPU of all processes, s",
    }
    rows = [
        [name, *(medians.get(f"{name}.{figure}", "") for figure in columns)]
        for name in names
        if f"{name}.process_seconds" in medians
    ]
    if rows:
        print_table(["program", *columns.values()], rows)
        print()


def choose_probes() -> tuple[dict[str, Probe], int]:
    """Return the probes that the command line names, and the number of rounds."""
    known = probes()
    groups = sorted({group for probe in known.values() for group in probe.groups.split()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"groups ({', '.join(groups)}) or probes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    wanted = set(options.only or groups)
    if unknown := wanted - {*groups, *known}:
        parser.error(f"no group or probe is named {', '.join(sorted(unknown))}")
    return {name: probe for name, probe in known.items() if wanted & {name, *probe.groups.split()}}, options.rounds


def main() -> None:
    chosen, rounds = choose_probes()
    if any(probe.peer in ("paddle", "vw") for probe in chosen.values()):
        W.written()  # which takes psgpu, and their environments have none
    warm_up(chosen.values())
    runs, failed = measure_in_rounds(chosen, rounds)
    medians = {name: statistics.median(values) for name, values in runs.items()}
    judged = [judge(target, medians) for target in TARGETS]
    results = [row for row in judged if row is not None]

    spreads = [[name, medians[name], min(values), max(values)] for name, values in runs.items()]
    print_table(["figure", "median", "least", "most"], spreads)
    print()
    print_process_times(chosen, medians)
    print_table(["measure", "value", "target", ""], [list(row.values()) for row in results])
    report = {"cpus": cpu_allowance(), "runs": runs, "targets": results, "failed": failed}
    (WORK / "results.json").write_text(json.dumps(report, indent=1))
    plot(medians, WORK / "performance.png")
    if failed:
        sys.exit(f"These probes failed, so their targets are missing: {', '.join(failed)}. Their errors are above.")


if __name__ == "__main__":
    main()
