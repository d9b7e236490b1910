"""psgpu-train"""

from typing import Any

from psgpu.cli.command import parse_options
from psgpu.cli.entry import end_on_sigterm
from psgpu.cli.help_texts import TRAIN
from psgpu.config.job import JobConfig
from psgpu.errors import counted
from psgpu.process.standard_streams import excuse_lost_output
from psgpu.system.timers import STAGES


def run() -> None:
    config = parse_options(JobConfig, TRAIN)
    end_on_sigterm()
    from psgpu.job.launch import train  # only now, so that --help and a wrong option are quick

    summary = train(config).metrics
    if summary:  # there is none after a dry run, nor on torchrun's later ranks
        _print_summary(summary)
        if config.profile:
            _print_profile(summary["workers"])
    if not config.dry_run:
        excuse_lost_output()


def _print_summary(summary: dict[str, Any]) -> None:
    from psgpu.job.report.display import metrics_text

    if "best_epoch" in summary:
        print(f"kept epoch {summary['best_epoch']} of {len(summary['epochs'])}")
    if watched := summary.get("watch"):
        print(
            f"stopped after {watched['samples']:,} samples of {counted(watched['files'], 'file')}. "
            "--resume goes on from there"
        )
    for phase in ("train", "eval"):
        if phase in summary:
            print(metrics_text(phase, summary[phase]))
    for number, table in summary["tables"].items():
        line = f"table {number}: {table['keys']:,} keys"
        if table["keys_with_embedx"] < table["keys"]:
            line += f", {table['keys_with_embedx']:,} of them with an embedding vector"
        print(line)


def _print_profile(workers: list[dict[str, Any]]) -> None:
    print("seconds  ", *(f"{stage:>10}" for stage in STAGES))
    for rank, worker in enumerate(workers):
        print(f"worker {rank:<2}", *(f"{worker['seconds'][stage]:10.3f}" for stage in STAGES))
