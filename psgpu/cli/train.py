"""psgpu-train"""

import signal
from typing import Any, NoReturn

from psgpu.cli.command import parse_options, run_command
from psgpu.config.job import JobConfig
from psgpu.errors import JobError
from psgpu.stages import STAGES


def main() -> None:
    run_command(_train)


def _train() -> None:
    usage = "--fleet-desc FILE --train PATH... [--eval PATH...] --output DIR"
    config = parse_options(JobConfig, "Train a click-through model on a parameter server.", usage)
    signal.signal(signal.SIGTERM, _terminated)
    from psgpu.job.launch import train

    summary = train(config).metrics
    from psgpu.job.display import metrics_line

    for phase in ("train", "eval"):
        if phase in summary:
            print(metrics_line(phase, summary[phase]))
    for number, table in summary["tables"].items():
        print(f"table {number}: {table['keys']:,} keys, {table['keys_with_embedx']:,} with embedx")
    if config.profile:
        print("seconds  ", *(f"{stage:>10}" for stage in STAGES))
        for rank, worker in enumerate(summary["workers"]):
            print(f"worker {rank:<2}", *(f"{worker['seconds'][stage]:10.3f}" for stage in STAGES))


def _terminated(*_: Any) -> NoReturn:
    raise JobError("stopped by SIGTERM")


if __name__ == "__main__":
    main()
