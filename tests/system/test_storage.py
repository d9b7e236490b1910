"""Requests to a store that fails, and what a failed write leaves."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from psgpu import InputError, JobError
from psgpu.system.storage import Remote, StoreError, locate, store_timeout, uploads
from tests.faulty_s3 import faulty_s3
from tests.running import wait_until

MIB = 1 << 20
CONTENT = random.Random(0).randbytes(300_000)
LARGE = CONTENT * 80  # three parts of an upload


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        running.objects["d/file"] = CONTENT
        yield running


@pytest.fixture(params=["kept", "sent as it is written"])
def any_upload(request, monkeypatch):
    if request.param != "kept":
        monkeypatch.setattr(uploads, "KEPT_BYTES", MIB)


def write(path, data):
    with path.create() as file:
        for start in range(0, len(data), 700_000):
            file.write(data[start : start + 700_000])


OPERATIONS = {
    "status": lambda root: (root / "d/file").status().size,
    "names": lambda root: (root / "d").names(),
    "files": lambda root: root.files(),
    "read": lambda root: (root / "d/file").read(),
    "create": lambda root: write(root / "new", CONTENT),
    "replace": lambda root: (root / "d/file").replace(b"other"),
    "copy": lambda root: (root / "d/file").share_as(root / "copy"),
    "make directory": lambda root: (root / "e").make_directory(),
    "remove file": lambda root: (root / "d/file").remove(),
    "remove directory": lambda root: (root / "d").remove(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_in_any_request_changes_no_result(store, name):
    def outcome():
        store.objects = {"d/file": CONTENT}
        result = OPERATIONS[name](store.root)
        return result, {key: store.objects[key] for key in store.files()}

    expected = outcome()
    for number in range(len(store.requests)):
        for fault in ("busy", "cut", "unconfirmed"):
            store.fail(fault, after=number, times=2)
            assert outcome() == expected, (number, fault)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_lasting_outage_is_named_and_is_no_error_that_readers_take_for_damage(store, name):
    store.fail("busy")
    with store_timeout(0.1), pytest.raises(JobError, match="kept failing.* 0.1 s .*(503|SLOW_DOWN)") as caught:
        OPERATIONS[name](store.root)
    assert str(caught.value).startswith(str(store.root))
    assert not isinstance(caught.value, OSError | ValueError)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("fault", ["denied", "expired"])
def test_a_refusal_is_not_tried_again(store, name, fault):
    store.fail(fault)
    with pytest.raises(OSError, match="ACCESS_DENIED|status 400"):
        OPERATIONS[name](store.root)
    assert len(store.requests) == (2 if name == "make directory" else 1)  # pyarrow asks twice for the bucket


def test_a_missing_bucket_or_file_and_an_impossible_name_are_told_at_once(store):
    with pytest.raises(FileNotFoundError):
        (store.root / "absent").read()
    with pytest.raises(OSError, match="Empty path component"):
        (store.root / "d//file").status()
    store.fail("no bucket")
    with pytest.raises(OSError, match="NO_SUCH_BUCKET"):
        (store.root / "new").replace(b"x")


@pytest.mark.parametrize("content", [b"x", CONTENT], ids=len)
def test_a_file_that_is_removed_between_two_requests_is_not_found(store, content):
    def remove(request):
        if request.action == "get":
            store.objects.clear()

    store.objects["d/file"] = content
    store.fault = remove
    with pytest.raises(FileNotFoundError):
        (store.root / "d/file").read()


def test_a_silent_store_is_asked_again_and_then_given_up(store):
    with store_timeout(3):
        store.fail("silent", times=1)
        assert (store.root / "d/file").kind == "file"
    store.fail("silent")
    with store_timeout(1), pytest.raises(StoreError, match="Timeout was reached"):
        (store.root / "d/file").status()


def test_cleaning_up_after_an_outage_does_not_wait_for_it_again(store):
    store.fail("busy")
    with store_timeout(0.1), pytest.raises(StoreError):
        (store.root / "new").replace(b"x")
    store.requests.clear()
    with pytest.raises(StoreError):
        (store.root / "new").remove()
    assert len(store.requests) == 1


def test_cleaning_up_after_ctrl_c_does_not_wait_for_the_outage(store):
    def fail_and_interrupt(request):
        if len(store.requests) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return "busy"

    store.fault = fail_and_interrupt
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a shell may have tests ignore SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            (store.root / "new").replace(b"x")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with store_timeout(5), pytest.raises(StoreError, match="Ctrl-C came while the store failed: .*503"):
        (store.root / "new").remove()


def test_a_thread_stops_waiting_when_its_job_ends(store):
    store.fail("busy")
    with ThreadPoolExecutor(1) as pool:
        with store_timeout(100):
            waiting = pool.submit((store.root / "d/file").status)
            wait_until(lambda: store.requests)
        with pytest.raises(StoreError, match="the job ended"):
            waiting.result()
        with pytest.raises(StoreError, match="the job ended"):  # its next request too
            pool.submit((store.root / "d/file").status).result()


def test_whoever_gives_up_before_the_request_does_names_the_outage(store):
    def wait_in_vain():
        with ThreadPoolExecutor(1) as pool, store_timeout(100):
            pool.submit((store.root / "d/file").status)
            wait_until(lambda: len(store.requests) > 1)
            raise JobError("no data came")

    store.fail("busy")
    with pytest.raises(JobError, match="^no data came. Meanwhile the store kept failing: .*d/file: .*503"):
        wait_in_vain()


def test_an_outage_that_is_over_is_blamed_for_nothing(store):
    store.fail("busy", times=1)
    with pytest.raises(JobError, match="^another cause$"), store_timeout(100):
        (store.root / "d/file").status()
        raise JobError("another cause")


def test_a_file_is_read_on_from_where_the_store_failed(store):
    with (store.root / "d/file").open() as file:
        first = file.read(100_000)
        store.fail("cut", action="get", times=3)
        assert first + file.read() == CONTENT
    assert store.count("get") < 10


@pytest.mark.parametrize("tail_bytes", [4, 100_000])  # the refusal's own text is longer than the first
def test_a_refusal_in_the_middle_of_a_file_is_no_damage(store, tail_bytes):
    with (store.root / "d/file").open() as file:
        file.seek(-tail_bytes, os.SEEK_END)
        store.fail("denied")
        with pytest.raises(StoreError, match="d/file: the store refused to read on: .*ACCESS_DENIED"):
            file.read()


@pytest.mark.parametrize("action", ["begin", "part", "complete"])
def test_a_large_upload_outlasts_an_outage(store, any_upload, action):
    store.fail("busy", action=action, after=action == "part", times=5)
    write(store.root / "new", LARGE)
    assert store.objects["new"] == LARGE


@pytest.mark.parametrize("action", ["begin", "part", "complete"])
def test_a_large_upload_that_fails_leaves_nothing(store, any_upload, action):
    store.fail("broken", action=action, after=action == "part")
    with store_timeout(0.1), pytest.raises(StoreError, match="new: the store kept failing.*INTERNAL_FAILURE"):
        write(store.root / "new", LARGE)
    store.recover()
    gc.collect()
    assert store.files() == ["d/file"]


@pytest.mark.parametrize("content", [b"", CONTENT, LARGE], ids=len)
def test_a_writer_that_fails_leaves_the_earlier_file(store, any_upload, content):
    with contextlib.suppress(KeyboardInterrupt), (store.root / "d/file").create() as file:
        file.write(content[1:])
        raise KeyboardInterrupt
    del file
    gc.collect()
    assert store.objects == {"d/file": CONTENT}


def test_an_upload_does_without_a_temporary_directory(store, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    write(store.root / "new", CONTENT * 5)
    assert store.objects["new"] == CONTENT * 5


def test_a_writer_waits_for_a_slow_store(store, monkeypatch):
    monkeypatch.setattr(uploads, "KEPT_BYTES", MIB)
    written = 0
    confirmed = 0
    lead = []
    link = threading.Lock()

    def slowly(request):
        nonlocal confirmed
        if request.action == "part":
            with link:
                store.closing.wait(0.05)
                lead.append(written - confirmed)
                confirmed += len(request.content)

    store.fault = slowly
    with (store.root / "new").create() as file:
        while written < 150 * MIB:
            written += file.write(bytes(MIB))
    assert len(store.objects["new"]) == written and max(lead) <= 80 * MIB


_UNFINISHED_AT_EXIT = """
import sys
from psgpu.system.storage import locate, uploads
uploads.KEPT_BYTES = 1000
creation = locate(sys.argv[1]).create()
creation.__enter__().write(bytes(11 << 20))
"""


def test_a_file_that_is_open_at_exit_does_not_appear(store):
    done = subprocess.run([sys.executable, "-c", _UNFINISHED_AT_EXIT, str(store.root / "new")], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert store.count("begin") == 1 and store.files() == ["d/file"]


def test_a_short_outage_prints_nothing(store, monkeypatch):
    monkeypatch.delenv("ARROW_S3_LOG_LEVEL", raising=False)
    store.fail("busy", action="put", times=1)
    code = f"from psgpu.system.storage import locate; locate('{store.root}/new').make_directory()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("method", ["create", "create_whole"])
def test_a_local_writer_that_fails_leaves_nothing(tmp_path, method):
    with contextlib.suppress(KeyboardInterrupt), getattr(locate(tmp_path / "new"), method)() as file:
        file.write(CONTENT)
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


def test_a_local_replacement_that_fails_leaves_nothing(tmp_path):
    (tmp_path / "directory/inner").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        locate(tmp_path / "directory").replace(b"x")
    assert os.listdir(tmp_path) == ["directory"]


@pytest.mark.parametrize(
    ("path", "query"), [("s3://b/day=0?/hour=1", ""), ("s3://b/part-?.csv", "?region=x"), ("s3://b/a", "?a=1&b=2")]
)
def test_a_question_mark_is_a_wildcard_unless_options_follow(path, query):
    assert locate(path + query) == Remote(path, query)


@pytest.mark.parametrize("uri", ["s3://", "s3:///", "s3://?region=x"])
def test_a_uri_without_a_bucket_is_refused(uri):
    with pytest.raises(InputError, match="names no bucket"):
        locate(uri)
