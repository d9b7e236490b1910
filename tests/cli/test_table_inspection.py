"""`psgpu-table inspect` in the words of the data."""

import json
import re
import tarfile

import pytest

from psgpu import Client, Tables, hash_keys, serve
from psgpu.cli.table_inspection import slot_names
from psgpu.schema import Feature, Schema
from tests.checkpoint.test_small_publications import KEYS, descriptor_of, push, served
from tests.running import ROOT, run, train_here

ODD = "all\x1b[2J"  # it would clear the terminal


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its columns have 2, 3, 5 and 7 values."""
    directory = tmp_path_factory.mktemp("job")
    lines = [f"{i % 2},c{i % 2},d{i % 3},u{i % 5},o{i % 7}\n" for i in range(210)]
    (directory / "clicks.csv").write_text(f"label,city,all,user,{ODD}\n" + "".join(lines))
    published = {"end_of_day": True, "publish": directory / "models"}
    train_here(train=directory / "clicks.csv", slot_dim="user=3", output=directory / "out", **published)
    return directory


def inspected(*words, **options):
    return json.loads(run("table", "inspect", *words, **options).stdout)["tables"]


@pytest.mark.parametrize("folder", ["out", "models"])
def test_the_slots_of_each_table_have_their_names_beside_their_numbers(job, folder):
    tables = inspected(job / folder, json=True)
    slots = {
        (table, number): (slot["name"], slot["keys"])
        for table, counts in tables.items()
        for number, slot in counts["slots"].items()
    }
    assert slots == {("0", "0"): ("city", 2), ("0", "1"): ("all", 3), ("1", "2"): ("user", 5), ("0", "3"): (ODD, 7)}


def test_the_terminal_gets_the_names_as_text(job):
    printed = run("table", "inspect", job / "out").stdout
    assert "\x1b" not in printed
    rows = [line.split()[:2] for line in printed.splitlines()[2:6]]
    assert [keys for _, keys in rows] == ["2", "3", "7", "12"]
    assert [rows[0][0], rows[1][0]] == ["city", "all"] and "all\\x1b[2J" in rows[2][0]


def test_only_a_checkpoint_is_shown_with_days_unseen(job):
    assert "days unseen" in run("table", "inspect", job / "out").stdout
    _, header, first, *_ = run("table", "inspect", job / "models").stdout.splitlines()
    assert header.endswith("1000+") and first.split() == ["city", "2", "2", "0", "0", "1", "1", "0"]
    assert "unseen_days" in inspected(job / "models", json=True)["0"]


def test_the_help_has_its_groups_under_titles():
    titles = re.findall(r"^(\S.*):$", run("table", "shrink", "--help").stdout, re.MULTILINE)
    assert titles[-2:] == ["Using servers that are running", "Deleting rare and old keys"]


def test_one_shard_is_not_counted_as_several(tmp_path):
    with serve(width=4, data_dir=tmp_path / "old") as address, Client(address) as client:
        client.push([7], [[1, 1, 1, 1]])
    assert run("table", "reshard", tmp_path / "old", output=tmp_path / "new").stdout == "wrote 1 key into 1 shard\n"


def test_a_row_has_its_slots_name(job):
    (key,) = hash_keys("user", ["u3"]).tolist()
    tables = inspected(job / "out", key=key)
    assert tables["0"] == {str(key): None}
    assert (tables["1"][str(key)]["slot"], tables["1"][str(key)]["slot_name"]) == (2, "user")


def test_a_replicas_bytes_are_those_of_its_publication(tmp_path):
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        trainable = inspected(servers=address, json=True)["0"]["bytes"]
        with Tables(address) as tables:
            base = tables.publish_base(tmp_path / "models", precision="int8")
    with serve(follow=tmp_path / "models") as address:
        replica = inspected(servers=address, json=True)["0"]["bytes"]
    assert replica == inspected(base, json=True)["0"]["bytes"] < trainable


def test_the_first_releases_checkpoints_have_names_too(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for folder in ("finished", "published"):
        slots = inspected(tmp_path / folder, json=True)["0"]["slots"]
        assert {number: slot["name"] for number, slot in slots.items()} == {"0": "user", "1": "item"}


def test_slots_that_rows_cannot_tell_apart_share_a_name():
    names = ["city", "0", "16777216", "16777217"]  # a row holds its slot's number as a float32
    features = tuple(Feature(name=name, table=0, key_mode="raw") for name in names)
    schema = Schema(features=features, dense_features=(), targets=(), tables=())
    assert slot_names(schema, 0) == {0: "city or 0", 2**24: "16777216 or 16777217"}
