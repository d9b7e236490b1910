"""Synthetic click logs. Peers import this, so drawing one needs only NumPy."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.bench.probe import WORK

CRITEO = (1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10)
CRITEO += (5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572)
DENSE = 13


class Drawn(NamedTuple):
    label: NDArray[np.float32]
    dense: NDArray[np.float32]
    sizes: NDArray[np.uint16]  # [samples, slots]
    keys: NDArray[Any]  # sample after sample, slot after slot


@functools.cache
def _zipf(cardinality: int) -> NDArray[np.float64]:
    weights = np.cumsum(np.arange(1, cardinality + 1) ** -1.1)
    return weights / weights[-1]


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words = (words ^ words >> np.uint64(33)) * np.uint64(factor)
    return words ^ words >> np.uint64(33)


@dataclass(frozen=True)
class Workload:
    name: str
    files: int
    lines: int  # in a file
    slots: int = 26
    most_keys: int = 1  # in a slot; the number is uniform from 1

    def draw(self, file: int) -> Drawn:
        rng = np.random.default_rng([self.slots, self.most_keys, file])
        sizes = rng.integers(1, self.most_keys + 1, (self.lines, self.slots)).astype(np.uint16)
        starts = (np.cumsum(sizes, dtype=np.int64) - sizes.reshape(-1)).reshape(sizes.shape)
        keys = np.empty(int(sizes.sum(dtype=np.int64)), np.uint64)
        for slot in range(self.slots):
            places = (starts[:, slot, None] + np.arange(self.most_keys))[
                np.arange(self.most_keys) < sizes[:, slot, None]
            ]
            ranks = np.searchsorted(_zipf(CRITEO[slot % 26]), rng.random(len(places)))
            keys[places] = _scramble((ranks + ((slot + 1) << 32)).astype(np.uint64))
        effects = np.add.reduceat(keys / 2.0**64 - 0.5, starts[:, 0]) * 5 / np.sqrt(len(keys) / self.lines)
        dense = rng.random((self.lines, DENSE)).round(4).astype(np.float32)
        label = rng.random(self.lines) < 1 / (1 + np.exp(1.5 + effects.mean() - effects - dense[:, 0]))
        return Drawn(label.astype(np.float32), dense, sizes, keys)

    def numbered(self) -> Drawn:
        """All samples, with row numbers for keys, in order of first appearance."""
        path = WORK / f"{self.name}.npz"
        if not path.exists():
            drawn = Drawn(*map(np.concatenate, zip(*map(self.draw, range(self.files)), strict=True)))
            _, first, rows = np.unique(drawn.keys, return_index=True, return_inverse=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, *drawn._replace(keys=np.argsort(np.argsort(first)).astype(np.int32)[rows]))
        return Drawn(*np.load(path).values())

    def written(self) -> Path:
        """A directory with MultiSlot files under `data`, and their `feed`."""
        from psgpu.dump.number_format import format_floats, format_keys
        from psgpu.native.ragged import Ragged, offsets_of

        directory = WORK / self.name
        if (directory / "feed").exists():
            return directory
        (directory / "data").mkdir(parents=True, exist_ok=True)
        for file in range(self.files):
            label, dense, sizes, keys = self.draw(file)
            bags = format_keys(b" ", Ragged(keys, offsets_of(sizes.reshape(-1))), counted=True)
            columns = [format_floats(b"1 ", label[:, None]), format_floats(b" %d " % DENSE, dense)]
            columns += [Ragged(bags.data, bags.offsets[:: self.slots].copy()), Ragged.of_texts([b"\n"] * self.lines)]
            text = Ragged.join(columns).data.tobytes().translate(bytes.maketrans(b",:", b"  "))
            (directory / f"data/part-{file}").write_bytes(text)
        types = {"label": "uint64", "dense": "float"} | {str(slot + 1): "uint64" for slot in range(self.slots)}
        slots = "".join(f'slots {{ name: "{name}" type: "{kind}" is_used: true }}\n' for name, kind in types.items())
        (directory / "feed").write_text(f"multi_slot_desc {{\n{slots}}}\n")
        return directory


W = Workload("w", 16, 62_500)
WORKLOADS = {
    workload.name: workload
    for workload in (
        W,
        replace(W, name="w10", files=160),
        Workload("tiny", 1, 1000),
        Workload("bags", 4, 16_384, most_keys=40),
        Workload("wide", 40, 4096, slots=400, most_keys=3),
    )
}


def descriptor(dim: int = 8, threshold: int = 0) -> Path:
    rule = 'name: "SparseAdaGradSGDRule" adagrad { learning_rate: 0.05 }'
    path = WORK / f"fleet-{dim}-{threshold}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        'server_param { downpour_server_param { downpour_table_param { accessor { accessor_class: "CtrCommonAccessor" '
        f"embedx_dim: {dim} embedx_threshold: {threshold} embed_sgd_param {{ {rule} }} embedx_sgd_param {{ {rule} }} "
        "} } } }"
    )
    return path
