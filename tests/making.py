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
TRACES = [
    "adagrad",
    "adagrad_bounds",
    "adagrad_bounds_threshold",
    "adagrad_merged_batches",
    "adagrad_sparse_accessor",
    "adagrad_threshold",
    "adagrad_v2",
    "adam",
    "adam_betas_requested",
    "naive",
    "shared_adam",
    "std_adagrad",
]


def table_text(
    rule="adagrad", dim=8, threshold=0, accessor="CtrCommonAccessor", embed_rule=None, number=0, score="", **settings
):
    """Return the descriptor of one table. `score` is the text of its ctr_accessor_param; `settings` are its rules'."""
    if accessor == "DownpourSparseValueAccessor":
        body = _rule_text("sparse_commonsgd_param", rule, settings)
    else:
        embed = _rule_text("embed_sgd_param", embed_rule or rule, settings)
        embedx = _rule_text("embedx_sgd_param", rule, settings)
        body = f"{embed}\n{embedx}\nembedx_threshold: {threshold} ctr_accessor_param {{ {score} }}"
    head = f'table_id: {number} accessor {{\naccessor_class: "{accessor}" embedx_dim: {dim}'
    return f"server_param {{ downpour_server_param {{ downpour_table_param {{ {head}\n{body}\n}} }} }} }}\n"


def _rule_text(field, rule, settings):
    family = next(family for family in ("naive", "torch_adagrad", "adagrad", "adam", "ftrl") if family in rule)
    settings = {"learning_rate": 0.05, "initial_range": 0.01} | settings
    settings_text = " ".join(f"{name}: {value}" for name, value in settings.items())
    return f'{field} {{ name: "{rule}" {family} {{ {settings_text} }} }}'


def table_config(*args, **settings):
    return parse_descriptor(table_text(*args, **settings), "test").tables[0]


def read_trace(shared, name):
    """Return a Paddle trace's descriptor text and operations."""
    trace = json.loads((shared / f"paddle-golden/traces/{name}.json").read_text())
    root = fleet_pb2.PSParameter()
    table = root.server_param.downpour_server_param.downpour_table_param.add()
    json_format.ParseDict(trace["accessor"], table.accessor)
    return text_format.MessageToString(root), trace["ops"]


def paddle_lines(lines):
    """Return the lines of a table that Paddle saved in the form of `ReferenceTable.lines`."""
    rows = {}
    for line in lines:
        key, slot, _unseen_days, _delta_score, *rest = line.split()
        rows[int(key)] = [float(value) for value in (slot, *rest)]
    return rows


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
    """Write a MultiSlot file of each size, with gzip for the file numbers in `compress`.

    A line has an id, a label, two floats x, and the slots 7 (one key), tags (up to four) and 3 (at most one).
    """
    rng = np.random.default_rng(seed)
    total = sum(sizes)
    pool = [*EDGE_KEYS, *rng.integers(1, 2**64, 40 + total // 5, dtype=np.uint64).tolist()]
    effects = dict(zip(pool, rng.normal(size=len(pool)), strict=True))

    def draw(count):
        return [pool[int(len(pool) * x**3)] for x in rng.random(count)]  # the cube makes the first keys frequent

    bags = [[draw(1), draw(rng.integers(0, 5)), draw(rng.integers(0, 2))] for _ in range(total)]
    dense = rng.normal(size=(total, 2)).round(3)
    logits = np.array([sum(effects[key] for bag in sample for key in bag) for sample in bags]) + dense[:, 0]
    labels = (rng.random(total) < 1 / (1 + np.exp(-logits))).astype(int)
    lines = [_multislot_line(f"id{i}", labels[i], dense[i], bags[i]) for i in range(total)]

    (directory / "data").mkdir(parents=True)
    start = 0
    for number, size in enumerate(sizes):
        data = "".join(lines[start : start + size]).encode()
        (directory / f"data/part-{number}").write_bytes(gzip.compress(data) if number in compress else data)
        start += size
    types = {"label": "float", "x": "float", "7": "uint64", "tags": "uint64", "3": "uint64"}
    slots = "".join(f'slots {{ name: "{name}" type: "{kind}" is_used: true }}\n' for name, kind in types.items())
    (directory / "feed").write_text(f"multi_slot_desc {{\n{slots}}}\n")
    return Log(directory, labels, dense, bags)


def _multislot_line(ins_id, label, dense, bags):
    slots = [[ins_id], [label], dense, *(bag or [0] for bag in bags)]  # key 0 stands for an empty slot
    return " ".join(f"{len(values)} {' '.join(map(str, values))}" for values in slots) + "\n"
