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
from tests.making import TRACES, read_trace, table_text
from tests.running import address_of, published, refusal, saved_history, saved_lines, serving, started, wait_until

SCORE = (
    "base_threshold: 1 delta_threshold: 1 delete_threshold: 0.5 show_click_decay_rate: 0.5 delete_after_unseen_days: 2"
)


@pytest.fixture
def fleet(tmp_path):
    (tmp_path / "fleet").write_text(table_text(score=SCORE))
    return tmp_path / "fleet"


@pytest.mark.parametrize("name", TRACES)
def test_paddles_traces_replay_whole(shared, tmp_path, name):
    text, ops = read_trace(shared, name)
    server = Server(ServerConfig(), parse_descriptor(text, name))
    with Client(server.address) as client:
        for number, op in enumerate(ops):
            if op["op"] == "push":
                pushes = op["merged_push"]
                keys, columns = [int(push["key"]) for push in pushes], ("grad", "show", "click", "slot")
                client.push(keys, *([push[column] for push in pushes] for column in columns))
            with Tables(server.address) as tables:
                if op["op"] == "shrink":
                    tables.shrink()
                elif op.get("mode") == 3:
                    tables.age()
                elif op["op"] == "save":
                    path = (tables.publish_delta if op["mode"] == 1 else tables.publish_base)(tmp_path / "published")
                    rows = pa.ipc.open_stream(f"{path}/table-0-shard-0.arrow").read_all().to_pydict()
                    theirs = {int(line.split()[0]): float(line.split()[6]) for line in op["written"]}
                    assert dict(zip(rows["key"], rows["embed_w"], strict=True)) == pytest.approx(
                        theirs, rel=2e-5, abs=1e-6
                    )
                    assert not {"embed_state", "embedx_state"} & set(rows)
                saved = tables.save(tmp_path / str(number))
            ours, history = saved_lines(saved), saved_history(saved)
            assert sorted(ours) == sorted(int(line.split()[0]) for line in op["table_after"])
            for key, *theirs in map(str.split, op["table_after"]):
                line = [ours[int(key)][0], *history[int(key)][::-1], *ours[int(key)][1:]]
                np.testing.assert_allclose(line[: len(theirs)], np.float64(theirs), rtol=2e-5, atol=1e-6)
    server.stop()


def test_a_base_and_its_deltas_give_the_rows_last_selected_and_replicas_follow(fleet, tmp_path):
    rng, root, keys = np.random.default_rng(0), tmp_path / "published", np.arange(300)
    expected, gained, deletions = {}, np.zeros(300), 0
    with serving(2, fleet_desc=fleet) as servers, Client(servers) as client:
        with Tables(servers) as tables:
            tables.publish_base(root)
        with serving(3, follow=root) as replicas, Client(replicas) as reader:
            for _ in range(8):
                pushed, shows = rng.choice(keys, 80, replace=False), rng.choice([3, 14], 80)
                client.push(pushed, rng.normal(size=(80, 9)), shows)
                gained[pushed] += 0.1 * shows
                with Tables(servers) as tables:
                    deletions += tables.shrink()[0]
                    tables.publish_delta(root)
                rows, stored = client.pull(keys, counts=True, found=True)
                chosen = stored & (0.1 * rows[:, 0] >= 1) & (gained >= 1)
                gained[chosen | ~stored] = 0
                expected = {key: row for key, row in expected.items() if stored[key]} | {
                    key: rows[key].tolist() for key in np.flatnonzero(chosen).tolist()
                }
            assert deletions > 100 and len(expected) > 3 and len(os.listdir(root)) == 9
            assert {key: row + [0] * (11 - len(row)) for key, row in published(root).items()} == expected

            def served():
                rows, found = reader.pull(keys, counts=True, found=True)
                return {key: rows[key].tolist() for key in np.flatnonzero(found).tolist()}

            wait_until(lambda: served() == expected, 20)
            with pytest.raises(ServiceError, match="read-only"):
                reader.push([1], np.ones((1, 9)))
    assert "Pass --read-only" in refusal("serve", load=root / "000001")
    assert "is a delta" in refusal("serve", load=root, read_only=True)


def test_a_gap_or_a_damaged_delta_leaves_the_last_good_state(fleet, tmp_path):
    source, root = tmp_path / "source", tmp_path / "published"
    with psgpu.serve(fleet) as address, Client(address) as client:
        for _ in range(4):
            client.push([7], np.ones((1, 9)), show=20)
            with Tables(address) as tables:
                (tables.publish_delta if source.exists() else tables.publish_base)(source)

    def deliver(number):
        shutil.copytree(source / f"{number:06d}", root / ".coming")
        (root / ".coming").rename(root / f"{number:06d}")

    deliver(1)
    with started("serve", follow=root, metrics_listen="127.0.0.1:0") as server, Client(address_of(server)) as client:
        url, opener = server.stdout.readline().split()[-1], urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deliver(3)
        assert "000002 is missing" in server.stderr.readline()
        path = source / "000002/table-0-shard-0.arrow"
        whole = path.read_bytes()
        path.write_bytes(whole[:-20] + b"x" * 20)
        deliver(2)
        assert "000002/table-0-shard-0.arrow: damaged" in server.stderr.readline()
        assert client.pull([7, 8], counts=True)[0, 0] == 20
        metrics = opener.open(url, timeout=10).read().decode().splitlines()
        assert {"psgpu_delta_lag 2.0", 'psgpu_keys{table="0"} 1.0', 'psgpu_found_keys_total{table="0"} 1.0'} <= set(
            metrics
        )
        assert {'psgpu_calls_total{method="Pull",status="OK"} 1.0', 'psgpu_pulled_keys_total{table="0"} 2.0'} <= set(
            metrics
        )
        (root / "000002/table-0-shard-0.arrow").write_bytes(whole)
        wait_until(lambda: client.pull([7], counts=True)[0, 0] == 60, 20)


def test_a_pull_never_sees_half_a_row_while_deltas_arrive(tmp_path):
    keys, root, torn, done = np.arange(20_000), tmp_path / "published", [], threading.Event()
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
    assert len(torn) > 10 and not any(torn) and open_checkpoint(root).manifest.kind == "delta"


def test_memory_levels_off_over_thirty_days_of_changing_keys(fleet):
    resident = []
    with started("serve", fleet_desc=fleet) as server, Client(address := address_of(server)) as client:
        for day in range(30):
            client.push(np.arange(100_000) + day * 100_000, np.zeros((100_000, 9)), show=1000)
            with Tables(address) as tables:
                deleted = tables.shrink()[0]
                tables.age()
            resident.append(int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    assert deleted == 100_000 and resident[-1] - resident[14] < 25e6  # keeping those keys would take 130 MB
