"""Pulls beside Redis, pulls during a snapshot and a delta, and checkpoints beside a plain Arrow file."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import psgpu
from psgpu.client.connection import Shards
from tools.bench.probe import ROOT, WORK, Figures, run_probe
from tools.bench.servers import bare, bare_seconds, fill, some_keys, started

KEYS = 10_000_000


def _times(call: Callable[[Any], Any], size: int, going_on: Callable[[int], bool]) -> list[float]:
    batches, times = np.random.default_rng(time.time_ns()), list[float]()
    while going_on(len(times)):
        keys = (batches.integers(0, KEYS, size, np.uint64) + np.uint64(1)) * some_keys(0, 1)
        began = time.perf_counter()
        call(keys)
        times.append(time.perf_counter() - began)
    return times


def _percentiles(name: str, times: list[float]) -> Figures:
    return {f"{name}_p{share}_ms": 1e3 * float(np.percentile(times, share)) for share in (50, 99)}


@contextlib.contextmanager
def _redis(client: psgpu.Client) -> Iterator[Callable[[Any], Any]]:
    import hiredis  # noqa: F401  redis uses it if it is there
    import redis

    program = shutil.which("redis-server", path=f"{ROOT}/build/programs/bin:{os.environ['PATH']}")
    assert program, "redis-server is missing; `make programs` gets it"
    with subprocess.Popen(
        [program, *["--bind", "127.0.0.1", "--port", "36379", "--save", ""]], stdout=subprocess.PIPE, cwd=WORK
    ) as server:
        try:
            assert server.stdout and any(b"Ready to accept" in line for line in server.stdout)
            store = redis.Redis("127.0.0.1", 36379)
            for start in range(0, KEYS, 100_000):
                keys = some_keys(start, start + 100_000)
                store.mset(
                    dict(zip(keys.view("V8").tolist(), client.pull(keys).view("V36").ravel().tolist(), strict=True))
                )
            yield lambda keys: np.frombuffer(b"".join(store.mget(keys.view("V8").tolist())), np.float32).reshape(
                len(keys), -1
            )
        finally:
            server.kill()


def pulls(fleet: str) -> Figures:
    figures: Figures = {}
    with (
        started("psgpu.cli.serve", "--fleet-desc", fleet) as (address, _),
        psgpu.Client(address) as client,
        bare() as methods,
    ):
        list(fill(address, KEYS))
        empty = methods("Take")
        with _redis(client) as mget:
            assert (mget(some_keys(5, 99)) == client.pull(some_keys(5, 99))).all()
            calls = {"psgpu": client.pull, "redis": mget, "empty": lambda _: empty(b"")}
            for size, count in ((10_000, 20), (1000, 100), (100, 300)):
                times = {name: list[float]() for name in calls}
                for name in [*calls] * 10:
                    times[name] += _times(calls[name], size, count.__gt__)
                for name, own in times.items():
                    figures |= _percentiles(f"{name}_{size}", own) | {
                        f"{name}_{size}_keys_per_second": size / float(np.mean(own))
                    }
    return figures


def busy_pulls(fleet: str) -> Figures:
    """100 keys a call."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        data, source, followed = (Path(name, folder) for folder in ("data", "source", "followed"))
        with (
            started("psgpu.cli.serve", "--fleet-desc", fleet, "--data-dir", data) as (address, _),
            psgpu.Client(address) as client,
        ):

            def saving(_: int = 0) -> bool:
                return any(entry.startswith(".0") for entry in os.listdir(data))

            list(fill(address, KEYS))
            with psgpu.Tables(address) as tables:
                tables.publish_base(source)
            figures = _percentiles("idle", _times(client.pull, 100, (5000).__gt__))
            while not saving():
                next((None for _ in fill(address, KEYS) if saving()), None)
            figures |= _percentiles("snapshot", _times(client.pull, 100, saving))
            client.push(some_keys(0, KEYS // 5), np.zeros((KEYS // 5, 9)), click=1)
            with psgpu.Tables(address) as tables:
                tables.publish_delta(source)
        followed.mkdir()
        (source / "000001").rename(followed / "000001")
        with (
            started("psgpu.cli.serve", "--follow", followed) as (address, _),
            psgpu.Client(address) as client,
            Shards(address, 60) as shards,
        ):
            figures |= _percentiles("replica_idle", _times(client.pull, 100, (5000).__gt__))
            base = shards.describe()[0].publication
            (source / "000002").rename(followed / "000002")
            return figures | _percentiles(
                "delta",
                _times(client.pull, 100, lambda done: bool(done % 50) or shards.describe()[0].publication == base),
            )


def checkpoint(fleet: str) -> Figures:
    """The plain file is synced too."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        seconds = {}
        for action in ("save", "load"):
            with started("psgpu.cli.serve", "--fleet-desc", fleet) as (address, _):
                list(fill(address, KEYS if action == "save" else 0))
                with psgpu.Tables(address) as tables:
                    began = time.perf_counter()
                    getattr(tables, action)(name)
                    seconds[action] = time.perf_counter() - began
        size, batch = (
            Path(name, "000001/table-0-shard-0.arrow").stat().st_size,
            pa.record_batch({"x": np.random.default_rng(0).random(1 << 18)}),
        )
        shutil.rmtree(Path(name, "000001"))
        began = time.perf_counter()
        with pa.OSFile(f"{name}/plain", "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            for _ in range(size // batch.nbytes):
                writer.write_batch(batch)
            os.fsync(file.fileno())
        written = time.perf_counter()
        assert sum(part.nbytes for part in pa.ipc.open_stream(pa.OSFile(f"{name}/plain"))) > 0.99 * size
        plain = {"plain_save": written - began, "plain_load": time.perf_counter() - written}
    return seconds | {
        "plain_save": plain["plain_save"] + bare_seconds("Give", size),
        "plain_load": plain["plain_load"] + bare_seconds("Take", size),
    }


if __name__ == "__main__":
    run_probe(pulls, busy_pulls, checkpoint)
