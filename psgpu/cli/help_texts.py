"""The `--help` of the commands that take declared options. What each option says stands in its declaration."""

from psgpu.cli.help_layout import HelpPage

_TERMS = {
    "key": "the 64-bit id of a category, such as one user. A column's values are hashed to keys",
    "row": "a key's embedding, with its optimizer state",
    "table": "the rows of all keys. It grows as new keys appear",
    "score": "how much a key matters: its clicks, plus a tenth of its other occurrences",
    "dense model": "the PyTorch module that turns embeddings and numbers into predictions",
    "worker": "a process that computes, by default one for each GPU",
    "server": "a process that holds rows",
    "pass": "a stretch of many batches, whose rows are loaded onto the devices together. An epoch has one or more",
    "publication": "a copy of the model for serving: a whole base, or a delta of what has changed since the last",
    "end of a day": "the daily upkeep of the tables, which deletes rare and old keys",
    "dump": "a file of chosen values for each sample, which psgpu-dump analyses",
}


def _terms(*names: str) -> dict[str, str]:
    return {name: _TERMS[name] for name in names}


TRAIN = HelpPage(
    usage="--train PATH... [--eval PATH...] --output DIR",
    summary="Train a click-through model on CSV, Parquet or text logs. The format and the columns' roles are "
    "detected, and --dry-run prints them.",
    examples=(
        "psgpu-train --train log.csv --label clicked --output out --dry-run",
        "psgpu-train --train log.csv --label clicked --eval-fraction 0.2 --output out",
    ),
    terms=_TERMS,
    groups={
        "Common options": "--train --label --output --eval --eval-fraction --dry-run --sparse --dense --exclude "
        "--model --hidden --embedding-dim --epochs --batch-size --sparse-lr --dense-lr --overwrite --resume",
        "Reading files": "[files]",
        "Features": "[data] [features]",
        "Labels and losses": "[targets] --weight --show --negative-rate",
        "The dense model": "[network]",
        "Embedding tables": "[table] --sparse-l2 --embedx-threshold",
        "Training": "[run] --shuffle --pass-size",
        "Evaluating and monitoring": "[evaluation] --early-stop --early-stop-metric --tensorboard --profile",
        "Dumps": "[dump]",
        "Checkpoints": "[checkpoints]",
        "Publishing for serving": "--publish --publish-every --publish-precision [life_cycle]",
        "Deleting rare and old keys": "--end-of-day [shrinking]",
        "Training on files as they arrive": "[watching]",
        "Devices and processes": "[workers] [readers] [servers] [result]",
        "Speed": "[step] --prefetch [caches]",
        "Using servers that are running": "[service] --tables",
        "PaddlePaddle's files": "[job] --data-feed --table-slots --parse-ins-id --parse-content --parse-logkey "
        "--allow-pipe-command",
    },
)

PREDICT = HelpPage(
    usage="--checkpoint DIR --data PATH... --output DIR",
    summary="Predict with a trained model, into predictions.parquet in the order of the data. If the data has labels, "
    "print its metrics too.",
    examples=(
        "psgpu-predict --checkpoint out --data new.csv --output scored",
        "psgpu-predict --checkpoint out --data test.csv --importance --output ranked",
    ),
    terms=_terms("key", "row", "table", "worker", "server", "pass", "publication", "dump"),
    groups={
        "Common options": "--checkpoint --data --output --overwrite --ins-id [predict] --importance",
        "Feature importance": "[importance]",
        "Reading files": "[files]",
        "Dumps": "[dump]",
        "Devices and processes": "[workers] --batch-size --pass-size [readers] [servers] [result]",
        "PaddlePaddle's files": "--data-feed --parse-ins-id --parse-content --parse-logkey --allow-pipe-command",
    },
)

SERVE = HelpPage(
    usage="(--load DIR | --follow DIR | --fleet-desc FILE | --data-dir DIR)",
    summary="Serve embedding tables over gRPC, to psgpu.Client, psgpu.nn and training jobs. For a server that answers "
    "with predictions, see psgpu-score.",
    examples=(
        "psgpu-serve --load out --read-only --listen 127.0.0.1:7000",
        "psgpu-serve --load out --data-dir rows-0 --shard 0/2 --listen 127.0.0.1:7000",
    ),
    terms=_terms("key", "row", "table", "score", "publication", "end of a day"),
    groups={
        "Common options": "--load --follow --fleet-desc --listen --shard --read-only --data-dir",
        "Memory and disk": "--max-memory --cache-memory --fsync",
        "Operation": "[server]",
        "Encryption and access": "[access]",
        "Which keys are kept and published": "[shrinking] [life_cycle]",
    },
)

SCORE = HelpPage(
    usage="(--load DIR | --follow DIR) [--http-listen HOST:PORT]",
    summary="Answer requests with a trained model's predictions. A request has the same columns as the training data, "
    "in the Open Inference Protocol (KServe v2) over gRPC or HTTP.",
    examples=(
        "psgpu-score --load out --http-listen 127.0.0.1:8000",
        "curl http://127.0.0.1:8000/v2/models/psgpu    # lists the columns to send",
    ),
    terms=_terms("key", "row", "dense model", "publication"),
    groups={
        "Common options": "--load --follow --listen --http-listen",
        "The model": "[model]",
        "Load and monitoring": "[server]",
        "Encryption and access": "[access]",
        "Embeddings in other servers": "[rows]",
    },
)
