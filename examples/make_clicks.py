"""Write a small click log that can be learned, as MultiSlot text with its feed description.

Usage: python examples/make_clicks.py DIR
"""

import sys
from pathlib import Path

import numpy as np

SLOTS = {"user": 5000, "item": 2000, "city": 50, "tags": 300}  # and how many different values each has
KEYS_PER_SLOT = 10**12  # a slot's keys start at its own multiple of this, as all slots share one table


def slot_text(keys: list[int]) -> str:
    """In MultiSlot text, a slot is the number of its values, and then the values."""
    return " ".join(map(str, [len(keys), *keys]))


def write_part(path: Path, samples: int, effects: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    """Write one file. `effects` has what each value of each slot adds to the logit of a click."""
    price = rng.normal(size=samples)
    logits = -1.2 - 0.5 * price
    columns = []
    for number, (name, size) in enumerate(SLOTS.items(), 1):
        values_per_sample = 3 if name == "tags" else 1
        values = (size * rng.random((samples, values_per_sample)) ** 2).astype(int)  # small values are frequent
        logits += effects[name][values].sum(axis=1)
        keys = number * KEYS_PER_SLOT + values
        columns.append([slot_text(own_keys) for own_keys in keys.tolist()])
    clicks = rng.random(samples) < 1 / (1 + np.exp(-logits))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for click, value, *slots in zip(clicks, price, *columns, strict=True):
            print(f"1 {click:d} 1 {value:.4f}", *slots, file=file)


def main(directory: Path) -> None:
    rng = np.random.default_rng(0)
    effects = {name: rng.normal(scale=0.6, size=size) for name, size in SLOTS.items()}
    for name in ("train/part-0", "train/part-1", "train/part-2", "train/part-3", "eval/part-0"):
        write_part(directory / name, 40_000, effects, rng)
    types = {"click": "uint64", "price": "float"} | dict.fromkeys(SLOTS, "uint64")
    slots = "".join(f'  slots {{ name: "{name}" type: "{kind}" is_used: true }}\n' for name, kind in types.items())
    (directory / "feed.prototxt").write_text(f"batch_size: 256\nmulti_slot_desc {{\n{slots}}}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
