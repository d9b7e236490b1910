"""examples/tune.py, as its docstring says to run it."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.running import ROOT, train


@pytest.mark.slow
def test_the_printed_flags_give_the_printed_auc(tmp_path):
    rng = np.random.default_rng(0)
    item = rng.integers(0, 20, 4000)
    data = tmp_path / "clicks.csv"
    pd.DataFrame({"clicked": rng.random(len(item)) < item / 20, "item_id": item}).to_csv(data, index=False)
    printed = subprocess.check_output([sys.executable, ROOT / "examples/tune.py", data, "clicked", "2"], text=True)
    _, auc, _, *flags = printed.splitlines()[-1].split()
    options = {flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    summary = train(train=data, label="clicked", eval_fraction=0.2, **options, output=tmp_path / "out")
    assert float(auc) > 0.75
    assert summary["eval"]["auc"] == pytest.approx(float(auc), abs=0.005)
