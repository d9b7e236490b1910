"""psgpu-dump and read_dump."""

import csv
import gzip
import json
import random

import numpy as np
import pyarrow.parquet
import pytest
from sklearn import metrics as sk

from psgpu import InputError, read_dump
from psgpu.analysis.comparison import changes, compare
from psgpu.analysis.profiles import profile_fields, profile_parameters
from psgpu.analysis.quality import assess
from psgpu.analysis.scores import read_scores
from psgpu.dump import lines
from psgpu.dump.dump_reader import Dump
from psgpu.dump.dump_writer import parquet_sink
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.system.storage import locate
from tests.making import EDGE_KEYS, write_log
from tests.running import refusal, run, train_here


def write(path, **columns):
    ids = columns.pop("ids", range(len(columns["label"])))
    rows = zip(ids, *columns.values(), strict=True)
    path.write_text(
        "".join(
            f"{id_}\t\t" + "\t".join(f"{name}:1:{value}" for name, value in zip(columns, row, strict=True)) + "\n"
            for id_, *row in rows
        )
    )
    return path


def drawn(count, seed=0):
    rng = np.random.default_rng(seed)
    predictions = rng.random(count).round(2)
    return {
        "label": (rng.random(count) < predictions).astype(int),
        "user": rng.integers(0, 300, count),
        "prediction": predictions,
    }


def assert_scikit_learns(found, labels, predictions):
    expected = {
        "auc": sk.roc_auc_score(labels, predictions),
        "logloss": sk.log_loss(labels, predictions),
        "normalized_entropy": sk.log_loss(labels, predictions) / sk.log_loss(labels, [np.mean(labels)] * len(labels)),
        "pr_auc": sk.average_precision_score(labels, predictions),
        "mae": sk.mean_absolute_error(labels, predictions),
        "rmse": sk.root_mean_squared_error(labels, predictions),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)


def test_paddles_dump_has_scikit_learns_metrics(shared):
    folder = shared / "paddle-golden/ctr_job/dump_infer"
    found = json.loads(run("dump", "metrics", folder, label="label", prediction="sigmoid_0.tmp_0", json=True).stdout)
    rows = [line.rstrip().split("\t") for path in folder.iterdir() for line in path.open() if line[0] != "("]
    assert found["samples"] == len(rows) == 200
    assert_scikit_learns(found, *([float(row[i].split(":")[2]) for row in rows] for i in (2, -1)))
    assert len(profile_parameters(Dump(folder))["fc_1.w_0"]) == 25


def test_ties_groups_and_segments_have_scikit_learns_metrics(tmp_path):
    data = drawn(120_000)
    data["city"] = data["user"] % 3 + 2**63 // 2
    data["prediction"] = np.where(data["user"] % 3 == 1, (1 - data["prediction"]).round(2), data["prediction"])
    found = assess(read_scores(Dump(write(tmp_path / "d", **data)), "label", "prediction", "city", "user"))
    labels, predictions = data["label"], data["prediction"]
    assert_scikit_learns(found, labels, predictions)
    users = [data["user"] == user for user in range(300)]
    assert found["gauc"] == pytest.approx(
        np.average([sk.roc_auc_score(labels[u], predictions[u]) for u in users], weights=np.sum(users, 1)), abs=1e-9
    )
    assert found["segments"][0]["segment"] == str(2**62 + 1)
    assert_scikit_learns(found["segments"][0], labels[data["user"] % 3 == 1], predictions[data["user"] % 3 == 1])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", ["text", "values", "parquet"])
def test_what_is_written_is_read(tmp_path, format, seed):
    rng, count = np.random.default_rng(seed), 200
    ids = ["".join(rng.choice(list("(a:1,é )"), rng.integers(0, 9))) for _ in range(count)]
    floats = np.float32(rng.normal(size=(count, 3)) * 10.0 ** rng.integers(-12, 12, (count, 3)))
    floats[0] = np.nan, -np.inf, -0.0
    bags = [[random.Random(i + j).choice(EDGE_KEYS) for j in range(rng.integers(1, 12))] for i in range(count)]
    keys = Ragged(np.array([key for bag in bags for key in bag], np.uint64), offsets_of(list(map(len, bags))))
    texts, fields = Ragged.of_texts([text.encode() for text in ids]), {"a.b:c": floats, "7": keys, "p": floats[:, 1:2]}
    if format == "parquet":
        with parquet_sink(locate(tmp_path / "d")) as sink:
            sink(lines.field_table(texts, texts, fields))
    else:
        (tmp_path / "d").write_bytes(
            lines.value_lines(count, fields, 9)
            if format == "values"
            else lines.field_lines(texts, texts, fields).tobytes()
        )
    found = read_dump(tmp_path / "d", list(fields) * (format == "values")).to_pydict()
    printed = {"text": "{:g}".format, "parquet": float, "values": lambda x: 0 if abs(x) < 1e-8 else f"{x:.9f}"}[format]
    expected = [[float(printed(value)) for value in row] for row in floats.tolist()]
    np.testing.assert_allclose(found["a.b:c"], expected, rtol=1e-15)
    np.testing.assert_allclose(found["p"], np.array(expected)[:, 1], rtol=1e-15)
    assert found["7"] == bags and (format == "values" or found["ins_id"] == found["content"] == ids)


def test_the_trainers_three_formats_agree(fleet_desc, tmp_path):
    options = write_log(tmp_path, [90]).options | {
        "dump_fields": "label,prediction,tags,layers.0",
        "hidden": [3],
        "batch_size": 16,
    }
    tables = []
    for format in ("text", "parquet", "values"):
        train_here(**options, dump_format=format, pass_size=32, checkpoint_every=1, output=tmp_path / format)
        tables.append(
            read_dump(
                tmp_path / format / "dump/train", options["dump_fields"].split(",") * (format == "values")
            ).to_pydict()
        )
    for table in tables[1:]:
        np.testing.assert_allclose(table["layers.0"], tables[0]["layers.0"], 1e-5, 1e-8)
        assert table["label"] == tables[0]["label"] and [bag or [0] for bag in table["tags"]] == tables[0]["tags"]


@pytest.mark.parametrize("content", ["\t", "\tx:1:2", ""])
@pytest.mark.parametrize(
    ("field", "parameter"), [("v:12:", "(0,3,w)1,2"), ("v:12:", "(3,w):1:2"), ("v:12", "(3,w)1,2")]
)
def test_paddles_older_forms_read_alike(tmp_path, content, field, parameter):
    values = (":" if ":1" in parameter else ",").join(map(str, range(10, 22)))
    text = f"{parameter}\na{content}\tlabel:1:1\t{field}{values}\r\n\nb{content[:1]}\tlabel:1:0\ti:1:unsupported type\n"
    (tmp_path / "0").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "1").touch()
    found = read_dump(tmp_path).to_pydict()
    assert (found["ins_id"], found["label"], found["v"], found["i"]) == (
        ["a", "b"],
        [1, 0],
        [[*range(10, 22)], None],
        [None] * 2,
    )
    assert profile_parameters(Dump(tmp_path))["w"] == [
        {"batch": 3, "size": 2, "norm": 5**0.5, "drift": 0, "not_finite": 0}
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x\t\tlabel:1:1\tprediction:1:0.5x", "'0.5x', which is not a number"),
        ("x\t\tlabel:1:1\tprediction:2:0.5", "other than the 2 values"),
        ("x\t\tlabel:1:1\tprediction:1:nan", '"prediction" is nan'),
        ("x\t\tlabel:1:1\tprediction:1:1.5", "from 0 to 1"),
        ("x\t\tlabel:1:1", 'no field "prediction"'),
        ("x\t\tlabel:1:1\tjunk", "'junk' is not name:count:values"),
        ("junk", "is not name:count:values"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "d").write_text("x\t\tlabel:1:0\tprediction:1:0.25\n" * 100_000 + line + "\n")
    with pytest.raises(InputError, match=f"d:100001: .*{message}"):
        read_scores(Dump(tmp_path / "d"), "label", "prediction")


def test_damaged_dumps_read_or_are_refused_but_never_crash(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(b"id\tc\tk:2:5,77\tp:1:0.5\n(0,1,w)1,2\n" * 3)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice(b"\n\r\t :,(019-.eu\xff\x01")
        (tmp_path / "d").write_bytes(data)
        try:
            read_dump(tmp_path / "d").validate(full=True)
        except InputError:
            refused += 1
    assert 100 < refused < 300


def test_a_cut_line_one_class_and_a_missing_field_get_a_message(tmp_path):
    (tmp_path / "d").write_text("a\t\tlabel:1:0\tprediction:1:0.25\nb\t\tlabel:1:1\tprediction:1:0.")
    done = run("dump", "metrics", tmp_path / "d", json=True)
    assert "last line has no end" in done.stderr and "one class only" in done.stderr
    assert [json.loads(done.stdout)[name] for name in ("samples", "auc", "pr_auc")] == [1, None, None]
    assert 'Did you mean "prediction"' in refusal("dump", "metrics", tmp_path / "d", prediction="predictio")


def test_diff_finds_what_moved_and_nothing_in_a_run_against_itself(tmp_path):
    data = drawn(500)
    first = write(tmp_path / "a", **data)
    assert "500 joined instances: no change" in run("dump", "diff", first, first).stdout
    data["user"][7], data["prediction"][7], data["prediction"][9] = 2**62, 0.001, data["prediction"][9] + 1e-7
    second = write(
        tmp_path / "b", ids=["new", 2, *range(2, 500)][::-1], **{name: values[::-1] for name, values in data.items()}
    )
    diff = compare((Dump(first), Dump(second)), "label", "prediction", "label", 1e-6, 10)
    assert {name: found["examples"] for name, found in diff["ids"].items() if found["count"]} == {
        "only_in_a": ["0", "1"],
        "only_in_b": ["new"],
        "repeated_in_b": ["2"],
    }
    assert (diff["samples"], diff["first_different_field"], [row["ins_id"] for row in diff["instances"]]) == (
        497,
        "user",
        ["7"],
    )
    assert diff["auc"]["b"] == pytest.approx(sk.roc_auc_score(data["label"][3:], data["prediction"][3:]), abs=1e-12)
    assert diff["segments"][0]["segment"] == str(data["label"][7]) and diff["fields"]["prediction"]["different"] == 1


def test_the_intervals_cover_the_true_change_95_times_in_100():
    rng = np.random.default_rng(0)

    def sample(count):
        logits = rng.normal(-1, 1.2, count)
        first, second, truth = (1 / (1 + np.exp(-logits - rng.normal(0, noise, count))) for noise in (1, 0.6, 0))
        return np.float64(rng.random(count) < truth), first.round(2).clip(0.01, 0.99), second

    truth, found = changes(*sample(2_000_000)), [changes(*sample(1000)) for _ in range(1000)]
    for name in ("auc", "logloss"):
        assert (
            0.93
            < np.mean([one[name]["interval"][0] < truth[name]["change"] < one[name]["interval"][1] for one in found])
            < 0.97
        )


def test_fields_counts_nan_dead_units_and_empty_slots(tmp_path):
    (tmp_path / "d").write_text("a\t\tk:2:5,6\th:3:1,0,nan\nb\t\tk:1:0\th:3:3,0,2\n")
    keys, hidden = profile_fields(Dump(tmp_path / "d")).values()
    assert (keys["kind"], keys["empty"], keys["width"]) == ("keys", 1, [1, 2])
    assert (hidden["nan"], hidden["dead_units"], hidden["mean"], hidden["std"]) == (
        1,
        [1],
        1.2,
        pytest.approx(np.std([1, 0, 3, 0, 2])),
    )


def test_texts_stay_texts_in_csv_and_html(tmp_path):
    hostile, ids = "<script>alert(1)</script>$x^", ["=1+1", "007", "@a", "plain"]
    rows = (
        f"{id_}\t{hostile}\tlabel:1:{i % 2}\tprediction:1:0.{i}\t=f:2:{2**64 - 1},1\n(0,{i},<b>$^$)1,{i}\n"
        for i, id_ in enumerate(ids)
    )
    (tmp_path / "d").write_text("".join(rows))
    for name in ("t.csv", "t.parquet"):
        run("dump", "convert", tmp_path / "d", output=tmp_path / name)
    header, *cells = csv.reader((tmp_path / "t.csv").open())
    assert header[-1] == "'=f" and [row[0] for row in cells] == ["'=1+1", "'007", "'@a", "plain"]
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet").to_pydict() == read_dump(tmp_path / "d").to_pydict()
    run("dump", "report", tmp_path / "d", tmp_path / "d", by="content", output=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "&lt;b&gt;$^$" in page and page.count("<svg") == 8
    assert "exists already" in refusal("dump", "report", tmp_path / "d", output=tmp_path / "t.csv")
