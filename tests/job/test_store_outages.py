"""Checkpoints, exports, dumps and whole jobs on storage that fails."""

import os
import signal
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from psgpu import JobError
from psgpu.checkpoint.contents import rows_of, write_checkpoint
from psgpu.checkpoint.copies import atomic_output, export_parquet
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.dump.dump_writer import WholeFiles, parquet_sink, text_sink
from psgpu.system.storage import StoreError, locate, store_timeout
from psgpu.table.sparse_table import Table
from tests.faulty_s3 import faulty_s3
from tests.making import table_text, write_log
from tests.running import SMOOTH_SGD, assert_same_model, refusal, started, train_here, wait_until

DESCRIPTOR = parse_descriptor(table_text(), "the test")
TABLE = DESCRIPTOR.tables[0]


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        yield running


def save(directory):
    table = Table(TABLE, seed=1)
    table.push(np.arange(4000, dtype=np.uint64), np.ones((4000, 3), "f"), np.ones((4000, TABLE.width), "f"))
    return write_checkpoint(directory, DESCRIPTOR, seeds={0: 1}, rows={0: table.batches()})


def test_a_checkpoint_is_never_called_damaged_because_of_an_outage(store):
    save(store.root / "saved")

    def load():
        return sum(len(batch.keys) for batch in rows_of(open_checkpoint(store.root / "saved"), TABLE))

    store.requests.clear()
    assert load() == 4000
    for number in range(len(store.requests)):
        for times in (1, None):  # the store may be back by the time that the checksum would be looked at
            store.fail("busy", after=number, times=times)
            with store_timeout(1e-9), pytest.raises(StoreError):
                load()


def test_a_failed_checkpoint_names_its_first_cause_and_has_no_manifest(store, caplog):
    store.fault = lambda _: "busy" if any(request.key.endswith(".prototxt") for request in store.requests) else None
    with store_timeout(0.1), pytest.raises(StoreError, match=r"^\S+/fleet_desc.prototxt: the store kept failing"):
        save(store.root / "saved")
    assert [key for key in store.files() if key.startswith("saved/")] == ["saved/table-0-shard-0.arrow"]
    assert "saved is unfinished" in caplog.text


def test_an_export_whose_source_fails_leaves_nothing(store):
    checkpoint = save(store.root / "saved")
    store.fault = lambda request: "busy" if request.key.endswith(".arrow") else None
    with store_timeout(0.1), pytest.raises(StoreError), atomic_output(store.root / "rows.parquet") as place:
        export_parquet(checkpoint, place)
    assert "rows.parquet" not in [request.key for request in store.requests if request.action in ("put", "complete")]


def test_a_dump_file_has_its_name_only_once_it_is_whole(tmp_path):
    files = WholeFiles(locate(tmp_path), "000", count=1, worker=0, workers=1, sink=parquet_sink, suffix=".parquet")
    files.write(pa.record_batch({"ins_id": ["a"]}))
    assert list(tmp_path.glob("part-*")) == []
    assert list(files.finish()) == os.listdir(tmp_path) == ["part-000-00000.parquet"]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(("converter", "cause"), [("head -1; exit 3", "status 3"), ("head -1", "Broken pipe")])
def test_a_converter_that_stops_early_leaves_no_dump_file(store, tmp_path, is_remote, converter, cause):
    directory = store.root if is_remote else locate(tmp_path)
    sink = partial(text_sink, converter, 60)
    files = WholeFiles(directory, "000", count=2, worker=0, workers=1, sink=sink, suffix="")
    files.write(b"a line\n")
    with pytest.raises(JobError, match=cause):
        files.write(b"a line\n" * 500_000)
    assert directory.names() == []


@pytest.mark.slow
def test_a_job_on_a_store_that_fails_again_and_again_trains_the_same_model(store, fleet_desc, tmp_path):
    log = write_log(tmp_path, [400, 177], compress=[1])
    options = log.options | SMOOTH_SGD | {"fleet_desc": fleet_desc, "batch_size": 32, "pass_size": 192}
    options |= {"checkpoint_every": 2, "dump_fields": "label", "dump_file_num": 1}
    train_here(**options, output=tmp_path / "local")
    store.objects = {f"data/{path.name}": path.read_bytes() for path in (tmp_path / "data").iterdir()}
    faults = {0: "busy", 11: "reset", 22: "unconfirmed"}
    store.fault = lambda _: faults.get(len(store.requests) % 33)
    train_here(**options | {"train": f"{store.root}/data/part-*"}, output=str(store.root / "out"))
    assert_same_model(store.root / "out", tmp_path / "local")
    dump = b"".join(store.objects[key] for key in store.files() if key.startswith("out/dump/"))
    assert dump == (tmp_path / "local/dump/train/part-000-00000").read_bytes()


def test_a_command_exits_with_1_after_an_outage_and_with_2_at_a_refusal(store, tmp_path):
    options = {"train": store.root / "data", "output": tmp_path / "out", "device": "cpu"}
    store.fail("busy")
    assert "the timeout of 1 s is over" in refusal("train", **options, timeout=1, status=1)
    store.fail("denied")
    assert "ACCESS_DENIED" in refusal("train", **options, status=2)


def test_ctrl_c_does_not_wait_for_the_store(store, tmp_path):
    store.objects = {f"data/{number}": b"label,city\n1,a\n" for number in range(40)}
    store.fail("busy", action="get")
    with started("train", train=store.root / "data", output=tmp_path / "out", device="cpu") as job:
        wait_until(lambda: store.count("get"))
        job.send_signal(signal.SIGINT)
        assert job.wait(timeout=100) == 128 + signal.SIGINT
