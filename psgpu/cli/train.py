"""psgpu-train"""

from psgpu.cli.command import end_on_sigterm, parse_options, run_command
from psgpu.config.job import JobConfig
from psgpu.system.timers import STAGES


def main() -> None:
    run_command(_train)


def _train() -> None:
    usage = "[--fleet-desc FILE] --train PATH... [--eval PATH...] --output DIR"
    config = parse_options(JobConfig, "Train a click-through model on a parameter server.", usage)
    end_on_sigterm()
    from psgpu.job.launch import train

    summary = train(config).metrics
    from psgpu.job.report.display import metrics_line

    if "best_epoch" in summary:
        print(f"kept epoch {summary['best_epoch']} of {len(summary['epochs'])}")
    for phase in ("train", "eval"):
        if phase in summary:
            print(metrics_line(phase, summary[phase]))
    for number, table in summary.get("tables", {}).items():
        print(f"table {number}: {table['keys']:,} keys, {table['keys_with_embedx']:,} with embedx")
    if config.profile and summary:
        print("seconds  ", *(f"{stage:>10}" for stage in STAGES))
        for rank, worker in enumerate(summary["workers"]):
            print(f"worker {rank:<2}", *(f"{worker['seconds'][stage]:10.3f}" for stage in STAGES))


if __name__ == "__main__":
    main()
