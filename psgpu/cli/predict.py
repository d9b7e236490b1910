"""psgpu-predict"""

from psgpu.cli.command import end_on_sigterm, parse_options, run_command
from psgpu.config.job import PredictConfig
from psgpu.system.storage import locate


def main() -> None:
    run_command(_predict)


def _predict() -> None:
    usage = "--checkpoint DIR --data PATH... --output DIR"
    config = parse_options(PredictConfig, "Predict from a checkpoint, into predictions.parquet.", usage)
    end_on_sigterm()
    from psgpu.job.launch import predict  # only now, so that --help and a wrong option are quick

    summary = predict(config).metrics
    if not summary:  # on torchrun's later ranks
        return
    from psgpu.job.report.display import metrics_text

    path = locate(config.output) / "predictions.parquet"
    print(metrics_text("eval", summary["eval"]))
    print(f"{summary['keys_found']:.1%} of the keys were found; wrote {path}")


if __name__ == "__main__":
    main()
