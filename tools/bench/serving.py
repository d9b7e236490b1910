"""Pulls beside Redis, pulls during compaction, a delta and stalled calls, and checkpoints beside a plain Arrow file."""

import contextlib
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pyarrow as pa
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psgpu
from psgpu.client.shards import Shards
from psgpu.tier.disk_tier import DUE_AT
from tools.bench.disk_tables import live_bytes
from tools.bench.passes import KEY_FACTOR, some_keys
from tools.bench.probe import ROOT, WORK, Figures, run_probe
from tools.bench.servers import bare, bare_seconds, fill, psgpu_server, status_bytes
from tools.soak.stalled_calls import stall_request

KEYS = 10_000_000
_STALLED_CONNECTIONS = 1000
_STALLED_SECONDS = 4  # so that the moment at which the server cancels their calls is among them
_REDIS_PORT = 36379
_REDIS_KEYS_PER_WRITE = 100_000

Pull = Callable[[Any], Any]


def _times_while(pull: Pull, size: int, goes_on: Callable[[int], bool]) -> list[float]:
    """Time pulls of `size` random stored keys, as long as `goes_on` says so. It is given the number done."""
    rng = np.random.default_rng(time.time_ns())
    times: list[float] = []
    while goes_on(len(times)):
        keys = (rng.integers(0, KEYS, size, np.uint64) + np.uint64(1)) * KEY_FACTOR
        began = time.perf_counter()
        pull(keys)
        times.append(time.perf_counter() - began)
    return times


def _times(pull: Pull, size: int, count: int) -> list[float]:
    return _times_while(pull, size, lambda done: done < count)


def _percentiles(name: str, times: list[float]) -> Figures:
    return {f"{name}_p{share}_ms": 1e3 * float(np.percentile(times, share)) for share in (50, 99)}


@contextlib.contextmanager
def _redis(client: psgpu.Client) -> Iterator[Pull]:
    """Run a Redis server with a copy of the client's weights, and give a function that pulls from it."""
    import hiredis  # noqa: F401  redis uses it if it is there
    import redis

    program = shutil.which("redis-server", path=f"{ROOT}/build/programs/bin:{os.environ['PATH']}")
    assert program, "redis-server is missing; `make programs` gets it"
    command = [program, "--bind", "127.0.0.1", "--port", str(_REDIS_PORT), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=WORK) as server:
        try:
            assert server.stdout and any(b"Ready to accept" in line for line in server.stdout)
            store = redis.Redis("127.0.0.1", _REDIS_PORT)
            for start in range(0, KEYS, _REDIS_KEYS_PER_WRITE):
                keys = some_keys(start, start + _REDIS_KEYS_PER_WRITE)
                names = keys.view("V8").tolist()  # a view as VN gives one bytes object for every N bytes
                values = client.pull(keys).view("V36").ravel().tolist()
                store.mset(dict(zip(names, values, strict=True)))

            def pull(keys: Any) -> Any:
                values = store.mget(keys.view("V8").tolist())
                return np.frombuffer(b"".join(values), np.float32).reshape(len(keys), -1)

            yield pull
        finally:
            server.kill()


def pulls(fleet: str) -> Figures:
    """Time pulls of three sizes from psgpu and from Redis, and an empty gRPC call."""
    figures: Figures = {}
    with psgpu_server("--fleet-desc", fleet) as server, psgpu.Client(server.address) as client, bare() as methods:
        fill(server.address, KEYS)
        take = methods("Take")
        with _redis(client) as pull_from_redis:
            assert (pull_from_redis(some_keys(5, 99)) == client.pull(some_keys(5, 99))).all()
            calls = {"psgpu": client.pull, "redis": pull_from_redis, "empty": lambda _: take(b"")}
            for size, count in ((10_000, 20), (1000, 100), (100, 300)):
                times: dict[str, list[float]] = {name: [] for name in calls}
                for _ in range(10):  # they take turns, so a slow spell of the machine hits all
                    for name, call in calls.items():
                        times[name] += _times(call, size, count)
                for name, own in times.items():
                    figures |= _percentiles(f"{name}_{size}", own)
                    figures[f"{name}_{size}_keys_per_second"] = size / float(np.mean(own))
    return figures


def busy_pulls(fleet: str) -> Figures:
    """Time pulls of 100 keys while a server compacts, and while a replica applies a delta."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        publications = Path(name, "source")
        figures = _pulls_during_compaction(fleet, data=Path(name, "data"), publications=publications)
        return figures | _pulls_during_delta(publications, followed=Path(name, "followed"))


def _pulls_during_compaction(fleet: str, data: Path, publications: Path) -> Figures:
    """This also publishes a base, and a delta of a fifth of the keys."""

    def is_compacting() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in data.iterdir()) > DUE_AT * live_bytes(KEYS)
        return True  # it has just removed a segment

    with psgpu_server("--fleet-desc", fleet, "--data-dir", data) as server, psgpu.Client(server.address) as client:
        fill(server.address, KEYS)
        with psgpu.Tables(server.address) as tables:
            tables.publish_base(publications)
        figures = _percentiles("idle", _times(client.pull, size=100, count=5000))

        while not is_compacting():  # the oldest segments stay live, so it has much to move
            fill(server.address, KEYS // 10, first=KEYS - KEYS // 10)
        figures |= _percentiles("compaction", _times_while(client.pull, size=100, goes_on=lambda _: is_compacting()))

        client.push(some_keys(0, KEYS // 5), np.zeros((KEYS // 5, 9)), click=1)
        with psgpu.Tables(server.address) as tables:
            tables.publish_delta(publications)
    return figures


def _pulls_during_delta(publications: Path, followed: Path) -> Figures:
    followed.mkdir()
    (publications / "000001").rename(followed / "000001")
    with (
        psgpu_server("--follow", followed) as server,
        psgpu.Client(server.address) as client,
        Shards(server.address, 60) as shards,
    ):
        figures = _percentiles("replica_idle", _times(client.pull, size=100, count=5000))
        base = shards.describe()[0].publication

        def is_applying(pulls_done: int) -> bool:
            if pulls_done % 50 != 0:  # asking takes a call too, so ask seldom
                return True
            return shards.describe()[0].publication == base

        (publications / "000002").rename(followed / "000002")
        return figures | _percentiles("delta", _times_while(client.pull, size=100, goes_on=is_applying))


def stalled_pulls(fleet: str) -> Figures:
    """Time pulls of 100 keys and health checks, beside connections that have each begun a call and gone silent."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    times: dict[str, list[float]] = {"idle": [], "stalled": [], "health": []}
    with (
        psgpu_server("--fleet-desc", fleet) as server,
        psgpu.Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)

        def timed_pulls() -> list[float]:
            end = time.monotonic() + _STALLED_SECONDS
            return _times_while(client.pull, size=100, goes_on=lambda _: time.monotonic() < end)

        fill(server.address, KEYS)
        times["idle"] = timed_pulls() + timed_pulls() + timed_pulls()  # first, as the stalls leave idle threads
        bytes_before = status_bytes(server.pid, "VmRSS")
        for _ in range(3):
            with contextlib.ExitStack() as connections:
                for _ in range(_STALLED_CONNECTIONS):
                    connections.enter_context(stall_request(server.address))
                times["health"] += _times(lambda _: health.Check(health_pb2.HealthCheckRequest(), timeout=5), 0, 100)
                times["stalled"] += timed_pulls()
                added_bytes = status_bytes(server.pid, "VmRSS") - bytes_before
    figures: Figures = {"added_bytes": added_bytes}
    for name, own in times.items():
        figures |= _percentiles(name, own)
    return figures


def checkpoint(fleet: str) -> Figures:
    """Time a save and a load, beside moving as many bytes through bare gRPC and a plain Arrow file."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        save = _seconds_on_new_server(fleet, keys=KEYS, action=lambda tables: tables.save(name))
        load = _seconds_on_new_server(fleet, keys=0, action=lambda tables: tables.load(name))
        size = Path(name, "000001/table-0-shard-0.arrow").stat().st_size
        batch = pa.record_batch({"x": np.random.default_rng(0).random(1 << 18)})
        shutil.rmtree(Path(name, "000001"))

        began = time.perf_counter()
        with pa.OSFile(f"{name}/plain", "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            for _ in range(size // batch.nbytes):
                writer.write_batch(batch)
            os.fsync(file.fileno())  # as a checkpoint does
        written = time.perf_counter()
        assert sum(part.nbytes for part in pa.ipc.open_stream(pa.OSFile(f"{name}/plain"))) > 0.99 * size
        read = time.perf_counter()
    return {
        "save": save,
        "load": load,
        "plain_save": written - began + bare_seconds("Give", size),
        "plain_load": read - written + bare_seconds("Take", size),
    }


def _seconds_on_new_server(fleet: str, keys: int, action: Callable[[psgpu.Tables], object]) -> float:
    with psgpu_server("--fleet-desc", fleet) as server:
        fill(server.address, keys)
        with psgpu.Tables(server.address) as tables:
            began = time.perf_counter()
            action(tables)
            return time.perf_counter() - began


if __name__ == "__main__":
    run_probe(pulls, busy_pulls, stalled_pulls, checkpoint)
