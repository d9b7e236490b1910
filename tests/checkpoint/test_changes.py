"""Checkpoints that add the changes to an earlier one's files."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import psgpu
from psgpu import Client, Tables
from psgpu.checkpoint.manifest import open_checkpoint
from tests.running import refusal, run, saved_history, saved_lines, serving

pytestmark = pytest.mark.xdist_group("changes")

KEYS = np.arange(20_000)


@pytest.fixture(scope="module")
def servers(fleet_desc):
    with serving(2, fleet_desc=fleet_desc) as addresses:
        yield addresses


def push(servers, keys, show=20):
    with Client(servers) as client:
        client.push(keys, np.random.default_rng(len(keys)).normal(size=(len(keys), 9)), show=show)


def save(servers, directory):
    with Tables(servers) as tables:
        return tables.save(directory)


def changes_in(checkpoint):
    changes = open_checkpoint(checkpoint).manifest.tables[0].changes
    return len(changes[0]) if changes else 0


def own_bytes(checkpoint):
    return sum(path.stat().st_size for path in Path(checkpoint).iterdir() if path.stat().st_nlink == 1)


def test_changes_are_small_whole_by_themselves_and_read_like_all_rows(servers, tmp_path):
    push(servers, KEYS)
    push(servers, -1 - KEYS[:300], show=1)  # the shrink deletes these
    first = save(servers, tmp_path / "saved")
    first_bytes = own_bytes(first)
    push(servers, KEYS[::100])
    with Tables(servers) as tables:
        assert tables.shrink() == {0: 300}
        tables.publish_base(tmp_path / "published")
        tables.age()
        second = tables.save(tmp_path / "saved")
    assert own_bytes(second) < 0.05 * first_bytes
    push(servers, np.append(KEYS[::150], -1))
    third = save(servers, tmp_path / "saved")
    whole = save(servers, tmp_path / "elsewhere")
    assert [changes_in(checkpoint) for checkpoint in (first, second, third, whole)] == [0, 1, 2, 0]
    assert json.loads(Path(third, "manifest.json").read_text())["version"] == 2

    shutil.rmtree(first)
    shutil.rmtree(second)
    assert (saved_lines(third), saved_history(third)) == (saved_lines(whole), saved_history(whole))
    assert f"a sound checkpoint of {len(saved_lines(whole)):,} keys" in run("table", "verify", third).stdout
    run("table", "export", third, to="parquet", output=tmp_path / "rows.parquet")
    assert sorted(pyarrow.parquet.read_table(tmp_path / "rows.parquet")["key"].to_pylist()) == sorted(
        saved_lines(whole)
    )
    with serving(3, load=third) as others:
        resharded = save(others, tmp_path / "saved")
    assert changes_in(resharded) == 0 and saved_history(resharded) == saved_history(whole)

    path = Path(third, "table-0-shard-1-removed-1.arrow")
    path.write_bytes(path.read_bytes()[:-9] + bytes([1] * 9))
    assert f"{path}: damaged" in refusal("table", "inspect", third)


def test_all_rows_are_written_anew_after_many_changes(servers, tmp_path):
    push(servers, KEYS)
    counts = []
    for changed in (0, 4000, 4000, 4000, *[1] * 33):
        push(servers, KEYS[:changed])
        counts.append(changes_in(save(servers, tmp_path)))
    assert counts == [0, 1, 2, 0, *range(1, 33), 0]


@pytest.mark.parametrize("damage", ["removed", "overwritten", "manifest"])
def test_a_damaged_checkpoint_is_not_built_on(servers, tmp_path, damage):
    push(servers, KEYS)
    first = save(servers, tmp_path)
    expected = saved_lines(first)
    path = Path(first, "manifest.json" if damage == "manifest" else "table-0-shard-0.arrow")
    if damage == "removed":
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size))
        os.utime(path, (0, path.stat().st_mtime + 1))  # the file system's clock is coarse
    assert saved_lines(save(servers, tmp_path)) == expected


def test_a_server_builds_on_the_checkpoint_that_it_equals_after_a_restart(fleet_desc, tmp_path):
    @contextlib.contextmanager
    def restarted():
        with psgpu.serve(fleet_desc, data_dir=tmp_path / "data", cache_memory="50K") as address:
            yield address

    with restarted() as address:
        push(address, KEYS)
        save(address, tmp_path / "saved")
    with restarted() as address:
        push(address, KEYS[:10])
        assert changes_in(save(address, tmp_path / "saved")) == 1
        push(address, KEYS[:10])
    with restarted() as address:
        last = save(address, tmp_path / "saved")
    assert changes_in(last) == 0 and saved_lines(last)[0][1] == 60
