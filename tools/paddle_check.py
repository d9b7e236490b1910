"""Check that Paddle 2.6.2 loads an export, by having it save the table again. Run: python -m tools.paddle_check"""

import gzip
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.paddle.paddle_tables import export_tables
from psgpu.system.storage import locate
from tools.bench.peers import python_of
from tools.bench.probe import ROOT, probe_command
from tools.bench.workloads import descriptor


def rows_in(directory: Path) -> dict[int, list[float]]:
    """Return the values of each key in a table that is saved in Paddle's text form."""
    rows = {}
    for path in directory.iterdir():
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for line in text.splitlines():
            key, *values = line.split()
            rows[int(key)] = [float(value) for value in values]
    return rows


def main() -> None:
    rng = np.random.default_rng(0)
    keys = np.append(rng.integers(1, 2**64, 5000, np.uint64), np.uint64(2**64 - 1))
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with psgpu.serve(descriptor()) as address, psgpu.Client(address) as client:
            for _ in range(3):
                client.push(keys, rng.normal(size=(len(keys), 9)), click=rng.integers(0, 2, len(keys)), slot=7)
            with psgpu.Tables(address) as tables:
                export_tables(open_checkpoint(tables.save(root / "checkpoint")), locate(root / "ours"))
        command = probe_command("paddle_job:paddle_job", {"hidden": [4], "resave": name}, python=python_of("paddle"))
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, stdout=subprocess.DEVNULL)
        ours = rows_in(root / "ours/000")
        theirs = rows_in(root / "theirs/000")
    assert ours.keys() == theirs.keys() == set(keys.tolist())
    np.testing.assert_allclose([theirs[key] for key in ours], list(ours.values()), rtol=1e-5)
    print(f"Paddle loaded {len(theirs):,} keys, and saved the same values")


if __name__ == "__main__":
    main()
