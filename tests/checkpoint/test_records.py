"""Stored records: what old files give, and what adding a field or a version takes."""

import json
import tarfile

import pytest
import xxhash

import psgpu
from psgpu import InputError
from psgpu.checkpoint.files.write_log import read_log
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.records import RowsEntry, log_entry_from_json, manifest_to_json
from psgpu.checkpoint.versions import StoredFormat
from psgpu.system.storage import locate
from tests.running import ROOT, assert_same_model, train_here


@pytest.fixture
def released(tmp_path):
    """Files that the first release wrote."""
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def edit_manifest(directory, change):
    """Change the manifest's content in place, and give it the checksum that the manual describes."""
    path = directory / "manifest.json"
    content = json.loads(path.read_text())
    del content["xxh3"]
    change(content)
    content["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
    path.write_text(json.dumps(content))


def test_records_hold_every_field_of_the_released_manifests(released):
    kinds = set()
    for path in released.rglob("manifest.json"):
        stored = json.loads(path.read_text())
        manifest = open_checkpoint(path.parent).manifest
        rewritten = json.loads(json.dumps(manifest_to_json(manifest)))
        assert rewritten == {key: value for key, value in stored.items() if key not in ("format", "version", "xxh3")}
        kinds.add(manifest.kind)
    assert kinds == {"checkpoint", "base", "delta", "snapshot"}


def test_a_released_log_gives_typed_entries(released):
    path = locate(released / "server/log-000001")
    entries = [log_entry_from_json(record.entry, path) for record in read_log(path)]
    assert {entry.origin.writer for entry in entries if isinstance(entry, RowsEntry)} == {"client"}


def test_a_checkpoint_that_is_older_than_some_options_and_fields_resumes_and_predicts(released):
    def make_older(content):
        for option in ("use_cvm", "dropout", "list_separator", "stat_vars", "precision", "weight", "dump_sampling"):
            del content["model"]["options"][option]
        for field in ("weight", "bucketized", "list_separator"):
            del content["model"]["schema"][field]
        for field in ("best", "keys_found"):
            del content["state"][field]

    row = {"user": [3], "item": ["i1"], "price": [0.5]}
    before = psgpu.load(released / "stopped").predict(row)
    edit_manifest(released / "stopped/checkpoint/000002", make_older)
    assert psgpu.load(released / "stopped").predict(row) == before

    data = {"train": released / "clicks.csv", "eval": released / "clicks.csv"}
    train_here(**data, dump_fields="label,prediction", dump_file_num=1, resume=True, output=released / "stopped")
    assert_same_model(released / "stopped", released / "finished")


def test_a_field_that_a_later_release_added_is_passed_over(released):
    def make_newer(content):
        content["note"] = "new"
        content["tables"][0]["segments"] = 3
        content["model"]["options"]["colour"] = "red"

    directory = released / "finished/checkpoint/000004"
    before = open_checkpoint(directory).manifest.tables
    edit_manifest(directory, make_newer)
    assert open_checkpoint(directory).manifest.tables == before
    assert len(psgpu.load(directory).predict({"user": [3], "item": ["i1"], "price": [0.5]})) == 1


def test_a_field_of_the_wrong_type_is_named(released):
    directory = released / "server/000001"
    edit_manifest(directory, lambda content: content["tables"][0].update(seed="seven"))
    with pytest.raises(InputError, match=r"manifest.json: damaged: .*tables\[0\].seed"):
        open_checkpoint(directory)


def test_a_newer_log_is_refused_by_its_version(tmp_path):
    (tmp_path / "log").write_bytes(b"psgpu-log 12\n")
    with pytest.raises(InputError, match="log: format version 12; .* Upgrade it"):
        list(read_log(locate(tmp_path / "log")))


def test_a_record_takes_each_upgrade_from_its_own_version_on():
    def rename(content):
        return {"kilobytes": content["size"]}

    def to_bytes(content):
        return {"bytes": 1024 * content["kilobytes"]}

    third = StoredFormat(upgrades=(rename, to_bytes))
    for version, content in ((1, {"size": 2}), (2, {"kilobytes": 2}), (3, {"bytes": 2048})):
        assert third.upgrade(content, third.check(version, "file")) == {"bytes": 2048}
    with pytest.raises(InputError, match="file: format version 4; this psgpu reads up to version 3"):
        third.check(4, "file")
    for version in (0, "1", None, True):
        with pytest.raises(InputError, match="file: damaged"):
            third.check(version, "file")
