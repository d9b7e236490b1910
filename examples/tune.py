"""Search for good settings with Optuna, and print the best.

    pip install optuna
    python examples/tune.py clicks.parquet LABEL [TRIALS]

A fifth of the file is held out, the same fifth in every trial. docs/tuning.md says what else is worth searching.
"""

import sys
import tempfile
from pathlib import Path

import optuna

import psgpu


def held_out_auc(trial: optuna.Trial, data: str, label: str, directory: Path) -> float:
    config = psgpu.JobConfig(
        train=data,
        label=label,
        eval_fraction=0.2,
        hidden=[128, 64],
        embedding_dim=trial.suggest_categorical("embedding_dim", [4, 8, 16]),
        sparse_lr=trial.suggest_float("sparse_lr", 0.005, 0.3, log=True),
        sparse_l2=trial.suggest_float("sparse_l2", 0.001, 3, log=True),
        dense_lr=trial.suggest_float("dense_lr", 0.0003, 0.01, log=True),
        dropout=trial.suggest_float("dropout", 0, 0.4, step=0.1),
        epochs=8,
        early_stop=1,  # the summary is then that of the best epoch
        workers=0,  # in this process, so torch is imported once
        cache_dir=directory / "cache",  # and the file is parsed once
        output=directory / "out",
        overwrite=True,
    )
    summary = psgpu.train(config).metrics
    trial.set_user_attr("epochs", summary["best_epoch"])
    return summary["eval"]["auc"]


def main(data: str, label: str, trials: int) -> None:
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    with tempfile.TemporaryDirectory() as directory:
        study.optimize(
            lambda trial: held_out_auc(trial, data, label, Path(directory)),
            n_trials=trials,
            catch=[psgpu.JobError],  # such as a loss that becomes NaN
        )
    best = study.best_params | study.best_trial.user_attrs
    flags = " ".join(f"--{name.replace('_', '-')} {value:.3g}" for name, value in best.items())
    print(f"auc {study.best_value:.4f} with --hidden 128,64 {flags}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        main(sys.argv[1], sys.argv[2], trials=int(sys.argv[3]) if len(sys.argv) == 4 else 30)
    except psgpu.InputError as error:
        sys.exit(str(error))
