"""Small dumps of labels and predictions."""

import numpy as np

from psgpu.dump.key_values import values_file_name, write_key_values
from psgpu.system.storage import locate


def write_dump(path, ids=None, **fields):
    """Write a dump whose fields have one value in each instance, and return its path."""
    if ids is None:
        ids = range(len(fields["label"]))
    with path.open("w") as file:
        for id_, *values in zip(ids, *fields.values(), strict=True):
            cells = [f"{name}:1:{value}" for name, value in zip(fields, values, strict=True)]
            print(id_, "", *cells, sep="\t", file=file)
    return path


def random_fields(count):
    """Labels, 300 users, and calibrated predictions with many ties."""
    rng = np.random.default_rng(0)
    predictions = rng.random(count).round(2)
    return {
        "label": (rng.random(count) < predictions).astype(int),
        "user": rng.integers(0, 300, count),
        "prediction": predictions,
    }


def write_values(output, values, number=0, bucketed=()):
    """Store the values of the keys in that output's dump/eval."""
    (output / "dump-values/eval").mkdir(parents=True, exist_ok=True)
    write_key_values(locate(output / "dump-values/eval" / values_file_name(number)), values, bucketed)
