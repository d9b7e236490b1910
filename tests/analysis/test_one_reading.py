"""diff, report and params read a dump once, and keep what they need of it in shares and temporary files."""

import math
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.analysis import instance_store, spool
from psgpu.analysis.comparison import compare
from psgpu.analysis.parameter_drift import profile_parameters
from psgpu.analysis.report.page import make_report
from psgpu.analysis.report.run_findings import Choices, RunFiles
from psgpu.dump.dump_reader import Dump
from tests.analysis.dumps import random_fields, write_dump
from tests.running import command

USES = {
    "diff": lambda dumps: compare(dumps, "label", "prediction", "city", 1e-6, 10, group="user"),
    "params": lambda dumps: [profile_parameters(dump) for dump in dumps],
}
CELLS = st.none() | st.lists(st.sampled_from([0, 1, 0.5, 0.5000001, 7, math.nan, math.inf]), max_size=2)


def bytes_read():
    """By this process, as the kernel counts them."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def write_run(path, count):
    fields = random_fields(count)
    write_dump(path, **fields, city=fields["user"] % 3, label_x=1 - fields["label"], prediction_x=fields["prediction"])
    with path.open("a") as file:
        file.write("(0,1,w)1,2\n(0,0,w)1,1\n")
    return Dump(path)


@pytest.mark.parametrize("use", USES)
def test_each_dump_is_read_once(tmp_path, use):
    USES[use]([write_run(tmp_path / name, 100) for name in ("small-a", "small-b")])  # loads modules and kernels
    dumps = [write_run(tmp_path / name, 50_000) for name in "ab"]
    size = sum(dump.files[0].size for dump in dumps)
    before = bytes_read()
    USES[use](dumps)
    assert size <= bytes_read() - before < 1.3 * size  # one more reading of either would make it 1.5


def test_a_report_of_two_runs_and_two_labels_reads_each_dump_once(tmp_path):
    """It counts lines and not bytes, as matplotlib reads its fonts over and over."""

    class Counted(Dump):
        lines = 0

        def blocks(self, wanted=None):
            for block in super().blocks(wanted):
                self.lines += block.line_count
                yield block

    dumps = [Counted(write_run(tmp_path / name, 100).name) for name in "ab"]
    page = make_report([RunFiles(dump, None, None) for dump in dumps], Choices(by="city", group="user"))
    assert page.count("B against A, by") == 2 and "Distance from the first batch, B" in page
    assert [dump.lines for dump in dumps] == [102, 102]


def write_cells(path, cells_by_id):
    """Write three files, so that some blocks lack the field and some have only whole numbers."""
    path.mkdir()
    lines = [
        f"{id_}\t\tlabel:1:1\tprediction:1:0.5"
        + ("" if cell is None else f"\tf:{len(cell)}:{','.join(map(str, cell))}")
        for id_, cell in cells_by_id
    ]
    for part in range(3):
        (path / str(part)).write_text("".join(f"{line}\n" for line in lines[part::3]))
    return Dump(path)


def differ(a, b):
    if a is None or b is None or len(a) != len(b):
        return a != b
    return not np.allclose(a, b, rtol=0, atol=1e-6, equal_nan=True)


@settings(max_examples=40)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=12), st.sampled_from([60, 10**6]), st.randoms())
def test_any_number_of_shares_finds_the_instances_that_differ(tmp_path_factory, pairs, share_bytes, random):
    pairs = [([1], [1]), *pairs]
    in_a = [(i, a) for i, (a, _) in enumerate(pairs)] + [("twice", [1]), ("twice", [2]), ("lone", [3])]
    in_b = [(i, b) for i, (_, b) in enumerate(pairs)] + [("twice", [4])]
    random.shuffle(in_b)
    folder = tmp_path_factory.mktemp("shares")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instance_store, "_SHARE_BYTES", share_bytes)
        patch.setattr(instance_store, "_WAITING_BYTES", share_bytes)
        patch.setattr(spool, "_BYTES_IN_MEMORY", share_bytes)
        dumps = (write_cells(folder / "a", in_a), write_cells(folder / "b", in_b))
        diff = compare(dumps, "label", "prediction", None, 1e-6, 10)

    different = [str(i) for i, pair in enumerate(pairs) if differ(*pair)]
    assert diff["fields"]["f"]["different"] == len(different)
    assert diff["fields"]["f"]["example"] in (different or [None])
    assert (diff["ids"]["repeated_in_a"]["examples"], diff["ids"]["only_in_a"]["examples"]) == (["twice"], ["lone"])


def test_keys_that_are_one_float_differ(tmp_path):
    a, b = (write_dump(tmp_path / str(key), label=[1], prediction=[0.5], k=[key]) for key in (2**63, 2**63 + 1))
    assert compare((Dump(a), Dump(b)), "label", "prediction", None, 1e-6, 10)["first_different_field"] == "k"


def test_drift_is_measured_from_the_first_batch_wherever_it_lies(tmp_path):
    (tmp_path / "part-0").write_text("(0,2,w)4,5\n(0,1,w)1,2\n")
    (tmp_path / "part-1").write_text("(0,0,w)1,1\n")
    points = profile_parameters(Dump(tmp_path))["w"]
    assert [(point["batch"], point["drift"]) for point in points] == [(0, 0), (1, 1), (2, 5)]


def test_no_room_for_the_temporary_file_gets_one_line(tmp_path):
    line = ",".join("1" * 100_000)
    (tmp_path / "d").write_text("".join(f"(0,{batch},w){line}\n" for batch in range(100)))  # 80 MB as floats
    with subprocess.Popen(command("dump", "params", tmp_path / "d"), stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
        errors = process.stderr.read()
    assert process.returncode == 1
    assert errors.count("\n") == 1 and "cannot write a temporary file" in errors and "TMPDIR" in errors
