"""examples/continuous.py, as its docstring says to run it."""

import re
import subprocess
import sys

import pytest

from tests.running import DEVICE, ROOT, summary_of


@pytest.mark.slow
def test_the_served_scores_follow_each_shift(tmp_path):
    example = [sys.executable, ROOT / "examples/continuous.py", tmp_path / "loop", "--device", DEVICE]
    printed = subprocess.check_output(example, text=True, timeout=600)
    shifts = re.findall(r"item-(\d) is first after .* from ([\d.]+) to ([\d.]+) with publication (\d)", printed)
    assert [(item, publication) for item, _, _, publication in shifts] == [(str(n), str(n + 1)) for n in range(1, 6)]
    assert all(float(before) < 0.3 and float(after) > 0.45 for _, before, after, _ in shifts)
    assert "from a file's arrival to its score: median " in printed
    assert summary_of(tmp_path / "loop/out")["watch"]["samples"] == 6 * 20_000
