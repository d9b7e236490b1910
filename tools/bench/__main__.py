"""Run the probes in turn, several times, and print medians, spreads and ratios."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from psgpu.cli.printer import print_table
from psgpu.system.machine import cpu_allowance
from tools.bench.peers import python_of
from tools.bench.probe import ROOT, WORK, Figures, probe_command
from tools.bench.targets import TARGETS, Probe, Target, probes
from tools.bench.workloads import WORKLOADS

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


def measure(probe: Probe) -> Figures:
    command = probe_command(probe.call, probe.arguments, python=python_of(probe.peer))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{probe.call} failed:\n{done.stderr[-4000:]}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def measure_in_rounds(chosen: dict[str, Probe], rounds: int) -> dict[str, list[float]]:
    """Return the values of each "probe.figure". The probes take turns, so a slow spell of the machine hits all."""
    if any(probe.group in ("job", "pipeline") for probe in chosen.values()):
        WORKLOADS["w"].written()
        measure(Probe("job", "jobs:job", {"workload": "tiny", "dump_fields": "label"}))  # compiles the kernels
    runs: dict[str, list[float]] = {}
    for number in range(1, rounds + 1):
        for name, probe in chosen.items():
            if probe.slow and number > 1:
                continue
            print(f"round {number}: {name}", file=sys.stderr, flush=True)
            for figure, value in measure(probe).items():
                runs.setdefault(f"{name}.{figure}", []).append(value)
    return runs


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="groups (job, steps, service, dump, pipeline) or probes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = probes()
    if options.only:
        chosen = {name: probe for name, probe in chosen.items() if name in options.only or probe.group in options.only}

    runs = measure_in_rounds(chosen, options.rounds)
    medians = {name: statistics.median(values) for name, values in runs.items()}
    judged = [judge(target, medians) for target in TARGETS]
    results = [row for row in judged if row is not None]

    spreads = [[name, medians[name], min(values), max(values)] for name, values in runs.items()]
    print_table(["figure", "median", "least", "most"], spreads)
    print()
    print_table(["measure", "value", "target", ""], [list(row.values()) for row in results])
    report = {"cpus": cpu_allowance(), "runs": runs, "targets": results}
    (WORK / "results.json").write_text(json.dumps(report, indent=1))
    plot(medians, WORK / "performance.png")


if __name__ == "__main__":
    main()
