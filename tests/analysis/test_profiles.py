import numpy as np
import pytest

from psgpu.analysis.profiles import profile_fields
from psgpu.dump.dump_reader import Dump


def test_fields_counts_nan_dead_units_and_empty_slots(tmp_path):
    (tmp_path / "d").write_text("a\t\tk:2:5,6\th:3:1,0,nan\nb\t\tk:1:0\th:3:3,0,2\n")
    keys, hidden = profile_fields(Dump(tmp_path / "d")).values()
    assert (keys["kind"], keys["empty"], keys["width"]) == ("keys", 1, [1, 2])
    assert (hidden["nan"], hidden["dead_units"], hidden["mean"]) == (1, [1], 1.2)
    assert hidden["std"] == pytest.approx(np.std([1, 0, 3, 0, 2]))
