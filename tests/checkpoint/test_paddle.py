"""psgpu-table, and Paddle's saved tables."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.contents import write_checkpoint
from psgpu.checkpoint.paddle_tables import export_tables, import_tables
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.system.storage import locate
from tests.checkpoint.test_rows import filled
from tests.making import table_text
from tests.running import refusal, run, saved_history, saved_lines


def lines_in(directory):
    texts = [(gzip.open if path.suffix == ".gz" else open)(path, "rt").read() for path in directory.iterdir()]
    return {
        int(key): np.float32(values).tolist() for text in texts for key, *values in map(str.split, text.splitlines())
    }


def imported(tmp_path, data, accessor="CtrCommonAccessor"):
    (tmp_path / "part").write_bytes(data)
    import_tables(
        locate(tmp_path / "part"),
        parse_descriptor(table_text(dim=2, accessor=accessor), ""),
        locate(tmp_path / "out"),
        False,
    )
    return tmp_path / "out"


def test_paddles_job_goes_in_and_out(shared, tmp_path):
    job, checkpoint = shared / "paddle-golden/ctr_job", tmp_path / "imported"
    done = run("table", "import", job / "model_mode0", fleet_desc=job / "server.prototxt", output=checkpoint)
    assert "303 keys" in done.stdout and "model_mode0/001" in done.stderr
    run("table", "export", checkpoint, to="paddle", output=tmp_path / "paddle")
    theirs = lines_in(job / "model_mode0/000")
    assert lines_in(tmp_path / "paddle/000") == theirs
    assert {int(line.split()[0]) % 4 for line in (tmp_path / "paddle/000/part-000-00003").open()} == {3}
    assert "exists already" in refusal("table", "export", checkpoint, to="paddle", output=tmp_path / "paddle")

    run("table", "export", checkpoint, to="parquet", output=tmp_path / "t.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "t.parquet")
    assert table["key"].type == pyarrow.uint64()
    assert {r["key"]: [r["show"], r["click"], r["embed_w"], *r["embedx"]] for r in table.to_pylist()} == {
        key: line[3:6] + line[7:15] for key, line in theirs.items()
    }
    with psgpu.serve(load=checkpoint) as address:
        live, stored = (
            json.loads(run("table", "inspect", *where, json=True).stdout)
            for where in (["--servers", address], [checkpoint])
        )
    assert live == stored and stored["tables"]["0"]["keys_with_embedx"] == sum(
        len(line) > 7 for line in theirs.values()
    )
    assert stored["tables"]["0"]["slots"]["101"]["keys"] == sum(line[0] == 101 for line in theirs.values())
    key = max(theirs)
    assert (
        json.loads(run("table", "inspect", checkpoint, key=[key, 1]).stdout)["tables"]["0"][str(key)]["show"]
        == theirs[key][3]
    )

    after = lines_in(job / "model_mode0_after_mode1_mode2_shrink/000")
    assert f"would delete {303 - len(after)} keys" in run("table", "shrink", checkpoint, dry_run=True).stdout
    run("table", "shrink", checkpoint, output=tmp_path / "shrunk")
    assert {key: line[1] for key, line in saved_lines(tmp_path / "shrunk").items()} == pytest.approx(
        {key: line[3] for key, line in after.items()}
    )
    options = {
        "train": job / "input.txt",
        "data_feed": job / "data_feed_desc.prototxt",
        "parse_ins_id": True,
        "hidden": [4],
    }
    assert (
        psgpu.train(psgpu.JobConfig(**options, workers=0, init_from=checkpoint, output=tmp_path / "job")).metrics[
            "keys_found"
        ]
        == 1
    )


def test_dymf_rows_of_another_width_are_refused_or_skipped(shared, tmp_path):
    folder = shared / "paddle-golden/dymf_roundtrip"
    options = {"fleet_desc": folder / "server.prototxt", "output": tmp_path / "in"}
    assert "key 102 has mf_dim 4" in refusal("table", "import", folder / "loaded", **options)
    run("table", "import", folder / "loaded", **options, skip_other_widths=True)
    run("table", "export", tmp_path / "in", to="paddle", output=tmp_path / "out")
    ours, theirs = lines_in(tmp_path / "out/000"), lines_in(folder / "loaded/000")
    assert sorted(ours) == [100, 101, 103] and [ours[100], ours[101]] == [theirs[100], theirs[101]]


@pytest.mark.parametrize(
    ("accessor", "line", "slot"),
    [
        ("CtrCommonAccessor", "7 3 1 2.3 5 2 -0.02 0.14 -0.015 -0.03 0.23", 3),
        ("CtrDoubleAccessor", "7 1 2.3 5 2 -0.02 0.14 3 0.23 -0.015 -0.03", 3),
        ("CtrDoubleAccessor", "7 1 2.3 5 2 -0.02 0.14 0.23 -0.015 -0.03", -1),
        ("CtrDymfAccessor", "7  1 2.3 5 2 -0.02 0.14 3 2 0.23 -0.015 -0.03 \r\n", 3),
    ],
)
def test_each_accessor_has_its_column_order(tmp_path, accessor, line, slot):
    output = imported(tmp_path, line.encode(), accessor)
    assert saved_lines(output)[7] == pytest.approx([slot, 5, 2, -0.02, 0.14, -0.015, -0.03, 0.23])
    assert saved_history(output)[7] == pytest.approx([2.3, 1])


@pytest.mark.parametrize(
    "case",
    [{"rule": "adam"}, {"accessor": "CtrDoubleAccessor"}, {"rule": "naive", "accessor": "DownpourSparseValueAccessor"}],
    ids=str,
)
def test_an_export_imports_to_the_same_bits(tmp_path, case):
    descriptor = parse_descriptor(table_text(**case).replace("table_id: 0", "shard_num: 300"), "")
    stored = write_checkpoint(locate(tmp_path / "a"), descriptor, {0: 0}, {0: [filled(**case).scan(0, 1000)]}, {})
    export_tables(stored, locate(tmp_path / "text"))
    import_tables(locate(tmp_path / "text"), descriptor, locate(tmp_path / "b"), False)
    first = 3 * ("Value" in case.get("accessor", ""))  # its lines have no counts
    ours, theirs = ({key: line[first:] for key, line in saved_lines(tmp_path / name).items()} for name in "ab")
    assert ours == theirs and len(list((tmp_path / "text/000").iterdir())) == 300


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"8 3 0 1 5 2 0.1", "part:3: the line has 7 columns"),
        (b"8 3 0 1 5 2 nan 0", "part:3: 'nan' is not a finite"),
        (b"-8 3 0 1 5 2 0 0", "part:3: '-8' is not a 64-bit key"),
        (b"7 3 0 1 5 2 0 0", "part:3: key 7 comes twice"),
        (b"\x2c\0\0\0\x07", "is binary, as SSDSparseTable"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_nothing(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, b"7 3 0 1 5 2 0 0\n\n" + line)
    assert [path.name for path in tmp_path.iterdir()] == ["part"]
