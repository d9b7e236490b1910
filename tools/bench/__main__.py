"""Run the probes in turn, several times, and print medians, spreads and ratios."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from psgpu.cli.printer import print_table
from psgpu.system.machine import cpu_allowance
from tools.bench.probe import ROOT, WORK, Figures
from tools.bench.targets import TARGETS, Probe, probes
from tools.bench.workloads import WORKLOADS

_PEERS = {
    "paddle": ["paddlepaddle==2.6.2 numpy<2 protobuf==4.25.8 setuptools"],
    "torchrec": [
        "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions protobuf numpy",
        "--no-deps torchrec==1.8.0",
    ],
}


def python_of(peer: str | None) -> Path:
    if peer is None:
        return Path(sys.executable)
    home = ROOT / "build/peers" / peer
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in _PEERS[peer]:
            subprocess.run([home / "bin/pip", "install", "--quiet", *packages.split()], check=True, cwd=home)
        (home / "ready").touch()
    return home / "bin/python"


def measure(probe: Probe) -> Figures:
    module, function = probe.call.split(":")
    command = [python_of(probe.environment), "-m", f"tools.bench.{module}", function, json.dumps(probe.arguments)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=1800
    )
    if done.returncode:
        sys.exit(f"{probe.call} failed:\n{done.stderr[-4000:]}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def plot(medians: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "Whole job": {"psgpu": "w", "Paddle": "paddle"},
        "Training steps": {
            "psgpu": "small",
            "FBGEMM": "small_fbgemm",
            "TorchRec": "small_torchrec",
            "nn.Embedding": "small_embedding",
        },
        "Embedding step": {"psgpu": "alone", "FBGEMM": "alone_fbgemm", "nn.Embedding": "alone_embedding"},
    }
    figure = Figure((10, 2.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        rates = [medians[f"{probe}.rate"] / 1000 for probe in names.values()]
        axes.bar_label(axes.barh(list(names), rates, color=["#1f6feb", *["#999"] * 3]), fmt="{:,.0f}", padding=3)
        axes.set(title=title, xlabel="thousand samples/s", xlim=(0, 1.25 * max(rates)), ylim=(3.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="groups (job, steps, service, dump, pipeline) or probes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = {
        name: probe for name, probe in probes().items() if not options.only or {name, probe.group} & {*options.only}
    }
    if any(probe.group in ("job", "pipeline") for probe in chosen.values()):
        WORKLOADS["w"].written()
        measure(Probe("job", "jobs:job", {"workload": "tiny", "dump_fields": "label"}))  # compiles the kernels
    runs: dict[str, list[float]] = {}
    for number in range(options.rounds):
        for name, probe in chosen.items():
            if not (number and probe.slow):
                print(f"round {number + 1}: {name}", file=sys.stderr, flush=True)
                for key, value in measure(probe).items():
                    runs.setdefault(f"{name}.{key}", []).append(value)

    medians, results = {name: statistics.median(values) for name, values in runs.items()}, list[dict[str, Any]]()
    for name, value, least, most in TARGETS:
        with contextlib.suppress(KeyError):
            found = value(medians.__getitem__)
            met = "" if least is most else "met" if (least or found) <= found <= (most or found) else "MISSED"
            results.append(
                {
                    "measure": name,
                    "value": round(found, 2),
                    "target": f">= {least}" if least else f"<= {most}" if most else "",
                    "met": met,
                }
            )
    print_table(
        ["figure", "median", "least", "most"], ([name, medians[name], min(own), max(own)] for name, own in runs.items())
    )
    print()
    print_table(["measure", "value", "target", ""], ([*result.values()] for result in results))
    (WORK / "results.json").write_text(
        json.dumps({"cpus": cpu_allowance(), "runs": runs, "targets": results}, indent=1)
    )
    with contextlib.suppress(KeyError):
        plot(medians, WORK / "performance.png")


if __name__ == "__main__":
    main()
