"""psgpu-predict"""

from psgpu.cli.command import parse_options
from psgpu.cli.entry import end_on_sigterm
from psgpu.cli.help_texts import PREDICT
from psgpu.config.predict_options import PredictConfig
from psgpu.dump.output_directory import PREDICTIONS
from psgpu.process.standard_streams import excuse_lost_output
from psgpu.system.storage import locate


def run() -> None:
    config = parse_options(PredictConfig, PREDICT)
    end_on_sigterm()
    from psgpu.job.launch import predict  # only now, so that --help and a wrong option are quick

    summary = predict(config).metrics
    if not summary:  # on torchrun's later ranks
        return
    from psgpu.job.report.display import metrics_text

    path = locate(config.output) / PREDICTIONS
    has_labels = any(label["samples"] for label in summary["eval"].get("labels", {}).values())
    print(metrics_text("eval" if has_labels else "predicted", summary["eval"]))
    print(f"{summary['keys_found']:.1%} of the keys were found; wrote {path}")
    if config.importance:
        from psgpu.cli.importance_table import print_importance

        print_importance(locate(config.output))
    excuse_lost_output()
