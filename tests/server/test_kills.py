"""A server with a data directory, killed at seeded moments: no acknowledged push is lost, and none is applied twice."""

import contextlib
import json
import os
import re
import shutil
import signal
import tarfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from psgpu import Client, LeaseError, ServiceError, Tables
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.files.write_log import read_log
from psgpu.checkpoint.manifest import complete_numbers, numbered, open_checkpoint
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.system.storage import locate
from tests.running import ROOT, wait_until
from tests.server import forked_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kills")]

KEYS = 40_000
PUSHED_KEYS = 3000
WIDTH = 32
ROW_BYTES = 32 + 4 * 31
GRADIENT = 2.0**-10  # its sums are exact
MOMENTS = ("pushing", "compaction", "file", "saving", "power cut", "power cut without syncs")


def keys_of(sequence):
    """Every third push is to a few hot keys, so that some segments go stale early."""
    return np.random.default_rng(sequence).choice(KEYS if sequence % 3 else PUSHED_KEYS, PUSHED_KEYS, replace=False)


def call_once(channel, method, request):
    """A Client would number its pushes by itself, and wait for a killed server to return."""
    return channel.unary_unary(f"/psgpu.v1.ParameterServer/{method}")(request.SerializeToString(), timeout=60)


class Trial:
    def __init__(self, directory):
        self.data = directory / "data"
        self.saved = locate(directory / "saved")
        self.address = f"unix:{directory}/socket"
        self.shows = np.zeros(KEYS)  # after all pushes so far
        self.sequence = 0  # of the last push that was sent
        self.in_doubt = []  # the pushes that the server may lack, which a client would repeat
        self.shows_by_checkpoint = {}
        self.tails_damaged = 0
        self.largest_size = 0

    def start(self, rng, fsync="second", **kills):
        cache_memory = rng.choice([None, "0", "500K"])
        options = {"data_dir": self.data, "listen": self.address, "fsync": fsync, "cache_memory": cache_memory}
        return forked_server.start(options | {"lease_seconds": 1}, **kills)

    def connect(self):
        return grpc.insecure_channel(self.address, [*wire.OPTIONS, ("grpc.use_local_subchannel_pool", 1)])

    def push(self, channel, sequence):
        grads = np.full((PUSHED_KEYS, WIDTH), GRADIENT, np.float32)
        keys = keys_of(sequence).astype(np.uint64)
        request = pb.PushRequest(keys=keys.tobytes(), grads=grads.tobytes(), sender="me", sequence=sequence)
        call_once(channel, "Push", request)

    def push_new(self, channel):
        self.sequence += 1
        self.shows[keys_of(self.sequence)] += 1
        self.in_doubt.append(self.sequence)
        self.push(channel, self.sequence)
        self.in_doubt.pop()

    def repeat_and_check(self, channel):
        for sequence in self.in_doubt:
            self.push(channel, sequence)
        self.in_doubt = []
        request = pb.PullRequest(keys=np.arange(KEYS, dtype=np.uint64).tobytes(), counts=True)
        reply = pb.PullReply.FromString(call_once(channel, "Pull", request))
        rows = np.frombuffer(reply.values, np.float32).reshape(KEYS, 2 + WIDTH)
        assert (rows[:, 0] == self.shows).all()
        assert (rows[:, 2] == -GRADIENT * self.shows).all()
        assert (rows[:, -1] == -GRADIENT * np.maximum(self.shows - 1, 0)).all()  # the first push creates embedx

    def save(self):
        self.shows_by_checkpoint[max(complete_numbers(self.saved), default=0) + 1] = self.shows.copy()
        with Tables(self.address) as tables:
            tables.save(self.saved.path)

    def lease_is_free(self):
        try:
            Tables(self.address).close()
        except LeaseError:
            return False
        return True

    def live_and_die(self, moment, rng):
        if moment == "saving":
            self.die_while_saving(rng)
        else:
            self.die_while_pushing(moment, rng)

    def die_while_saving(self, rng):
        """The server comes back at once, as a save waits for it."""
        server = self.start(rng)

        def replace_server():
            time.sleep(rng.uniform(0, 0.15))
            server.kill()
            self.await_death(server)
            return self.start(rng)

        with self.connect() as channel, ThreadPoolExecutor(1) as pool:
            self.repeat_and_check(channel)
            self.save()
            replacement = pool.submit(replace_server)
            with contextlib.suppress(grpc.RpcError, ServiceError):
                while not replacement.done():
                    self.push_new(channel)
                    self.save()
        wait_until(self.lease_is_free)  # one whose release was lost outlasts a restart
        replacement.result().kill()
        self.await_death(replacement.result())
        self.check_checkpoints()

    def die_while_pushing(self, moment, rng):
        kills = {
            "compaction": {"kill_in_compaction_after": rng.uniform(0, 0.01)},
            "file": {"kill_at_file_event": rng.integers(90)},
        }
        fsync = {"power cut": "always", "power cut without syncs": "never"}.get(moment, "second")
        server = self.start(rng, fsync, **kills.get(moment, {}))
        killer = threading.Timer(rng.uniform(0, 0.15), server.kill)
        first_new = self.sequence + 1
        with contextlib.suppress(grpc.RpcError), self.connect() as channel:
            self.repeat_and_check(channel)
            if moment.startswith("power cut"):  # so that it has something to damage, however slow the machine is
                self.push_new(channel)
            if moment not in kills:
                killer.start()
            while True:
                self.push_new(channel)
        self.await_death(server)
        if moment == "power cut":  # as if the last push had not been synced and answered yet
            self.cut_power(rng, first_unsynced=max(first_new, self.sequence - 1))
        if moment == "power cut without syncs":
            self.cut_power(rng, first_unsynced=first_new)

    def await_death(self, server):
        server.join(60)
        assert server.exitcode == -signal.SIGKILL
        self.largest_size = max(self.largest_size, sum(path.stat().st_size for path in self.data.iterdir()))

    def cut_power(self, rng, first_unsynced):
        """Cut or zero the newest segment, within those pushes and beyond what is known to be on the disk."""
        catalog = json.loads((self.data / "catalog.json").read_text())
        path = self.data / f"segment-{catalog['first'] + len(catalog['sizes']) - 1:06d}"
        # Each record says how much was synced before it, and so does one that the kill has left unfinished.
        synced = [int(size) for size in re.findall(rb'"synced": (\d+)', path.read_bytes())]
        safe = max([catalog["sizes"][-1], *synced])
        for entry, _, _, end in read_log(locate(path), whole_bytes=0):
            if entry.get("origin") and entry["origin"]["sequence"] < first_unsynced:
                safe = max(safe, end)
        size = path.stat().st_size
        if safe >= size:
            return
        place = int(rng.integers(safe, size))
        damage = rng.choice(["cut", "zeros to the end", "a page of zeros"])
        with path.open("r+b") as file:
            if damage == "a page of zeros":
                start = max(safe, place // 4096 * 4096)
                file.seek(start)
                file.write(bytes(min(size, (place // 4096 + 1) * 4096) - start))
            else:
                file.truncate(place)
                file.truncate(size if damage == "zeros to the end" else place)
        self.in_doubt = list(range(first_unsynced, self.sequence + 1))
        self.tails_damaged += 1

    def check_checkpoints(self):
        numbers = complete_numbers(self.saved)
        for number in numbers:
            checkpoint = open_checkpoint(numbered(self.saved, number))
            shows = np.zeros(KEYS)
            for keys, rows, _ in rows_of(checkpoint, forked_server.DESCRIPTOR.tables[0]):
                shows[keys] += rows[:, 0]
            assert (shows == self.shows_by_checkpoint[number]).all()
        shutil.rmtree(self.saved.path, ignore_errors=True)


def test_no_push_is_lost_or_doubled_over_180_kills(tmp_path):
    trial = Trial(tmp_path)
    for seed in range(180):
        trial.live_and_die(MOMENTS[seed % len(MOMENTS)], np.random.default_rng(seed))
    server = trial.start(np.random.default_rng(0))
    with trial.connect() as channel:
        trial.repeat_and_check(channel)
    server.kill()
    assert trial.tails_damaged > 30
    assert trial.sequence * PUSHED_KEYS > 20 * KEYS
    assert trial.largest_size < 2.5 * KEYS * ROW_BYTES + (2 << 20)  # one segment is much of so small a table


def test_an_upgrade_that_is_killed_at_any_of_its_steps_loses_nothing(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    expected = np.load(tmp_path / "released/expected.npz")
    options = {"data_dir": tmp_path / "data", "listen": f"unix:{tmp_path}/socket"}
    left_behind = Counter()
    for step in range(200):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        shutil.copytree(tmp_path / "released/server", tmp_path / "data")
        first = forked_server.start(options, descriptor=None, kill_at_file_event=step)
        has_finished = first.is_alive()
        first.kill()
        first.join()
        left_behind.update(os.listdir(tmp_path / "data"))

        second = forked_server.start(options, descriptor=None)
        with Client(options["listen"]) as client:
            assert (client.pull(expected["keys"], counts=True) == expected["data_dir"]).all()
        second.kill()
        second.join()
        assert sorted(os.listdir(tmp_path / "data")) == [".psgpu-lock", "catalog.json", "segment-000001"]
        if has_finished:
            break
    assert has_finished and step >= 20
    assert min(left_behind[name] for name in ("log-000001", ".filling", ".catalog.json.partial", "catalog.json")) > 0
