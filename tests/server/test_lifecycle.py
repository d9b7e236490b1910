"""Shrinking, ageing and publishing, and the replicas that follow."""

import os
import shutil
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import psgpu
from psgpu import Client, ServiceError, Tables
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server
from tests.client.test_pull_push import push_as_traced
from tests.making import TRACES, read_trace, table_text
from tests.running import address_of, published, refusal, saved_history, saved_lines, serving, started, wait_until

SCORE = (
    "base_threshold: 1 delta_threshold: 1 delete_threshold: 0.5 show_click_decay_rate: 0.5 delete_after_unseen_days: 2"
)
SCORE_OF_A_SHOW = 0.1

# Two of the modes in which Paddle saves.
SAVE_DELTA = 1
SAVE_AND_AGE = 3


@pytest.fixture
def fleet(tmp_path):
    """A descriptor whose thresholds delete and publish rows within a few days."""
    (tmp_path / "fleet").write_text(table_text(score=SCORE))
    return tmp_path / "fleet"


def assert_published_as_paddle(directory, lines):
    columns = pa.ipc.open_stream(f"{directory}/table-0-shard-0.arrow").read_all().to_pydict()
    embed_w = dict(zip(columns["key"], columns["embed_w"], strict=True))
    paddles_embed_w = {int(line.split()[0]): float(line.split()[6]) for line in lines}
    assert embed_w == pytest.approx(paddles_embed_w, rel=2e-5, abs=1e-6)
    assert not {"embed_state", "embedx_state"} & set(columns)


def assert_saved_as_paddle(checkpoint, lines):
    rows = saved_lines(checkpoint)
    history = saved_history(checkpoint)
    assert sorted(rows) == sorted(int(line.split()[0]) for line in lines)
    for line in lines:
        key, *theirs = line.split()
        slot, *counts_and_weights = rows[int(key)]
        delta_score, unseen_days = history[int(key)]
        ours = [slot, unseen_days, delta_score, *counts_and_weights]
        np.testing.assert_allclose(ours[: len(theirs)], np.float64(theirs), rtol=2e-5, atol=1e-6)


def stored_rows(client, keys):
    """The show, click and weights of each of the keys that is stored."""
    rows, found = client.pull(keys, counts=True, found=True)
    return dict(zip(keys[found].tolist(), rows[found].tolist(), strict=True))


@pytest.mark.parametrize("name", TRACES)
def test_paddles_traces_replay_whole(shared, tmp_path, name):
    text, operations = read_trace(shared, name)
    server = Server(ServerConfig(), parse_descriptor(text, name))
    with Client(server.address) as client:
        for number, operation in enumerate(operations):
            if operation["op"] == "push":
                push_as_traced(client, operation)
            with Tables(server.address) as tables:
                if operation["op"] == "shrink":
                    tables.shrink()
                elif operation.get("mode") == SAVE_AND_AGE:
                    tables.age()
                elif operation["op"] == "save":
                    publish = tables.publish_delta if operation["mode"] == SAVE_DELTA else tables.publish_base
                    assert_published_as_paddle(publish(tmp_path / "published"), operation["written"])
                saved = tables.save(tmp_path / str(number))
            assert_saved_as_paddle(saved, operation["table_after"])
    server.stop()


def test_a_base_and_its_deltas_give_the_rows_last_selected_and_replicas_follow(fleet, tmp_path):
    rng = np.random.default_rng(0)
    root = tmp_path / "published"
    keys = np.arange(300)
    expected = {}
    delta_scores = np.zeros(len(keys))
    deletions = 0
    with serving(2, fleet_desc=fleet) as servers, Client(servers) as client:
        with Tables(servers) as tables:
            tables.publish_base(root)
        with serving(3, follow=root) as replicas, Client(replicas) as reader:
            for _ in range(8):
                pushed = rng.choice(keys, 80, replace=False)
                shows = rng.choice([3, 14], 80)
                client.push(pushed, rng.normal(size=(80, 9)), shows)
                delta_scores[pushed] += SCORE_OF_A_SHOW * shows
                with Tables(servers) as tables:
                    deletions += tables.shrink()[0]
                    tables.publish_delta(root)
                rows, stored = client.pull(keys, counts=True, found=True)
                scores = SCORE_OF_A_SHOW * rows[:, 0]
                selected = stored & (scores >= 1) & (delta_scores >= 1)
                delta_scores[selected | ~stored] = 0
                expected = {key: row for key, row in expected.items() if stored[key]}
                expected |= {key: rows[key].tolist() for key in keys[selected].tolist()}
            assert deletions > 100
            assert len(expected) > 3
            assert len(os.listdir(root)) == 9
            padded = {key: row + [0] * (11 - len(row)) for key, row in published(root).items()}  # as a pull pads embedx
            assert padded == expected

            wait_until(lambda: stored_rows(reader, keys) == expected, 20)
            with pytest.raises(ServiceError, match="read-only"):
                reader.push([1], np.ones((1, 9)))
    assert "Pass --read-only" in refusal("serve", load=root / "000001")
    assert "is a delta" in refusal("serve", load=root, read_only=True)


def test_a_gap_or_a_damaged_delta_leaves_the_last_good_state(fleet, tmp_path):
    source = tmp_path / "source"
    root = tmp_path / "published"
    with psgpu.serve(fleet) as address, Client(address) as client:
        for _ in range(4):
            client.push([7], np.ones((1, 9)), show=20)
            with Tables(address) as tables:
                publish = tables.publish_delta if source.exists() else tables.publish_base
                publish(source)

    def deliver(number):
        shutil.copytree(source / f"{number:06d}", root / ".coming")
        (root / ".coming").rename(root / f"{number:06d}")

    deliver(1)
    with started("serve", follow=root, metrics_listen="127.0.0.1:0") as server, Client(address_of(server)) as client:
        url = server.stdout.readline().split()[-1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deliver(3)
        assert "000002 is missing" in server.stderr.readline()
        path = source / "000002/table-0-shard-0.arrow"
        whole = path.read_bytes()
        path.write_bytes(whole[:-20] + b"x" * 20)
        deliver(2)
        assert "000002/table-0-shard-0.arrow: damaged" in server.stderr.readline()
        assert client.pull([7, 8], counts=True)[0, 0] == 20
        metrics = opener.open(url, timeout=10).read().decode().splitlines()
        assert "psgpu_delta_lag 2.0" in metrics
        assert 'psgpu_keys{table="0"} 1.0' in metrics
        assert 'psgpu_pulled_keys_total{table="0"} 2.0' in metrics
        assert 'psgpu_found_keys_total{table="0"} 1.0' in metrics
        assert 'psgpu_calls_total{method="Pull",status="OK"} 1.0' in metrics
        (root / "000002/table-0-shard-0.arrow").write_bytes(whole)
        wait_until(lambda: client.pull([7], counts=True)[0, 0] == 60, 20)


def test_a_pull_never_sees_half_a_row_while_deltas_arrive(tmp_path):
    keys = np.arange(20_000)
    root = tmp_path / "published"
    torn = []  # for each pull, whether the weights of any row differed from each other
    done = threading.Event()
    with psgpu.serve(width=4, rule="naive", rate=1, initial_range=0) as address, Client(address) as client:
        with Tables(address) as tables:
            tables.publish_base(root)
        with psgpu.serve(follow=root) as replica, Client(replica) as reader:

            def read():
                while not done.is_set():
                    torn.append(np.ptp(reader.pull(keys), axis=1).any())

            thread = threading.Thread(target=read)
            thread.start()
            for _ in range(6):
                client.push(keys, -np.ones((len(keys), 4)))
                with Tables(address) as tables:
                    tables.publish_delta(root)
            wait_until(lambda: (reader.pull(keys) == 6).all(), 30)
            done.set()
            thread.join()
    assert len(torn) > 10
    assert not any(torn)
    assert open_checkpoint(root).manifest.kind == "delta"


def test_memory_levels_off_over_thirty_days_of_changing_keys(fleet):
    resident_bytes = []
    with started("serve", fleet_desc=fleet) as server:
        address = address_of(server)
        with Client(address) as client:
            for day in range(30):
                client.push(np.arange(100_000) + day * 100_000, np.zeros((100_000, 9)), show=1000)
                with Tables(address) as tables:
                    deleted = tables.shrink()[0]
                    tables.age()
                resident_pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
                resident_bytes.append(resident_pages * os.sysconf("SC_PAGE_SIZE"))
    assert deleted == 100_000
    assert resident_bytes[-1] - resident_bytes[14] < 25e6  # keeping those keys would take 130 MB
