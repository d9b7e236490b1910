"""Synthetic click logs. Peers import this, so drawing one needs only NumPy."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.bench.probe import WORK

# How many different values each of the 26 slots of Criteo's click log has.
CRITEO = (1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10)
CRITEO += (5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572)
DENSE = 13  # values in a sample


class Drawn(NamedTuple):
    label: NDArray[np.float32]
    dense: NDArray[np.float32]
    sizes: NDArray[np.uint16]  # [samples, slots]
    keys: NDArray[Any]  # sample after sample, slot after slot


def bag_starts(sizes: NDArray[np.uint16]) -> NDArray[np.int64]:
    """Return where each bag begins among the keys, as [samples, slots]."""
    ends = np.cumsum(sizes, dtype=np.int64).reshape(sizes.shape)
    return ends - sizes


@functools.cache
def _zipf(cardinality: int) -> NDArray[np.float64]:
    """Return the cumulative distribution of the ranks under Zipf's law with exponent 1.1."""
    weights = np.cumsum(np.arange(1, cardinality + 1) ** -1.1)
    return weights / weights[-1]


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """MurmurHash3's finaliser, which maps different words to different keys that look random."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words = (words ^ (words >> np.uint64(33))) * np.uint64(factor)
    return words ^ (words >> np.uint64(33))


@dataclass(frozen=True)
class Workload:
    name: str
    files: int
    lines: int  # in a file
    slots: int = 26
    most_keys: int = 1  # in a slot; the number is uniform from 1

    def draw(self, file: int) -> Drawn:
        """Return the samples of one file, which are the same at every call."""
        rng = np.random.default_rng([self.slots, self.most_keys, file])
        sizes = rng.integers(1, self.most_keys + 1, (self.lines, self.slots)).astype(np.uint16)
        starts = bag_starts(sizes)
        keys = np.empty(int(sizes.sum(dtype=np.int64)), np.uint64)
        within_bag = np.arange(self.most_keys)
        for slot in range(self.slots):
            is_filled = within_bag < sizes[:, slot, None]
            places = (starts[:, slot, None] + within_bag)[is_filled]
            ranks = np.searchsorted(_zipf(CRITEO[slot % len(CRITEO)]), rng.random(len(places)))
            keys[places] = _scramble((ranks + ((slot + 1) << 32)).astype(np.uint64))
        dense = rng.random((self.lines, DENSE)).round(4).astype(np.float32)

        # A key's effect on the logit follows from its bits. A sample's sum has the same spread for any number of keys.
        key_effects = keys / 2.0**64 - 0.5
        effects = np.add.reduceat(key_effects, starts[:, 0]) * 5 / np.sqrt(len(keys) / self.lines)
        odds_against = np.exp(1.5 + effects.mean() - effects - dense[:, 0])
        label = rng.random(self.lines) < 1 / (1 + odds_against)
        return Drawn(label.astype(np.float32), dense, sizes, keys)

    def numbered(self) -> Drawn:
        """Return all samples, with row numbers for keys, in order of first appearance."""
        path = WORK / f"{self.name}.npz"
        if not path.exists():
            files = [self.draw(file) for file in range(self.files)]
            drawn = Drawn(*(np.concatenate(parts) for parts in zip(*files, strict=True)))
            _, first_places, distinct = np.unique(drawn.keys, return_index=True, return_inverse=True)
            row_numbers = np.argsort(np.argsort(first_places)).astype(np.int32)  # the rank of each first place
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, *drawn._replace(keys=row_numbers[distinct]))
        return Drawn(*np.load(path).values())

    def written(self) -> Path:
        """Return a directory with MultiSlot files under `data`, and their `feed`. It is written on first use."""
        directory = WORK / self.name
        if (directory / "feed").exists():
            return directory
        (directory / "data").mkdir(parents=True, exist_ok=True)
        for file in range(self.files):
            (directory / f"data/part-{file}").write_bytes(_multislot_text(self.draw(file)))
        types = {"label": "uint64", "dense": "float"} | {str(slot + 1): "uint64" for slot in range(self.slots)}
        slots = "".join(f'slots {{ name: "{name}" type: "{kind}" is_used: true }}\n' for name, kind in types.items())
        (directory / "feed").write_text(f"multi_slot_desc {{\n{slots}}}\n")
        return directory


def _multislot_text(drawn: Drawn) -> bytes:
    """Format the samples with the dump's fast kernels, and turn their commas and colons into spaces."""
    from psgpu.dump.number_format import format_floats, format_keys
    from psgpu.native.ragged import Ragged, offsets_of

    lines, slots = drawn.sizes.shape
    bags = format_keys(b" ", Ragged(drawn.keys, offsets_of(drawn.sizes.reshape(-1))), counted=True)
    columns = [
        format_floats(b"1 ", drawn.label[:, None]),
        format_floats(b" %d " % DENSE, drawn.dense),
        Ragged(bags.data, bags.offsets[::slots].copy()),  # all bags of a sample as one text
        Ragged.of_texts([b"\n"] * lines),
    ]
    return Ragged.join(columns).data.tobytes().translate(bytes.maketrans(b",:", b"  "))


W = Workload("w", files=16, lines=62_500)  # the main workload, shaped like Criteo's log
WORKLOADS = {
    workload.name: workload
    for workload in (
        W,
        replace(W, name="w10", files=160),
        Workload("tiny", files=1, lines=1000),
        Workload("bags", files=4, lines=16_384, most_keys=40),
        Workload("wide", files=40, lines=4096, slots=400, most_keys=3),
    )
}


def descriptor(dim: int = 8, threshold: int = 0) -> Path:
    """Write the descriptor of one Adagrad table, and return its path."""
    rule = 'name: "SparseAdaGradSGDRule" adagrad { learning_rate: 0.05 }'
    path = WORK / f"fleet-{dim}-{threshold}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        'server_param { downpour_server_param { downpour_table_param { accessor { accessor_class: "CtrCommonAccessor" '
        f"embedx_dim: {dim} embedx_threshold: {threshold} embed_sgd_param {{ {rule} }} embedx_sgd_param {{ {rule} }} "
        "} } } }"
    )
    return path
