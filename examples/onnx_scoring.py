"""Score a Parquet file with an exported model and onnxruntime, with rows from an embedding server.

    psgpu-table export out --to onnx --output model.onnx
    psgpu-serve --load out --read-only --listen 127.0.0.1:7000 &
    python examples/onnx_scoring.py model.onnx 127.0.0.1:7000 new.parquet

All that it knows of the model is the description in the file. It goes a row at a time, to be read and ported, not to
be fast. Cells are typed: text, numbers, times, or lists of those. docs/onnx.md has the rules that it follows.
"""

import bisect
import itertools
import json
import math
import sys

import numpy as np
import onnxruntime
import pyarrow.parquet
import xxhash

import psgpu


class OnnxScorer:
    def __init__(self, path, client):
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.description = json.loads(self.session.get_modelmeta().custom_metadata_map["psgpu"])
        if self.description["version"] != 1:
            raise ValueError(f"{path} has a description of version {self.description['version']}")
        self.client = client

    def predict(self, rows):
        """Each row is a dict from a column's name to its cell."""
        (predictions,) = self.session.run([self.description["output"]["name"]], self.inputs(rows))
        return predictions

    def inputs(self, rows):
        return {
            described["name"]: np.array([self.input_of_row(described, row) for row in rows], described["type"])
            for described in self.description["inputs"]
        }

    def input_of_row(self, described, row):
        if described["holds"] == "pooled":
            return [self.pooled(name, row) for name in described["features"]]
        if described["holds"] == "sequence":
            return self.sequence(described["feature"], row)
        if described["holds"] == "lengths":
            keys, _ = self.keys(described["feature"], row)
            return len(keys)
        values = np.nan_to_num(np.concatenate([numbers(column, row) for column in described["columns"]]))
        return np.sign(values) * np.log1p(np.abs(values)) if described["transform"] == "log1p" else values

    def pooled(self, name, row):
        feature = self.description["features"][name]
        keys, weights = self.keys(name, row)
        if feature["pooling"] == "mean":
            weights = weights / weights.sum() if weights.sum() else np.zeros_like(weights)
        counts, embeddings = self.pull(keys, feature["table"])
        return self.with_cvm(counts.sum(0), weights @ embeddings)

    def sequence(self, name, row):
        feature = self.description["features"][name]
        keys, weights = self.keys(name, row)
        counts, embeddings = self.pull(keys, feature["table"])
        filled = self.with_cvm(counts, weights[:, None] * embeddings)
        return np.pad(filled, [(0, feature["length"] - len(keys)), (0, 0)])

    def pull(self, keys, table):
        """Return the keys' show and click, and their embeddings."""
        pulled = self.client.pull(keys, table, counts=True)
        return pulled[:, :2], pulled[:, 2:]

    def with_cvm(self, counts, embeddings):
        if not self.description["cvm"]:
            return embeddings
        show, click = np.log1p(counts[..., :1]), np.log1p(counts[..., 1:])
        return np.concatenate([show, click - show, embeddings], axis=-1)

    def keys(self, name, row):
        """Return the keys that a row has for a feature, and the weight of each."""
        feature = self.description["features"][name]
        if feature["keys"] in ("hashed", "raw"):
            return read_keys(feature, row)
        if feature["keys"] == "cross":
            parts = [self.keys(part, row)[0] for part in feature["parts"]]
            keys = [cross_key(feature["hashed_as"], combination) for combination in itertools.product(*parts)]
        else:
            number = self.made_number(feature, row)
            keys = [] if number is None else [hashed(feature, number)]
        return keys, np.ones(len(keys))

    def made_number(self, feature, row):
        """Return the hour, the weekday or the bucket, or None if the value behind it is missing."""
        if feature["keys"] in ("hour", "weekday"):
            time = row[feature["column"]]
            if time is None:
                return None
            return time.hour if feature["keys"] == "hour" else time.weekday()
        dense = next(described for described in self.description["inputs"] if described["holds"] == "dense")
        column = next(column for column in dense["columns"] if column["name"] == feature["column"])
        value = numbers(column, row)[feature["index"]]
        if math.isnan(value):
            return None
        if feature["keys"] == "quantile":
            return bisect.bisect_right(feature["edges"], value)
        return int(math.copysign(math.floor(2 * math.log2(1 + abs(value))), value))


def read_keys(feature, row):
    values = items(row[feature["column"]], feature["separator"])
    has_weights = values and feature["weights"]
    weights = items(row[feature["weights"]], feature["separator"]) if has_weights else [1] * len(values)
    kept = []
    for value, weight in zip(values, weights, strict=True):
        if is_missing(value):
            continue
        key = hashed(feature, value) if feature["keys"] == "hashed" else int(value) % 2**64
        if str(key) != feature["padding_key"]:
            kept.append((key, float(weight)))
    if "length" in feature:
        kept = kept[-feature["length"] :]
    return [key for key, _ in kept], np.array([weight for _, weight in kept])


def hashed(feature, value):
    return int(psgpu.hash_keys(feature["hashed_as"], [value])[0])


def cross_key(name, keys):
    crossed = xxhash.xxh64_intdigest(name.strip().lower().encode())
    for key in keys:
        crossed = xxhash.xxh64_intdigest(key.to_bytes(8, "little"), seed=crossed)
    return crossed


def numbers(column, row):
    """Return a dense column's values, rounded to float32 as training reads them. A missing one is NaN."""
    values = items(row[column["name"]], column["separator"]) or [None] * column["width"]
    return np.float32([np.nan if is_missing(value) else value for value in values]).astype(np.float64)


def items(cell, separator):
    if isinstance(cell, list):
        return cell
    if is_missing(cell):
        return []
    return cell.split(separator) if separator and isinstance(cell, str) else [cell]


def is_missing(value):
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


if __name__ == "__main__":
    model, servers, data = sys.argv[1:]
    with psgpu.Client(servers) as client:
        for prediction in OnnxScorer(model, client).predict(pyarrow.parquet.read_table(data).to_pylist()):
            print(*np.atleast_1d(prediction))
