"""psgpu-table, and Paddle's saved tables."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.contents import write_checkpoint
from psgpu.checkpoint.paddle.paddle_tables import export_tables, import_tables
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.system.storage import locate
from tests.checkpoint.test_rows import filled
from tests.making import table_text
from tests.running import refusal, run, saved_history, saved_lines

# Columns after the key in a line of CtrCommonAccessor, with Adagrad and eight numbers of embedx.
SLOT = 0
SHOW = 3
CLICK = 4
EMBED_W = 5
EMBEDX = slice(7, 15)


def lines_in(directory):
    """The numbers after each key in a saved table."""
    lines = {}
    for path in directory.iterdir():
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for line in data.decode().splitlines():
            key, *values = line.split()
            lines[int(key)] = np.float32(values).tolist()
    return lines


def imported(tmp_path, data, accessor="CtrCommonAccessor"):
    (tmp_path / "part").write_bytes(data)
    descriptor = parse_descriptor(table_text(dim=2, accessor=accessor), "")
    import_tables(locate(tmp_path / "part"), descriptor, locate(tmp_path / "out"), skip_other_widths=False)
    return tmp_path / "out"


def inspected(*words, **options):
    return json.loads(run("table", "inspect", *words, **options).stdout)


def test_paddles_job_goes_in_and_out(shared, tmp_path):
    job = shared / "paddle-golden/ctr_job"
    checkpoint = tmp_path / "imported"
    done = run("table", "import", job / "model_mode0", fleet_desc=job / "server.prototxt", output=checkpoint)
    assert "303 keys" in done.stdout
    assert "model_mode0/001" in done.stderr  # a dense table
    run("table", "export", checkpoint, to="paddle", output=tmp_path / "paddle")
    theirs = lines_in(job / "model_mode0/000")
    assert lines_in(tmp_path / "paddle/000") == theirs
    last_part = (tmp_path / "paddle/000/part-000-00003").read_text().splitlines()
    assert {int(line.split()[0]) % 4 for line in last_part} == {3}
    assert "exists already" in refusal("table", "export", checkpoint, to="paddle", output=tmp_path / "paddle")

    run("table", "export", checkpoint, to="parquet", output=tmp_path / "t.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "t.parquet")
    assert table["key"].type == pyarrow.uint64()
    exported = {row["key"]: [row["show"], row["click"], row["embed_w"], *row["embedx"]] for row in table.to_pylist()}
    assert exported == {key: [line[SHOW], line[CLICK], line[EMBED_W], *line[EMBEDX]] for key, line in theirs.items()}

    survey = inspected(checkpoint, json=True)
    with psgpu.serve(load=checkpoint) as address:
        assert inspected(servers=address, json=True) == survey
    assert survey["tables"]["0"]["keys_with_embedx"] == len([line for line in theirs.values() if line[EMBEDX]])
    assert survey["tables"]["0"]["slots"]["101"]["keys"] == len([line for line in theirs.values() if line[SLOT] == 101])
    key = max(theirs)
    assert inspected(checkpoint, key=[key, 1])["tables"]["0"][str(key)]["show"] == theirs[key][SHOW]

    after = lines_in(job / "model_mode0_after_mode1_mode2_shrink/000")
    assert f"would delete {303 - len(after)} keys" in run("table", "shrink", checkpoint, dry_run=True).stdout
    run("table", "shrink", checkpoint, output=tmp_path / "shrunk")
    shows = {key: show for key, (_, show, *_) in saved_lines(tmp_path / "shrunk").items()}
    assert shows == pytest.approx({key: line[SHOW] for key, line in after.items()})

    config = psgpu.JobConfig(
        train=job / "input.txt",
        data_feed=job / "data_feed_desc.prototxt",
        parse_ins_id=True,
        hidden=[4],
        workers=0,
        init_from=checkpoint,
        output=tmp_path / "job",
    )
    assert psgpu.train(config).metrics["keys_found"] == 1


def test_dymf_rows_of_another_width_are_refused_or_skipped(shared, tmp_path):
    folder = shared / "paddle-golden/dymf_roundtrip"
    options = {"fleet_desc": folder / "server.prototxt", "output": tmp_path / "in"}
    assert "key 102 has mf_dim 4" in refusal("table", "import", folder / "loaded", **options)
    run("table", "import", folder / "loaded", **options, skip_other_widths=True)
    run("table", "export", tmp_path / "in", to="paddle", output=tmp_path / "out")
    ours = lines_in(tmp_path / "out/000")
    theirs = lines_in(folder / "loaded/000")
    assert sorted(ours) == [100, 101, 103]
    assert [ours[100], ours[101]] == [theirs[100], theirs[101]]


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
    rows = filled(**case).scan(0, 1000).rows
    stored = write_checkpoint(locate(tmp_path / "before"), descriptor, seeds={0: 0}, rows={0: [rows]})
    export_tables(stored, locate(tmp_path / "text"))
    import_tables(locate(tmp_path / "text"), descriptor, locate(tmp_path / "after"), skip_other_widths=False)
    is_plain_vector = descriptor.tables[0].embed is None
    first = 3 if is_plain_vector else 0  # such a line has no slot, show and click
    before = {key: line[first:] for key, line in saved_lines(tmp_path / "before").items()}
    after = {key: line[first:] for key, line in saved_lines(tmp_path / "after").items()}
    assert after == before
    assert len(list((tmp_path / "text/000").iterdir())) == 300


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ({"embed_rule": "ftrl"}, "embed_w"),
        ({"rule": "ftrl", "embed_rule": "adagrad"}, "embedx"),
        ({"rule": "ftrl", "accessor": "DownpourSparseValueAccessor"}, "embedx"),
    ],
    ids=str,
)
def test_a_rule_that_paddle_lacks_is_neither_exported_nor_imported(tmp_path, case, part):
    descriptor = parse_descriptor(table_text() + table_text(number=4, **case), "")
    stored = write_checkpoint(locate(tmp_path / "stored"), descriptor, seeds={0: 0, 4: 0}, rows={0: [], 4: []})
    message = f"table 4 has the rule ftrl for {part}, which Paddle's tables do not have"
    with pytest.raises(InputError, match=message):
        export_tables(stored, locate(tmp_path / "text"))
    with pytest.raises(InputError, match=message):
        import_tables(locate(tmp_path / "text"), descriptor, locate(tmp_path / "out"), skip_other_widths=False)
    assert [path.name for path in tmp_path.iterdir()] == ["stored"]


@pytest.mark.parametrize("rule", ["torch_adagrad", "torch_sparse_adam"])
def test_torchs_rules_are_not_exported(tmp_path, rule):
    descriptor = parse_descriptor(table_text(rule), "")
    stored = write_checkpoint(locate(tmp_path / "stored"), descriptor, seeds={0: 0}, rows={0: []})
    with pytest.raises(InputError, match=f"table 0 has the rule {rule} for embed_w, which Paddle's tables do not"):
        export_tables(stored, locate(tmp_path / "text"))


def test_a_table_with_ftrl_goes_to_parquet_and_leaves_no_trace_of_an_export_to_paddle(tmp_path):
    rows = filled(rule="ftrl").scan(0, 1000).rows
    descriptor = parse_descriptor(table_text("ftrl"), "")
    write_checkpoint(locate(tmp_path / "stored"), descriptor, seeds={0: 0}, rows={0: [rows]})
    message = refusal("table", "export", tmp_path / "stored", to="paddle", output=tmp_path / "new/text")
    assert "ftrl" in message and "--to parquet" in message
    assert not (tmp_path / "new").exists()
    run("table", "export", tmp_path / "stored", to="parquet", output=tmp_path / "rows.parquet")
    exported = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pydict()
    embed_w = {key: line[3] for key, line in saved_lines(tmp_path / "stored").items()}
    assert dict(zip(exported["key"], exported["embed_w"], strict=True)) == embed_w


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"8 3 0 1 5 2 0.1", "part:3: the line has 7 columns"),
        (b"8 3 0 1 5 2 nan 0", "part:3: 'nan' is not a finite"),
        (b"-8 3 0 1 5 2 0 0", "part:3: '-8' is not a 64-bit key"),
        pytest.param(b"9" * 5000 + b" 3 0 1 5 2 0 0", "part:3: '9+' is not a 64-bit key", id="5000 digits"),
        ("8 3\N{NO-BREAK SPACE}0 1 5 2 0 0".encode(), "part:3: '3.*0' is not a finite"),
        (b"7 3 0 1 5 2 0 0", "part:3: key 7 comes twice"),
        (b"\x2c\0\0\0\x07", "is binary, as SSDSparseTable"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_nothing(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, b"7 3 0 1 5 2 0 0\n\n" + line)
    assert [path.name for path in tmp_path.iterdir()] == ["part"]
