"""Descriptors and click logs that the tests make."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf import json_format, text_format

from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.protos import fleet_pb2

EDGE_KEYS = [2**31, 2**53 + 1, 2**63, 2**64 - 1]
TRACES = """adagrad adagrad_bounds adagrad_bounds_threshold adagrad_merged_batches adagrad_sparse_accessor
adagrad_threshold adagrad_v2 adam adam_betas_requested naive shared_adam std_adagrad""".split()  # noqa: SIM905


def table_text(rule="adagrad", dim=8, threshold=0, accessor="CtrCommonAccessor", embed_rule=None, number=0, **settings):
    def block(field, name):
        kind = next(kind for kind in ("naive", "adagrad", "adam") if kind in name)
        numbers = {"learning_rate": 0.05, "initial_range": 0.01} | settings
        numbers.pop("score", None)
        return f'{field} {{ name: "{name}" {kind} {{ {" ".join(f"{k}: {v}" for k, v in numbers.items())} }} }}'

    if accessor == "DownpourSparseValueAccessor":
        body = block("sparse_commonsgd_param", rule)
    else:
        body = f"{block('embed_sgd_param', embed_rule or rule)}\n{block('embedx_sgd_param', rule)}\n"
        body += f"embedx_threshold: {threshold} ctr_accessor_param {{ {settings.get('score', '')} }}"
    head = f'table_id: {number} accessor {{\naccessor_class: "{accessor}" embedx_dim: {dim}'
    return f"server_param {{ downpour_server_param {{ downpour_table_param {{ {head}\n{body}\n}} }} }} }}\n"


def table_config(*args, **settings):
    return parse_descriptor(table_text(*args, **settings), "test").tables[0]


def read_trace(shared, name):
    """A Paddle trace's descriptor text and operations."""
    trace = json.loads((shared / f"paddle-golden/traces/{name}.json").read_text())
    root = fleet_pb2.PSParameter()
    json_format.ParseDict(
        trace["accessor"], root.server_param.downpour_server_param.downpour_table_param.add().accessor
    )
    return text_format.MessageToString(root), trace["ops"]


def paddle_lines(lines):
    """Saved lines in the form of `ReferenceTable.lines`."""
    rows = [line.split() for line in lines]
    return {int(row[0]): [float(value) for value in (row[1], *row[4:])] for row in rows}


@dataclass
class Log:
    directory: Path
    labels: np.ndarray
    dense: np.ndarray
    bags: list  # [sample][slot] -> keys

    @property
    def options(self):
        return {"train": str(self.directory / "data"), "data_feed": str(self.directory / "feed"), "parse_ins_id": True}


def write_log(directory, sizes, seed=0, compress=()):
    """MultiSlot files of the given sizes: an id, a label, two floats, and slots 7, tags and 3."""
    rng, total = np.random.default_rng(seed), sum(sizes)
    pool = [*EDGE_KEYS, *rng.integers(1, 2**64, 40 + total // 5, dtype=np.uint64).tolist()]
    effects = dict(zip(pool, rng.normal(size=len(pool)), strict=True))

    def draw(count):
        return [pool[int(len(pool) * x**3)] for x in rng.random(count)]

    bags = [[draw(1), draw(rng.integers(0, 5)), draw(rng.integers(0, 2))] for _ in range(total)]
    dense = rng.normal(size=(total, 2)).round(3)
    logits = np.array([sum(effects[key] for bag in sample for key in bag) for sample in bags]) + dense[:, 0]
    labels = (rng.random(total) < 1 / (1 + np.exp(-logits))).astype(int)
    lines = [
        f"1 id{i} 1 {labels[i]} 2 {dense[i, 0]} {dense[i, 1]} "
        + " ".join(f"{max(1, len(bag))} {' '.join(map(str, bag or [0]))}" for bag in bags[i])
        + "\n"
        for i in range(total)
    ]
    (directory / "data").mkdir(parents=True)
    for number, stop in enumerate(np.cumsum(sizes)):
        data = "".join(lines[stop - sizes[number] : stop]).encode()
        (directory / f"data/part-{number}").write_bytes(gzip.compress(data) if number in compress else data)
    types = {"label": "float", "x": "float", "7": "uint64", "tags": "uint64", "3": "uint64"}
    slots = "".join(f'slots {{ name: "{name}" type: "{kind}" is_used: true }}\n' for name, kind in types.items())
    (directory / "feed").write_text(f"multi_slot_desc {{\n{slots}}}\n")
    return Log(directory, labels, dense, bags)
