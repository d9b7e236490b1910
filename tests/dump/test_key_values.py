"""The files in dump-values/ that give the values of a dump's keys."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.checkpoint.files.checked_json import write_json
from psgpu.data.paths import find_files
from psgpu.dump.key_values import read_key_values
from psgpu.errors import InputError
from psgpu.system.storage import locate
from tests.analysis.dumps import write_values

CITIES = {"city": {0: "(missing)", 7: "Köln", 2**64 - 1: "Oslo"}}


def make_dump(output, *records, phase="eval"):
    folder = output / "dump" / phase
    folder.mkdir(parents=True)
    (folder / "part-000-00000").write_text("a\t\tcity:1:7\n")
    for number, values in enumerate(records):
        write_values(output, values, number)
    return folder


@pytest.fixture
def dump(tmp_path):
    return make_dump(tmp_path, {"city": {7: "Köln"}}, {"city": {2**64 - 1: "Oslo"}})


@pytest.mark.parametrize("path", ["eval", "eval/", "eval/part-000-00000", "eval/part-*", "*/part-*", "**", "."])
def test_every_way_to_name_a_dump_finds_its_values(dump, path, monkeypatch):
    monkeypatch.chdir(dump.parent)
    assert read_key_values([path]) == CITIES
    assert read_key_values(f"{dump.parent}/{path}") == CITIES


def test_a_link_to_a_dump_finds_its_values(dump, tmp_path):
    (tmp_path / "latest").symlink_to(dump)
    assert read_key_values(tmp_path / "latest") == CITIES


def test_a_bare_file_name_finds_the_values_in_the_current_directory(dump, monkeypatch):
    monkeypatch.chdir(dump)
    assert read_key_values(["part-000-00000"]) == CITIES


def test_a_dump_without_values_has_none_and_takes_none_from_its_neighbour(dump):
    assert read_key_values(make_dump(dump.parents[1], phase="train")) == {}


def test_the_values_are_no_part_of_the_dump(dump):
    assert [file.name for file in find_files([str(dump)])] == ["part-000-00000"]
    assert list(dump.glob("*")) == [dump / "part-000-00000"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), st.dictionaries(st.integers(1, 2**64 - 1), st.text())))
def test_any_texts_come_back(tmp_path_factory, values):
    folder = make_dump(tmp_path_factory.mktemp("dump"), values)
    assert read_key_values(folder) == {field: {0: "(missing)", **texts} for field, texts in values.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "damaged or unreadable"),
        (lambda text: "", "damaged or unreadable"),
        (lambda text: "[]", "not a file of a dump's values"),
        (lambda text: text.replace("Oslo", "Olso"), "damaged: its checksum"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "format version 2; .* Upgrade it"),
    ],
)
def test_a_damaged_or_newer_file_is_named(dump, damage, message):
    file = dump.parents[1] / "dump-values/eval/values-00001.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(InputError, match=f"{file}: {message}.* Without this file"):
        read_key_values(dump)


@pytest.mark.parametrize("fields", [None, {"city": []}, {"city": {"x": "Oslo"}}, {"city": {"7": 7}}])
def test_a_file_of_another_shape_is_named(dump, fields):
    write_json(
        locate(str(dump.parents[1] / "dump-values/eval/values-00001.json")), "psgpu-key-values", 1, {"fields": fields}
    )
    with pytest.raises(InputError, match="its fields are not texts by key"):
        read_key_values(dump)
