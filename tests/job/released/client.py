"""Push, shrink and save through the released client, and store what it saw. Arguments: ADDRESS DIRECTORY"""

import sys
from pathlib import Path

import numpy as np

import psgpu

address = sys.argv[1]
directory = Path(sys.argv[2])
rng = np.random.default_rng(0)
keys = rng.integers(1, 2**64, 300, np.uint64)
seen = {"keys": keys}


def push_some(client):
    client.push(rng.choice(keys, 400), rng.normal(size=(400, client.width())), click=rng.random(400) < 0.2, slot=7)


with psgpu.Client(address) as client:
    seen["new_rows"] = client.pull(keys)
    push_some(client)
    with psgpu.Tables(address) as tables:
        seen["deleted"] = tables.shrink()[0]
        tables.age()
        tables.save(directory / "saved")
    push_some(client)
    seen["rows"], seen["found"] = client.pull(keys, counts=True, found=True)
np.savez(directory / "seen.npz", **seen)
