"""What an exported model says of its inputs and its output. docs/onnx.md defines every field.

Users' programs read it. Fields may be added; any other change needs a new version.
"""

from typing import Any

from psgpu.checkpoint.manifest import Manifest
from psgpu.checkpoint.records import Json
from psgpu.schema import Feature, Schema

METADATA_KEY = "psgpu"
BATCH = "batch"  # the name of the one dimension that is not fixed
OUTPUT = "prediction"
DENSE_INPUT = "dense"
_FORMAT = "psgpu-onnx"
_VERSION = 1


def describe(manifest: Manifest, schema: Schema, use_cvm: bool) -> Json:
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "source": {"kind": manifest.kind, "number": manifest.sequence, "id": manifest.id},
        "inputs": _inputs(schema),
        "output": _output(schema),
        "cvm": use_cvm,
        "features": _features(schema),
    }


# Inputs are named by number, since ONNX asks for C identifiers, and a column can have any name.
def pooled_input(table_id: int) -> str:
    return f"embeddings_{table_id}"


def sequence_inputs(number: int) -> tuple[str, str]:
    """Return the names of the embeddings and of the lengths of one of `schema.sequences`."""
    return f"sequence_{number}", f"lengths_{number}"


def _inputs(schema: Schema) -> list[Json]:
    """A tensor that would be empty is no input: several runtimes refuse a dimension of 0."""
    inputs = []
    for table in schema.tables:
        if table.slots:
            shape = [len(table.slots), table.width]
            inputs.append(_input(pooled_input(table.id), "pooled", shape, features=list(table.slots)))
    if schema.dense_features:
        columns = [
            {"name": feature.name, "width": feature.width, "separator": feature.separator or schema.list_separator}
            for feature in schema.dense_features
        ]
        shape = [schema.dense_dim]
        inputs.append(_input(DENSE_INPUT, "dense", shape, columns=columns, transform=schema.dense_transform))
    widths = {table.id: table.width for table in schema.tables}
    for number, feature in enumerate(schema.sequences):
        embeddings, lengths = sequence_inputs(number)
        inputs.append(_input(embeddings, "sequence", [feature.length, widths[feature.table]], feature=feature.name))
        inputs.append(_input(lengths, "lengths", [], feature=feature.name))
    return inputs


def _input(name: str, holds: str, sample_shape: list[int], **details: Any) -> Json:
    kind = "int64" if holds == "lengths" else "float32"
    return {"name": name, "holds": holds, "type": kind, "shape": [BATCH, *sample_shape], **details}


def _output(schema: Schema) -> Json:
    labels = [{"name": target.name, "loss": target.loss} for target in schema.targets]
    shape = [BATCH] if len(labels) == 1 else [BATCH, len(labels)]
    return {"name": OUTPUT, "type": "float32", "shape": shape, "labels": labels}


def _features(schema: Schema) -> Json:
    widths = {feature.name: feature.width for feature in schema.dense_features}
    bucketized_values = [(name, index) for name in schema.bucketized for index in range(widths[name])]
    value_of_buckets = dict(zip(schema.with_mode("bucket", "quantile"), bucketized_values, strict=True))

    features = {}
    for feature in schema.features:
        described: Json = {"table": feature.table, "keys": feature.key_mode}
        if feature.key_mode in ("hashed", "raw"):
            described |= _how_to_read(feature, schema)
        elif feature.key_mode in ("hour", "weekday"):
            described["column"] = feature.sources[0]
        elif feature.key_mode == "cross":
            described["parts"] = list(feature.sources)
        else:
            described["column"], described["index"] = value_of_buckets[feature.name]
        if feature.key_mode == "quantile":
            described["edges"] = list(feature.edges)
        if feature.key_mode != "raw":
            described["hashed_as"] = feature.key_space
        if feature.length:
            described["length"] = feature.length
        else:
            described["pooling"] = feature.pooling
        features[feature.name] = described
    return features


def _how_to_read(feature: Feature, schema: Schema) -> Json:
    # As text, because many readers of JSON round a number of 64 bits.
    padding_key = None if feature.padding_key is None else str(feature.padding_key)
    return {
        "column": feature.name,
        "spelling": feature.spelling,
        "separator": feature.separator or schema.list_separator,
        "padding_key": padding_key,
        "weights": feature.weights,
    }
