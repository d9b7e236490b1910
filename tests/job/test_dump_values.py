"""Jobs that store the values of their dump's keys."""

import csv
import gzip
import os
import shutil

import pytest

from psgpu import hash_keys
from psgpu.dump.key_values import read_key_values
from psgpu.errors import InputError
from tests.faulty_s3 import faulty_s3
from tests.making import write_log
from tests.running import DEVICE, dumped, run, train, train_here

ROWS = 3000
FIELDS = ["city", "user", "note"]


def write_clicks(path, prefix=""):
    """New cities keep coming to the very end. `note` is no feature."""
    with open(path, "w") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "label", *FIELDS, "raw"])
        for i in range(ROWS):
            city = f"{prefix}city {i // 100}" if i % 7 else ""
            writer.writerow([f"row{i}", i % 2, city, i % 50, f"note {i % 3}", i % 5 + 1])
    return path


@pytest.fixture
def options(tmp_path):
    data = {
        "train": write_clicks(tmp_path / "clicks.csv"),
        "ins_id": "id",
        "sparse": "city,user,raw",
        "raw_keys": "raw",
    }
    return data | {"batch_size": 250, "pass_size": 500, "dump_fields": "label,prediction,raw,city,user,note"}


def assert_tells_the_datas_values(folder, data, samples=None):
    with open(data) as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    values = read_key_values(folder)
    assert values.keys() == set(FIELDS)
    lines = dumped(folder)
    assert len(lines) == samples if samples else lines
    for ins_id, keys in lines.items():
        for field in FIELDS:
            assert values[field][int(keys[field])] == (rows[ins_id][field] or "(missing)")


def test_every_folder_of_a_job_with_two_workers_and_of_its_prediction(options, tmp_path):
    output = tmp_path / "out"
    train(**options, output=output, workers=2, epochs=2, eval_fraction=0.2)
    for folder in ("train/epoch-1", "train/epoch-2", "eval/epoch-1", "eval/epoch-2"):
        assert_tells_the_datas_values(output / "dump" / folder, options["train"])
        assert {name[:5] for name in os.listdir(output / "dump" / folder)} == {"part-"}
        assert os.listdir(output / "dump-values" / folder) == ["values-00000.json"]

    later = write_clicks(tmp_path / "later.csv", prefix="new ")
    (tmp_path / "later.gz").write_bytes(gzip.compress(later.read_bytes()))
    predicting = {"data": tmp_path / "later.gz", "dump_fields": options["dump_fields"], "workers": 0, "device": DEVICE}
    run("predict", checkpoint=output, output=tmp_path / "predicted", **predicting)
    assert_tells_the_datas_values(tmp_path / "predicted/dump/eval", later, ROWS)


def test_cached_passes_bring_their_values(options, tmp_path):
    cached = options | {"cache_dir": tmp_path / "cache"}
    train_here(
        **cached | {"dump_fields": "city,raw,note", "group": "user", "eval": options["train"]}, output=tmp_path / "a"
    )
    for name in "bc":  # the first job had the same keys, but not all their values
        summary = train_here(**cached, output=tmp_path / name)
        assert_tells_the_datas_values(tmp_path / name / "dump/train", options["train"], ROWS)
    assert summary["workers"][0]["bytes"] == 0  # it has parsed nothing


def test_a_resumed_job_has_the_values_from_before_and_after_its_checkpoint(options, tmp_path, caplog):
    output = tmp_path / "out"
    options |= {"output": output, "checkpoint_every": 1, "keep_checkpoints": 9, "resume": True}
    train_here(**options)
    (output / "summary.json").unlink()
    for checkpoint in sorted((output / "checkpoint").glob("0*"))[2:]:
        shutil.rmtree(checkpoint)
    train_here(**options)
    assert_tells_the_datas_values(output / "dump/train", options["train"], ROWS)
    assert (output / "dump-values/train/values-00001.json").exists()
    assert "lost" not in caplog.text


def test_overwriting_leaves_no_earlier_value(options, tmp_path):
    train_here(**options, output=tmp_path / "out")
    other = {"train": write_clicks(tmp_path / "other.csv", prefix="other "), "dump_fields": "city"}
    train_here(**options | other, dump_format="parquet", output=tmp_path / "out", overwrite=True)
    cities = [f"other city {number}" for number in range(30)]
    expected = {0: "(missing)", **dict(zip(hash_keys("city", cities).tolist(), cities, strict=True))}
    assert read_key_values(tmp_path / "out/dump/train") == {"city": expected}


def test_an_output_in_an_object_store(options, tmp_path, monkeypatch):
    train_here(**options, output=tmp_path / "local")
    with faulty_s3(monkeypatch) as store:
        train_here(**options, output=f"{store.root}/out", checkpoint_every=2)
        values = read_key_values(f"{store.root}/out/dump/train/part-*")
    assert values == read_key_values(tmp_path / "local/dump/train")
    assert len(values["city"]) == 31


def test_a_dump_without_hashed_fields_has_no_such_file(options, tmp_path):
    train_here(**options | {"dump_fields": "label,raw"}, group="user", eval_fraction=0.2, output=tmp_path / "table")
    train_here(**write_log(tmp_path, [100]).options, dump_fields="7,tags", output=tmp_path / "slots")
    for folder in ("table/dump/train", "table/dump/eval", "slots/dump/train"):
        assert {name[:5] for name in os.listdir(tmp_path / folder)} == {"part-"}
    assert not list(tmp_path.glob("*/dump-values"))


def test_no_values_are_stored_if_the_user_says_so_or_converts_the_dump(options, tmp_path):
    converted = {"dump_converter": "cat", "allow_pipe_command": True}
    for more, stored in (
        ({}, True),
        ({"dump_values": False}, False),
        (converted | {"dump_values": True}, True),
        (converted, False),
    ):
        train_here(**options, **more, output=tmp_path / "out", overwrite=True)
        assert (tmp_path / "out/dump-values").exists() == stored
    (tmp_path / "out/summary.json").unlink()
    resumed = train_here(**options, **converted, dump_values=True, output=tmp_path / "out", resume=True)
    assert resumed["train"]["samples"] == ROWS  # the switch may change on the way


def test_a_resumed_job_stores_no_values_that_the_user_has_refused(options, tmp_path):
    output = tmp_path / "out"
    options |= {"output": output, "checkpoint_every": 2, "keep_checkpoints": 9}
    train_here(**options, dump_values=False)
    (output / "summary.json").unlink()
    for later in sorted((output / "checkpoint").glob("0*"))[1:]:
        shutil.rmtree(later)
    assert train_here(**options, resume=True)["train"]["samples"] == ROWS
    assert not (output / "dump-values").exists()


def test_a_link_for_the_values_and_a_users_folders_stay(options, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "safe/mine").mkdir(parents=True)
    (tmp_path / "out/dump-values").symlink_to(tmp_path / "safe")
    train_here(**options, output=tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "safe")) == ["mine", "train"]
    train_here(**options, output=tmp_path / "out", overwrite=True, dump_values=False)
    assert os.listdir(tmp_path / "out/dump-values") == ["mine"]


def test_a_users_own_files_under_the_newer_names_stay_and_the_values_are_no_data(options, tmp_path):
    output = tmp_path / "out"
    (output / "dump-values").mkdir(parents=True)
    own_files = [output / "dump-values/.notes", output / "importance.json"]
    for file in own_files:
        file.write_text('{"mine": 1}')
    train_here(**options, output=output)
    train_here(**options, output=output, overwrite=True)
    assert [file.read_text() for file in own_files] == ['{"mine": 1}'] * 2

    own_files[1].unlink()
    shutil.copy(options["train"], output / "dump-values")
    assert train_here(**options | {"train": output}, output=output, overwrite=True)["train"]["samples"] == ROWS

    (tmp_path / "dump-values").touch()
    with pytest.raises(InputError, match="dump-values is a file.* --no-dump-values"):
        train_here(**options, output=tmp_path)


def test_the_ranges_of_buckets_and_of_their_crosses_are_not_for_another_job(options, tmp_path):
    options |= {"sparse": "city", "raw_keys": (), "dense": "user", "bucketize": "user", "quantiles": 4}
    options |= {"cross": "city*user_bucket", "dump_fields": "city,user_bucket,city*user_bucket"}
    train_here(**options, output=tmp_path / "out")
    assert len(read_key_values(tmp_path / "out/dump/train")) == 3
    assert read_key_values(tmp_path / "out/dump/train", for_another_job=True).keys() == {"city"}
