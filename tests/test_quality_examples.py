"""The examples on public data reach the quality that docs/performance.md gives for them."""

import subprocess
import sys

import pytest

from tests.running import ROOT

pytestmark = pytest.mark.slow


def run_example(name, *arguments):
    """Return the AUC and the logloss of each line, by the line's name."""
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], text=True, timeout=600)
    lines = [line.split() for line in printed.splitlines()]
    return {name: (float(auc), float(logloss)) for name, _, auc, _, logloss in lines}


def write_data(shared, tool, directory, *inputs):
    """Return the training and the test file."""
    subprocess.run([sys.executable, shared / "tools" / tool, *inputs, directory], check=True, timeout=300)
    return directory / "train.parquet", directory / "test.parquet"


def test_criteo(shared):
    auc, logloss = run_example("criteo.py", shared / "data/criteo/train", shared / "data/criteo/eval")["deepfm"]
    assert auc >= 0.762
    assert logloss <= 0.4835


def test_beauty(shared, tmp_path):
    files = write_data(shared, "sequences.py", tmp_path, shared / "data/beauty/sequences.txt.gz")
    auc, _ = run_example("beauty.py", *files)["din"]
    assert auc >= 0.735


def test_census(shared, tmp_path):
    results = run_example("census.py", *write_data(shared, "census.py", tmp_path))
    assert results["ple/income"][0] >= 0.950
    assert results["ple/single"][0] >= 0.9945


def test_movielens(shared, tmp_path):
    auc, _ = run_example("movielens.py", *write_data(shared, "movielens.py", tmp_path))["DinWithLikeness/click"]
    assert auc >= 0.750
