"""Write a shop's click log as CSV, for the tutorial. The file needs only NumPy, so it can be copied anywhere.

Usage: python make_csv.py FILE

A click depends on the item, the user, the price and the city. On a TV, clicks are accidents that nothing predicts.
The weather has no effect at all.
"""

import csv
import sys

import numpy as np

SAMPLES = 100_000
USERS = [f"u{number}" for number in range(1000)]
COLOURS = ["black", "blue", "brown", "green", "grey", "orange", "pink", "red", "white", "yellow"]
GOODS = ["bag", "belt", "boots", "cap", "coat", "dress", "gloves", "jeans", "scarf", "shirt", "skirt", "socks"]
ITEMS = [f"{colour} {good}" for colour in COLOURS for good in GOODS]
CITIES = ["Berlin", "Cairo", "Lima", "Lisbon", "Mumbai", "Osaka", "Sydney", "Toronto"]
DEVICES = ["phone", "laptop", "tablet", "tv"]
WEATHER = ["sun", "clouds", "rain", "snow"]
ACCIDENT_RATE = 0.1


def make_columns(rng: np.random.Generator) -> dict[str, np.ndarray]:
    columns = {"id": np.arange(1, SAMPLES + 1)}
    logits = np.full(SAMPLES, -1.5)
    for name, values, spread in [("user", USERS, 0.7), ("item", ITEMS, 1.0), ("city", CITIES, 0.3)]:
        chosen = rng.integers(len(values), size=SAMPLES)
        effects = rng.normal(scale=spread, size=len(values))  # what each value adds to the logit
        columns[name] = np.array(values)[chosen]
        logits += effects[chosen]
    columns["device"] = rng.choice(DEVICES, size=SAMPLES, p=[0.5, 0.25, 0.15, 0.1])
    columns["weather"] = rng.choice(WEATHER, size=SAMPLES)
    columns["price"] = rng.lognormal(mean=3, sigma=0.6, size=SAMPLES).round(2)
    logits -= 0.8 * (np.log(columns["price"]) - 3)

    click_rates = np.where(columns["device"] == "tv", ACCIDENT_RATE, 1 / (1 + np.exp(-logits)))
    columns["clicked"] = (rng.random(SAMPLES) < click_rates).astype(int)
    return columns


def main(path: str) -> None:
    columns = make_columns(np.random.default_rng(0))
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])
