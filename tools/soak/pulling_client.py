"""Pull until standard input ends, and print the number of pulls. Any error ends it sooner, with status 1."""

import select
import sys

import numpy as np

import psgpu

_PAUSE_SECONDS = 0.02


def main(addresses: str, timeout: float) -> None:
    values = np.random.default_rng(0).integers(0, 1000, 200)
    keys = psgpu.hash_keys("c0", [f"v{value}" for value in values])
    pulls = 0
    with psgpu.Client(addresses, timeout=timeout) as client:
        while not select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]:
            assert np.isfinite(client.pull(keys, counts=True)).all()
            pulls += 1
    print(pulls)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
