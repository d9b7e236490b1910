"""Finding a checkpoint's manifest, and reading one that is damaged."""

import json
import tarfile

import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.checkpoint.manifest import begin, commit, open_checkpoint
from psgpu.checkpoint.records import Manifest, manifest_to_json
from psgpu.system.storage import locate
from tests.checkpoint.inputs import mutated
from tests.running import ROOT


def released_manifests():
    """The first release's manifests, of every kind."""
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        return [archive.extractfile(member).read() for member in archive if member.name.endswith("manifest.json")]


MANIFESTS = released_manifests()
manifests = st.integers(0, len(MANIFESTS) - 1).map(MANIFESTS.__getitem__)
json_scalars = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False) | st.text()
json_values = json_scalars | st.lists(json_scalars, max_size=3) | st.dictionaries(st.text(), json_scalars, max_size=2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint") / "manifest.json"


def read(path, data):
    """The manifest as JSON again, or None if it is refused with its file's name."""
    path.write_bytes(data)
    try:
        manifest = open_checkpoint(path.parent).manifest
    except InputError as error:
        assert str(error).startswith(f"{path}: ")
        return None
    return json.loads(json.dumps(manifest_to_json(manifest)))


def assert_agrees(found, stored):
    """What both hold is equal. The reader may pass over unknown fields, and give absent ones their defaults."""
    if isinstance(stored, dict) and isinstance(found, dict):
        for name in stored.keys() & found.keys():
            assert_agrees(found[name], stored[name])
    elif isinstance(stored, list) and isinstance(found, list):
        for found_item, stored_item in zip(found, stored, strict=False):
            assert_agrees(found_item, stored_item)
    else:
        assert found == stored


def places_in(content):
    """Every container in some JSON with each of its keys, but not the job's options, which may be anything."""
    keys = content if isinstance(content, dict) else range(len(content))
    for key in keys:
        yield content, key
        if isinstance(content[key], dict | list) and key != "options":
            yield from places_in(content[key])


def test_the_newest_complete_checkpoint_counts_and_newer_formats_are_refused(tmp_path):
    for name in ("000009", "000010", "000011"):
        (tmp_path / name).mkdir()
    for name in ("000009", "000010"):
        begin(locate(tmp_path / name))
        commit(locate(tmp_path / name), Manifest(tables=(), files=()))
    assert open_checkpoint(tmp_path).directory.name == "000010"
    path = tmp_path / "000010/manifest.json"
    content = json.loads(path.read_text())
    for change, message in (({"version": 99}, "format version 99"), ({"model": {}}, "damaged")):
        path.write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=message):
            open_checkpoint(tmp_path)


@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()))
@example(b"[" * 100_000)
def test_arbitrary_bytes_are_refused(path, data):
    assert read(path, data) is None


@settings(max_examples=200)
@given(manifests, st.data())
def test_a_mutated_manifest_is_refused_unless_it_means_the_same(path, original, data):
    changed = data.draw(mutated(original, [b" ", b"0", b"1", b'"', b",", b"[", b"{", b"null", b"\\ud800"]))
    try:
        means_the_same = json.loads(changed) == json.loads(original)
    except ValueError:
        means_the_same = False
    expected = read(path, original)
    assert expected is not None
    assert read(path, changed) == (expected if means_the_same else None)


@settings(max_examples=200)
@given(manifests, st.data())
def test_any_value_under_a_right_checksum_is_read_as_it_is_or_refused(path, original, data):
    content = json.loads(original)
    del content["xxh3"]
    places = list(places_in(content))
    container, key = places[data.draw(st.sampled_from(range(len(places))))]
    if data.draw(st.booleans()):
        container[key] = data.draw(json_values)
    else:
        del container[key]
    content["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
    found = read(path, json.dumps(content).encode())
    if found is not None:
        assert_agrees(found, content)
        assert [file["size"] for file in found["files"]] == [int(file["size"]) for file in content["files"]]
