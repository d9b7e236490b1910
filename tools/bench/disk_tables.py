"""Servers whose rows lie on disk. Their reads bypass the page cache, which each probe shows by `read_bytes`."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import psgpu
from psgpu.client.row_transfer import read_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import read_descriptor
from psgpu.system.storage import Local
from psgpu.table.layout import Keys, Layout, StoredRows
from psgpu.table.sharding import group_by
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import REGIONS
from psgpu.tier.disk_rows import row_bytes
from psgpu.tier.disk_tier import DiskTier
from psgpu.tier.segment_files import Segments
from tools.bench.passes import BATCH_ROWS, PASS_ROWS, bulk_rates, some_keys
from tools.bench.probe import WORK, Figures, disk_bytes_read, nameless_bytes, run_probe, seconds_of
from tools.bench.servers import Server, fill, filling, lease, psgpu_server, status_bytes
from tools.bench.workloads import W, descriptor

_MB = 1 << 20


def live_bytes(keys: int, dim: int = 8) -> int:
    """The size on disk of that many rows with embedx."""
    return keys * row_bytes(Layout.of(read_descriptor(str(descriptor(dim))).tables[0]), has_embedx=True)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        yield Path(name)


def _tiered(
    data: Path, cache_bytes: int, *words: object, data_limit: int | None = None
) -> contextlib.AbstractContextManager[Server]:
    options = ["--fleet-desc", descriptor(), "--data-dir", data, "--cache-memory", cache_bytes]
    return psgpu_server(*options, *words, data_limit=data_limit)


def _size_of(directory: Path, only_own: bool = False) -> int:
    """With `only_own`, without the files that another directory has too."""
    size = 0
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # compaction has removed it
            status = path.stat()
            size += 0 if only_own and status.st_nlink > 1 else status.st_size
    return size


def capacity(keys: int = 100_000_000, cache_mb: int = 256, bytes_per_key: int = 28) -> Figures:
    """Fill, train on, save and load a table, in servers whose data may be `bytes_per_key` more than an empty one's.

    The empty one has served the same calls on a small table first, so its threads and its buffers are counted.
    """
    cache = cache_mb * _MB
    job = [
        sys.executable,
        "-m",
        "psgpu.cli.train",
        "--train",
        W.written() / "data",
        "--data-feed",
        W.written() / "feed",
    ]
    job += ["--fleet-desc", descriptor(), "--model", "lr", "--batch-size", 4096, "--no-checkpoint", "--tables", "keep"]

    def life(count: int, data_limit: int | None) -> Figures:
        with _scratch() as scratch:
            with _tiered(scratch / "data", cache, data_limit=data_limit) as server:
                figures = {"fill_seconds": seconds_of(lambda: fill(server.address, count))}
                words = [*job, "--servers", server.address, "--output", scratch / "out"]
                subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)
                figures["keys"] = json.loads((scratch / "out/summary.json").read_text())["tables"]["0"]["keys"]
                with psgpu.Tables(server.address) as tables:
                    figures["save_seconds"] = seconds_of(lambda: tables.save(scratch / "saved"))
                figures["peak_bytes"] = status_bytes(server.pid, "VmHWM")
                figures["data_bytes"] = status_bytes(server.pid, "VmData")
                figures["read_bytes"] = disk_bytes_read(server.pid)
            shutil.rmtree(scratch / "data")
            began = time.perf_counter()
            with _tiered(scratch / "data", cache, "--load", scratch / "saved", data_limit=data_limit) as server:
                figures["load_seconds"] = time.perf_counter() - began
                with Shards(server.address, 60) as shards:
                    assert shards.sizes()[0]["keys"] == figures["keys"]
                figures["peak_bytes"] = max(figures["peak_bytes"], status_bytes(server.pid, "VmHWM"))
        return figures

    small = life(count=cache // 64, data_limit=None)  # it fills the cache
    index_of_small = 20 * small["keys"]
    large = life(keys, data_limit=int(small["data_bytes"] - index_of_small + bytes_per_key * keys))
    return large | {
        "bytes_per_key": (large["peak_bytes"] - cache) / large["keys"],
        "further_bytes_per_key": (large["peak_bytes"] - small["peak_bytes"]) / (large["keys"] - small["keys"]),
    }


def bulk(keys: int = 20_000_000) -> Figures:
    """Read a pass's rows, uniformly drawn, from a store in this process, and put and sync them, as `rocks.bulk` does.

    The cache holds a tenth of the table. The reads include ordering the keys by where their rows lie.
    """
    config = read_descriptor(str(descriptor())).tables[0]
    rng = np.random.default_rng(0)
    rows = rng.random((BATCH_ROWS, Layout.of(config).words), np.float32)
    history = np.zeros((BATCH_ROWS, 2), np.float32)
    with _scratch() as scratch, contextlib.closing(Segments(Local(str(scratch)), fsync="never")) as segments:
        table = Table(config, seed=0, store=DiskTier(segments, live_bytes(keys) // 10).new_store(config))

        def read(chosen: Keys) -> None:
            order, _ = group_by(table.store.regions(chosen).astype(np.int32), REGIONS)
            for batch in chosen[order].reshape(-1, BATCH_ROWS):
                assert table.read_stored(batch)[1].all()

        def write(chosen: Keys) -> None:
            for batch in chosen.reshape(-1, BATCH_ROWS):
                table.restore(StoredRows(batch, rows, history))
            segments.sync()

        write(some_keys(0, keys))
        read(some_keys(0, BATCH_ROWS))  # it loads the kernels
        return bulk_rates(keys, read, write, os.getpid())


def served_bulk(keys: int = 20_000_000) -> Figures:
    """The same through gRPC, as a job does it. Its write reads the old rows again, for their delta_score."""
    with _scratch() as scratch, _tiered(scratch, live_bytes(keys) // 10) as server:
        fill(server.address, keys)
        with Shards(server.address, 600) as shards, lease(shards) as held:
            rows = np.empty((PASS_ROWS, shards.table(0).row_words), np.float32)

            def write(chosen: Keys) -> None:
                write_rows(shards, held.lease, 0, chosen, rows)
                for segment in scratch.glob("segment-*"):
                    _sync(segment)

            return bulk_rates(keys, lambda chosen: read_rows(shards, 0, chosen, rows), write, server.pid)


def _sync(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        os.fsync(file.fileno())


def skewed_pulls() -> Figures:
    """Time pulls of 1,000 of W's keys in their order, from W's table in memory and with a tenth of it in the cache."""
    drawn = np.concatenate([W.draw(file).keys for file in range(W.files)])
    distinct = np.random.default_rng(0).permutation(np.unique(drawn))
    pulls = iter(drawn.reshape(-1, 1000))
    with (
        _scratch() as scratch,
        _tiered(scratch, live_bytes(len(distinct)) // 10) as on_disk,
        psgpu_server("--fleet-desc", descriptor()) as in_memory,
        psgpu.Client(on_disk.address) as disk_client,
        psgpu.Client(in_memory.address) as memory_client,
    ):
        clients = {"disk": disk_client, "memory": memory_client}
        for client in clients.values():
            client.push(distinct, np.ones((len(distinct), 9), np.float32))
        for _ in range(5000):  # the cache begins with keys in a random order
            disk_client.pull(next(pulls))
        before = disk_bytes_read(on_disk.pid)
        times: dict[str, list[float]] = {name: [] for name in clients}
        for _ in range(30):  # they take turns, so a slow spell of the machine hits both
            turn = [next(pulls) for _ in range(100)]
            for name, client in clients.items():
                times[name] += [seconds_of(partial(client.pull, keys)) for keys in turn]
        figures = {"read_bytes_per_pull": (disk_bytes_read(on_disk.pid) - before) / len(times["disk"])}
    for name, own in times.items():
        figures |= {f"{name}_p{share}_ms": 1e3 * float(np.percentile(own, share)) for share in (50, 99)}
    return figures


def second_checkpoint(on_disk: bool, keys: int = 20_000_000) -> Figures:
    """Save a table, change a hundredth of its rows, and save it again."""
    with _scratch() as scratch:
        starting = (
            _tiered(scratch / "data", live_bytes(keys) // 10) if on_disk else psgpu_server("--fleet-desc", descriptor())
        )
        with starting as server, psgpu.Client(server.address) as client:
            fill(server.address, keys)
            with psgpu.Tables(server.address) as tables:
                first_seconds = seconds_of(lambda: tables.save(scratch / "saved"))
            first_bytes = _size_of(scratch / "saved/000001")
            changed = np.random.default_rng(0).choice(some_keys(0, keys), keys // 100, replace=False)
            client.push(changed, np.ones((len(changed), 9), np.float32))
            with psgpu.Tables(server.address) as tables:
                seconds = seconds_of(lambda: tables.save(scratch / "saved"))
        size = _size_of(scratch / "saved/000002", only_own=True)
    return {"first_seconds": first_seconds, "seconds": seconds, "first_bytes": first_bytes, "bytes": size}


def overwriting(keys: int = 2_000_000, lives: int = 12) -> Figures:
    """Watch the directory's size while servers overwrite rows as fast as they can, publish, and are killed.

    Every other one overwrites only a twentieth of the table, so that compaction meets segments that are all live.
    """
    rng = np.random.default_rng(0)
    sizes = []
    done = threading.Event()
    pids: list[int] = []
    written = 0
    with _scratch() as scratch:
        data = scratch / "data"
        data.mkdir()

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(_size_of(data) + sum(map(nameless_bytes, pids[-1:])))

        watcher = threading.Thread(target=watch)
        watcher.start()
        for life in range(lives):
            with _tiered(data, live_bytes(keys) // 10) as server:  # it ends with SIGKILL
                pids.append(server.pid)
                if life == 0:
                    fill(server.address, keys)
                overwritten = keys if life % 2 else keys // 20
                for _ in range(2):
                    with psgpu.Tables(server.address) as tables:
                        tables.publish_delta(scratch / "published")
                    for _ in range(int(rng.uniform(0.5, 1.5) * keys / overwritten) + 1):
                        fill(server.address, overwritten)
                        written += overwritten
            shutil.rmtree(scratch / "published")
        done.set()
        watcher.join()
    return {"peak_over_live": max(sizes) / live_bytes(keys), "tables_written": written / keys}


def restart_and_day(keys: int) -> Figures:
    """Time a restart after SIGKILL, with and without what an empty server takes, and then a day's end with its base."""

    def start_seconds(data: Path) -> float:
        began = time.perf_counter()
        with _tiered(data, live_bytes(keys) // 10):
            return time.perf_counter() - began

    with _scratch() as scratch:
        with _tiered(scratch / "data", live_bytes(keys) // 10) as server:
            fill(server.address, keys)
        for segment in (scratch / "data").glob("segment-*"):
            _sync(segment)
            with segment.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        restart = start_seconds(scratch / "data")
        empty_start = start_seconds(scratch / "empty")
        with _tiered(scratch / "data", live_bytes(keys) // 10) as server, psgpu.Tables(server.address) as tables:
            day = seconds_of(lambda: (tables.shrink(), tables.publish_base(scratch / "published"), tables.age()))
            read_bytes = disk_bytes_read(server.pid)
    return {"restart": restart, "restart_without_start": restart - empty_start, "day": day, "read_bytes": read_bytes}


def growth_pause(on_disk: bool, keys: int = 48_000_000) -> Figures:
    """The longest pull while a table grows to a tenth of that many keys, and while it grows on and is saved."""
    longest = {"small": 0.0, "large": 0.0}
    stage = ["small"]
    done = threading.Event()
    with _scratch() as scratch:
        starting = _tiered(scratch / "data", 256 * _MB) if on_disk else psgpu_server("--fleet-desc", descriptor())
        with starting as server, psgpu.Client(server.address) as client:

            def pull() -> None:
                while not done.wait(0.002):
                    seconds = seconds_of(lambda: client.pull(some_keys(0, 100)))
                    now = stage[0]
                    longest[now] = max(longest[now], seconds)

            client.pull(some_keys(0, 100))
            puller = threading.Thread(target=pull)
            puller.start()
            for count in filling(server.address, keys):
                stage[0] = "small" if count < keys // 10 else "large"
            with psgpu.Tables(server.address) as tables:
                tables.save(scratch / "saved")
            done.set()
            puller.join()
    return {f"{name}_ms": 1e3 * seconds for name, seconds in longest.items()}


if __name__ == "__main__":
    run_probe(capacity, bulk, served_bulk, skewed_pulls, second_checkpoint, overwriting, restart_and_day, growth_pause)
