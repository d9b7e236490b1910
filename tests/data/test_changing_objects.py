"""Objects in a remote store that change after they were found."""

from dataclasses import replace

import pytest

from psgpu.data.paths import find_files
from psgpu.data.reader import units
from tests.data.test_reader import PAIRS, as_pairs, drain, keys_in, start
from tests.faulty_s3 import faulty_s3

KEYS = list(range(1000, 1200))


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        running.objects["data/part"] = as_pairs(KEYS)
        yield running


def found_an_hour_before_its_present_time(store):
    (file,) = find_files([str(store.root / "data")])
    return replace(file, modified=file.modified - 3600 * 10**9)


def read(file):
    return drain(start([file], units([file], PAIRS, 1), PAIRS, threads=1))


def test_an_object_that_is_replaced_at_the_same_size_is_named(store):
    file = found_an_hour_before_its_present_time(store)
    store.objects["data/part"] = as_pairs(KEYS[::-1])
    (block,) = read(file)
    assert "data/part: changed after the start: it has other content" in str(block.fault)


def test_an_object_that_is_removed_is_named(store):
    file = found_an_hour_before_its_present_time(store)
    del store.objects["data/part"]
    (block,) = read(file)
    assert "data/part: changed after the start: it is gone" in str(block.fault)


def test_an_object_that_is_uploaded_again_is_read(store, caplog):
    assert keys_in(read(found_an_hour_before_its_present_time(store))) == KEYS
    assert not caplog.text


def test_the_finer_time_of_a_listing_is_no_change(store, caplog):
    store.objects["data/part"] = as_pairs(KEYS * 100)
    (file,) = find_files([str(store.root / "data")])
    assert keys_in(read(file)) == KEYS * 100
    assert not caplog.text
