"""Files that change after they were found: while a job reads them, between its epochs, and before it resumes."""

import gzip
import os
import shutil
from dataclasses import replace

import pytest

from psgpu import InputError
from psgpu.checkpoint.records import DataFileRecord
from psgpu.data.fingerprints import LOCAL_PIECES, REMOTE_PIECES, read_fingerprint
from psgpu.data.reader import units
from psgpu.dump.dump_reader import Dump
from psgpu.system.storage import locate
from tests.checkpoint.test_records import edit_manifest
from tests.data.test_reader import (
    PAIRS,
    TABLE,
    TIMEOUT,
    as_csv,
    as_pairs,
    as_parquet,
    drain,
    keys_in,
    save,
    start,
)
from tests.running import MODELS, train_here

KEYS = list(range(1000, 1200))
OTHER_KEYS = list(range(1200, 1400))  # as text they have the same size
WRITERS = {
    "plain": as_csv,
    "gzip": lambda keys: gzip.compress(as_csv(keys), compresslevel=0),
    "parquet": as_parquet,
}


def an_hour_later(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 3600 * 10**9))


def rewritten(path, other):
    path.write_bytes(other)
    an_hour_later(path)  # the clock may not have ticked


def replaced_with_the_same_time(path, other):
    path.with_name(".new").write_bytes(other)
    shutil.copystat(path, path.with_name(".new"))
    path.with_name(".new").replace(path)


CHANGES = {
    "rewritten": (rewritten, "other content of the same size"),
    "replaced": (replaced_with_the_same_time, "other content of the same size"),
    "cut": (lambda path, other: os.truncate(path, 100), "it has 100 bytes"),
    "grown": (lambda path, other: path.write_bytes(path.read_bytes() + b"\n"), "bytes, and had"),
    "removed": (lambda path, other: path.unlink(), "it is gone"),
}


def found(directory, content):
    """The file is an hour old, as data usually is."""
    save(directory, content)
    os.utime(directory / "f0", ns=(0, (directory / "f0").stat().st_mtime_ns - 3600 * 10**9))
    (file,) = save(directory)
    return file


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", WRITERS)
def test_no_sample_of_a_changed_file_is_used(tmp_path, kind, change):
    write = WRITERS[kind]
    files = [found(tmp_path, write(KEYS))]
    act, message = CHANGES[change]
    act(tmp_path / "f0", write(KEYS).replace(b"-cpp", b"-xyz") if kind == "parquet" else write(OTHER_KEYS))
    blocks = drain(start(files, units(files, TABLE, 1), TABLE, threads=1))
    assert keys_in(blocks) == []
    assert isinstance(blocks[0].fault, InputError)
    assert "f0: changed after the start" in str(blocks[0].fault) and message in str(blocks[0].fault)


def test_a_file_that_is_rewritten_while_it_is_open_ends_the_reading(tmp_path):
    keys = [1] * 1_000_000  # several blocks
    files = [replace(found(tmp_path, as_pairs(keys)), encoding="utf-8")]
    reader = start(files, units(files, PAIRS, 1), PAIRS, threads=1, ahead=0)
    first = reader.next(TIMEOUT)
    with open(tmp_path / "f0", "r+b") as file:
        file.write(as_pairs([2]))
    an_hour_later(tmp_path / "f0")
    blocks = [first, *drain(reader)]
    assert len(keys_in(blocks)) < len(keys)
    assert "f0: changed after the start" in str(blocks[-1].fault)


@pytest.mark.parametrize(("rows", "warnings"), [(100, 0), (200_000, 1)])
def test_a_touched_file_is_read_and_named_once_if_it_is_too_large_to_be_sure(tmp_path, caplog, rows, warnings):
    files = [found(tmp_path, as_pairs(range(1, rows + 1)))]
    (tmp_path / "f0").touch()
    assert len(keys_in(drain(start(files, units(files, PAIRS, 2), PAIRS, threads=2)))) == rows
    assert caplog.text.count("f0 was modified after the start") == warnings


def test_a_dump_that_changes_between_two_readings_is_refused(tmp_path):
    (tmp_path / "part").write_text("a\t\tlabel:1:0\n")
    dump = Dump(tmp_path)
    assert len(list(dump.blocks())) == 1
    rewritten(tmp_path / "part", b"a\t\tlabel:1:1\n")
    with pytest.raises(InputError, match="part: changed after the start"):
        list(dump.blocks())


_REWRITING_MODEL = """
import pathlib, runpy

class Rewrites(runpy.run_path({models!r})["Smooth"]):
    def pause(self):
        path = pathlib.Path(self.gate)
        path.write_text(path.read_text().replace("7", "8"))
"""


def job_that_rewrites_its_data(tmp_path, text):
    """It does so in its first step, when its one pass has been read."""
    (tmp_path / "clicks").write_text(text)
    (tmp_path / "model.py").write_text(_REWRITING_MODEL.format(models=str(MODELS)))
    return {
        "train": tmp_path / "clicks",
        "model": f"{tmp_path}/model.py:Rewrites",
        "model_arg": {"pause_at": 1, "gate": str(tmp_path / "clicks")},
        "epochs": 2,
        "prefetch": False,
        "output": tmp_path / "out",
    }


def test_a_table_that_changes_between_epochs_stops_the_job(tmp_path):
    with pytest.raises(InputError, match="clicks: changed after the start"):
        train_here(**job_that_rewrites_its_data(tmp_path, "label,item\n" + "0,i7\n1,i6\n" * 20))


def test_lines_that_change_between_epochs_are_named(tmp_path, caplog):
    train_here(**job_that_rewrites_its_data(tmp_path, "label:0 item:7\nlabel:1 item:6\n" * 20))
    assert f"so epoch 2 reads other samples: {tmp_path}/clicks" in caplog.text


def test_a_job_resumes_on_a_copy_of_its_data_also_from_another_kind_of_storage(tmp_path, caplog):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/small").write_text("label:0 item:7\n")
    large = tmp_path / "data/large"
    large.write_text("".join(f"label:{i % 2} item:{i % 9 + 1}{' ' * 1000}\n" for i in range(2000)))
    job = {"model": "lr", "resume": True, "output": tmp_path / "out"}
    train_here(**job, train=tmp_path / "data")
    train_here(**job, train=shutil.copytree(tmp_path / "data", tmp_path / "with-times"))
    assert "--resume" not in caplog.text

    def as_if_it_had_been_remote(content):
        stored = DataFileRecord(*content["state"]["data"]["train"][0])
        assert stored.fingerprint == read_fingerprint(locate(large), stored.size, LOCAL_PIECES)
        content["state"]["data"]["train"][0][2] = read_fingerprint(locate(large), stored.size, REMOTE_PIECES)

    edit_manifest(tmp_path / "out/checkpoint/000001", as_if_it_had_been_remote)
    for path in (tmp_path / "data").iterdir():
        an_hour_later(path)
    train_here(**job, train=tmp_path / "data")
    assert "--resume: modified after the checkpoint: large. " in caplog.text
    large.write_text(large.read_text().replace("item:9", "item:8"))
    with pytest.raises(InputError, match="large is changed"):
        train_here(**job, train=tmp_path / "data")
