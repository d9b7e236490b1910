"""Manifests and catalogs whose checksum is right, and whose content no psgpu writes."""

import copy
import json
import random
import re
import tarfile

import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.contents import load_tables
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.records import catalog_from_json
from tests.checkpoint.test_manifest import places_in
from tests.checkpoint.test_records import edit_manifest
from tests.running import ROOT, refusal


@pytest.fixture
def checkpoint(tmp_path):
    """Of a job that has dumps, and was stopped within its data."""
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "stopped/checkpoint/000002"


def put(directory, path, value):
    def change(content):
        *outer, last = [int(step) if step.isdigit() else step for step in path.split(".")]
        for step in outer:
            content = content[step]
        content[last] = value(content[last]) if callable(value) else value

    edit_manifest(directory, change)


def with_file(name):
    return lambda files: [*files, files[0] | {"name": name}]


def test_a_copy_writes_nothing_outside_its_output(checkpoint, tmp_path):
    (checkpoint.parent / "notes").write_bytes((checkpoint / "fleet_desc.prototxt").read_bytes())
    descriptor = open_checkpoint(checkpoint).file("fleet_desc.prototxt")
    put(checkpoint, "files", lambda files: [*files, vars(descriptor) | {"name": "../notes"}])
    (tmp_path / "mine").mkdir()
    assert "it lists '../notes'" in refusal("table", "shrink", checkpoint, output=tmp_path / "mine/shrunk")
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/b", "..", "", "a\0", "a\n", "\ud800", "x?y=z", "manifest.json"])
def test_a_file_must_lie_beside_the_manifest(checkpoint, name):
    put(checkpoint, "files", with_file(name))
    with pytest.raises(InputError, match="manifest.json: damaged: it lists .*not the name of a file beside it"):
        open_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("files", lambda files: files * 2, "more than once"),
        ("files.0.size", -1, "files[0].size"),
        ("tables", lambda tables: tables * 2, "the table 0 more than once"),
        ("tables", [], "its model refers to the table 0"),
        ("tables.0.shards", [], "table 0 has no file"),
        ("tables.0.shards", lambda names: names * 2, "more than once"),
        ("tables.0.shards.0", "../table", "'../table', which is not among the files"),
        ("tables.0.deleted", ["../table"], "table 0 has"),
        ("tables.0.keys", 10**15, "1,000,000,000,000,000 keys in"),
        ("tables.0.seed", 2**64, "more than 64 bits"),
        ("sequence", -1, "sequence"),
        ("model.options.hidden", "wide", "--hidden"),
        ("model.options.model", None, "no model"),
        ("model.schema.key_modes", [], "key modes for 0"),
        ("model.schema.dense_widths.0", 2**31, "dense_widths[0]"),
        ("model.schema.tables.0.slots", [], "is in no table"),
        ("state.dumps", {"../../x": 0}, "not a path under dump/"),
        ("state.dumps", {"/x": 0}, "not a path under dump/"),
        ("state.dumps", {"train/part-000-00000": -1}, "dumps"),
        ("state.position.0", 1, "beyond the end of the data"),
        ("state.position.1", 10**12, "beyond the end of the data"),
        ("state.place.1", 10**9, "epoch 1000000000 of"),
        ("state.steps", -1, "steps"),
        ("state.seconds", float("nan"), "seconds"),
    ],
)
def test_an_impossible_value_is_named(checkpoint, path, value, message):
    put(checkpoint, path, value)
    with pytest.raises(InputError, match=f"manifest.json: damaged: .*{re.escape(message)}"):
        open_checkpoint(checkpoint).descriptor()


def test_a_table_of_the_descriptor_cannot_be_left_out(checkpoint):
    edit_manifest(checkpoint, lambda content: content.update(tables=[], model=None))
    with pytest.raises(InputError, match=re.escape("it lists the tables [], and fleet_desc.prototxt has [0]")):
        open_checkpoint(checkpoint).descriptor()


def test_a_checkpoint_with_any_absurd_value_is_refused_or_predicts(checkpoint):
    original = json.loads((checkpoint / "manifest.json").read_text())
    absurd = {int: [-1, 0, 2**31, 2**63, 10**30], float: [-1.0, float("inf")], str: ["", "../x"], list: [[]]}
    draw = random.Random(0)
    refused = 0
    for number in range(len(list(places_in(original)))):
        content = copy.deepcopy(original)
        container, key = list(places_in(content))[number]
        container[key] = draw.choice(absurd.get(type(container[key]), [None]))
        (checkpoint / "manifest.json").write_text(json.dumps(content | {"xxh3": ""}))
        edit_manifest(checkpoint, lambda content: None)
        try:
            opened = open_checkpoint(checkpoint)
            assert all(keys < 10**6 for keys in opened.expected_keys(1).values())
            load_tables(opened, opened.descriptor())
            psgpu.load(checkpoint).predict({"user": [3], "item": ["i1"], "price": [0.5]})
        except InputError:
            refused += 1
    assert refused > 50


def test_a_catalog_has_a_possible_shard_and_sizes_and_reserves_no_more_than_they_hold():
    whole = {"shard": [0, 1], "fleet_desc": "", "first": 1, "sizes": [1000], "room": [[0, 2**60]]}
    assert catalog_from_json(whole, "catalog").room == ((0, 1000),)
    for change in ({"shard": [1, 1]}, {"shard": [0, 0]}, {"first": -1}, {"sizes": [-1]}, {"room": [[0, -1]]}):
        with pytest.raises(InputError, match="catalog: damaged"):
            catalog_from_json(whole | change, "catalog")
