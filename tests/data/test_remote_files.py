"""Finding and reading data on an object store."""

import gzip
import io
import os
import threading
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from psgpu import InputError
from psgpu.data.formats.tables.binary_tables import read_binary
from psgpu.data.paths import find_files
from psgpu.system.storage import StoreError, locate, store_timeout
from tests.data.reading import parquet, read_paths
from tests.faulty_s3 import faulty_s3
from tests.running import wait_until

TREE = [
    "a.csv",
    "d/b.csv",
    "d/e/c.csv",
    "d/e/f/c.csv",
    "d/t.txt",
    "d/_tmp/g.csv",
    "d/.i.csv",
    "day=1/h=0/p",
    "dd/k.csv",
]


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        yield running


def names_found(path):
    try:
        return [file.name for file in find_files([path])]
    except InputError as error:
        return str(error).removeprefix(path)


def test_a_path_names_the_same_files_as_on_disk(store, tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
        store.objects[name] = b"x"
    store.objects |= {"d/e/": b"", "d/e/f": b"", "empty/": b""}  # two ways to mark a directory
    (tmp_path / "empty").mkdir()
    globs = (
        "** **/* **/*.csv d/** d/**/*.csv d/**/c.csv **/e/** **/**/c.csv */*/c.csv d*/ */_tmp/* d/.* day=?/h=0 **/no"
    )
    for pattern in ["", "d", "d/b.csv", "empty", "absent", "d/b.csv/*", *globs.split()]:
        assert names_found(f"{store.root}/{pattern}") == names_found(f"{tmp_path}/{pattern}"), pattern
    assert names_found(f"{store.root}/d/**/*.csv") == ["b.csv", "e/c.csv", "e/f/c.csv"]


def test_an_object_that_cannot_be_named_gets_a_warning(store, caplog):
    store.objects = dict.fromkeys(["t/d", "t/d/a", "t//b"], b"x")
    assert names_found(f"{store.root}/t") == ["d/a"]
    assert "t/d is passed over" in caplog.text and "t//b is passed over" in caplog.text


@pytest.mark.parametrize("pattern", ["day", "day/**/*.csv"])
def test_a_file_costs_only_the_requests_that_describe_it(store, pattern):
    store.objects = {f"day/hour={hour}/part-{part}.csv": b"x" * part for hour in range(10) for part in (1, 2, 3)}
    store.objects["day/large.csv"] = bytes(200_000)
    files = find_files([f"{store.root}/{pattern}"])
    assert [file.size for file in files] == [1, 2, 3] * 10 + [200_000]
    for key in store.objects:
        expected = ["head", "get", "get"] if "large" in key else ["head", "get"]
        assert [request.action for request in store.requests if request.key == key] == expected
    assert store.count("list") < 8
    assert files[0].modified == locate(files[0].path).status().modified > 0


def test_a_small_file_is_not_fetched_again_until_it_is_searched_for_again(store):
    for content in (b"old", b"new"):
        store.objects = {"day/small": content, "day/large": bytes(100_000)}
        large, small = find_files([f"{store.root}/day"])
        store.fail("denied")
        with small.open() as stream:
            assert stream.read() == content
        with pytest.raises(InputError, match="day/large: .*ACCESS_DENIED"):
            large.open()
        store.recover()


def stored(kind):
    rng = np.random.default_rng(0)
    table = pa.table({"label": rng.integers(0, 2, 6000), "city": [os.urandom(16).hex() for _ in range(6000)]})
    sink = io.BytesIO()
    if kind == "parquet":
        pyarrow.parquet.write_table(table, sink, row_group_size=3000)
    elif kind.startswith("arrow"):
        with (pa.ipc.new_file if kind == "arrow file" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=3000)
    else:
        text = "label,city\n" + "".join(f"{row['label']},{row['city']}\n" for row in table.to_pylist())
        return gzip.compress(text.encode()) if kind == "gzip" else text.encode()
    return sink.getvalue()


@pytest.mark.parametrize("kind", ["parquet", "arrow file", "arrow stream", "gzip", "text"])
def test_an_outage_at_any_request_passes_through_the_readers(store, tmp_path, kind):
    store.objects["data"] = stored(kind)
    path = str(store.root / "data")
    read = partial(read_paths, tmp_path, path, sparse="city")
    expected = read().keys
    requests = len(store.requests)
    store.fail("busy", action="get", after=2, times=2)
    assert read().keys == expected
    for number in range(requests):
        store.fail("busy", after=number)
        with store_timeout(0.001), pytest.raises(StoreError, match="the store kept failing"):
            read()


@pytest.mark.parametrize("content", [b"label,city\n1,a\n0,b\n", parquet(label=[1, 0], city=["a", "b"])], ids=len)
def test_detection_does_not_fetch_small_files_again(store, tmp_path, content):
    store.objects = {f"day/part-{number}": content for number in range(20)}
    assert len(read_paths(tmp_path, str(store.root / "day")).samples) == 40
    assert [request.action for request in store.requests if request.key == "day/part-7"].count("head") == 1


def test_a_search_that_has_failed_leaves_no_thread_to_wait_for_the_store(store):
    def refuse_one_while_the_other_fails(request):
        if request.key != "forbidden":
            return "busy"
        wait_until(lambda: any(earlier.key == "failing" for earlier in store.requests))
        return "denied"

    store.fault = refuse_one_while_the_other_fails
    earlier_threads = set(threading.enumerate())
    with pytest.raises(InputError, match="ACCESS_DENIED"):
        find_files([str(store.root / "forbidden"), str(store.root / "failing")])
    wait_until(lambda: all(thread.daemon for thread in set(threading.enumerate()) - earlier_threads), seconds=30)


def test_a_refusal_to_open_a_parquet_file_is_no_damage(store):
    store.objects["data"] = stored("parquet")
    [file] = find_files([str(store.root / "data")])
    store.fail("denied")
    with pytest.raises(InputError, match=r"^\S+/data: When reading .*ACCESS_DENIED"):
        next(read_binary(file, 0, None))
