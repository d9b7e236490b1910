"""Writers of one directory in an object store."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from psgpu import InputError, JobError, Tables
from psgpu.checkpoint.copies import shrink_checkpoint
from psgpu.checkpoint.manifest import numbered, open_checkpoint
from psgpu.system.locks.directory_lock import LOCK_NAME, lock_directory
from psgpu.system.locks.holder import Holder
from tests.faulty_s3 import faulty_s3
from tests.server.test_one_writer import address_of_server


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        yield running


@pytest.fixture
def bucket(store):
    return store.root


def test_two_publishers_take_turns_and_leave_no_record(bucket):
    def publish(address):
        with Tables(address) as tables:
            return [tables.publish_base(str(bucket / "models")) for _ in range(3)]

    with address_of_server(500) as first, address_of_server(900) as second, ThreadPoolExecutor(2) as pool:
        list(pool.map(publish, [first, second]))
    assert sorted((bucket / "models").names()) == [f"{number:06d}" for number in range(1, 7)]
    for number in range(1, 7):
        open_checkpoint(numbered(bucket / "models", number)).verify()


def test_a_live_holder_is_named_and_a_dead_one_replaced(bucket):
    (bucket / f"out/{LOCK_NAME}-dead").replace(Holder(lease_seconds=0.2).new_record())
    refused = pytest.raises(InputError, match=f"out is in use by a job .process {os.getpid()} on")
    with lock_directory(bucket / "out", "a job", lease_seconds=6), refused:
        lock_directory(bucket / "out", "a rival")
    assert (bucket / "out").names() == []


def test_a_publisher_whose_record_was_taken_commits_nothing(store):
    def take_over(request):
        """While the rows are uploaded, for over half of the lease. A renewal under way may bring the record back."""
        if request.key.endswith("shard-0.arrow") and request.action in ("put", "complete"):
            store.objects[f"models/{LOCK_NAME}-next"] = Holder().new_record()
            for _ in range(20):
                for key in list(store.objects):
                    if LOCK_NAME in key and not key.endswith("next"):
                        store.objects.pop(key, None)
                time.sleep(0.1)

    store.fault = take_over
    with address_of_server(10) as address, Tables(address, timeout=9) as tables:
        with pytest.raises(JobError, match="models: this process has lost its lock"):
            tables.publish_base(str(store.root / "models"))
        assert "models/000001/manifest.json" not in store.objects


def test_tables_wait_for_a_failing_store_only_until_their_timeout(store):
    store.fail("busy")
    refused = pytest.raises(JobError, match="timeout of 2 s")
    with address_of_server() as address, Tables(address, timeout=2) as tables, refused:
        tables.save(str(store.root / "saved"))


def test_a_commands_output_is_locked_beside_it(bucket, tmp_path):
    with address_of_server(10) as address, Tables(address) as tables:
        stored = open_checkpoint(tables.save(tmp_path))
    shrink_checkpoint(stored, stored.descriptor(), bucket / "shrunk")
    assert bucket.names() == ["shrunk"]
