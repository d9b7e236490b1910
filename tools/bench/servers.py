"""Servers on loopback: psgpu's, and a bare gRPC echo to compare with."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from psgpu.client.connection import Shards
from psgpu.client.held_lease import HeldLease
from psgpu.client.row_transfer import read_rows, write_rows
from psgpu.rpc import wire
from psgpu.table.layout import Keys
from tools.bench.probe import Figures, run_probe

FILL = 1 << 19


@contextlib.contextmanager
def started(*words: Any) -> Iterator[tuple[str, int]]:
    """The address and process id of a Python module that prints `listening on`."""
    with subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.kill()


def echo() -> Figures:
    server = grpc.server(ThreadPoolExecutor(8), options=wire.OPTIONS)
    answers = {"Echo": lambda data, _: data, "Take": lambda data, _: b"", "Give": lambda size, _: bytes(int(size))}
    handlers = {name: grpc.unary_unary_rpc_method_handler(answer) for name, answer in answers.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
    return {}


@contextlib.contextmanager
def bare() -> Iterator[Callable[[str], Callable[[bytes], bytes]]]:
    with (
        started("tools.bench.servers", "echo") as (address, _),
        grpc.insecure_channel(address, wire.OPTIONS) as channel,
    ):
        yield lambda method: channel.unary_unary(f"/bare/{method}")


def bare_seconds(method: str, size: int) -> float:
    """To move that many bytes in psgpu's size of message, three in flight."""
    request = b"%d" % wire.MESSAGE_BYTES if method == "Give" else os.urandom(wire.MESSAGE_BYTES)
    with bare() as methods, ThreadPoolExecutor(3) as pool:
        call = methods(method)
        for count in (16, size // wire.MESSAGE_BYTES):
            began = time.perf_counter()
            list(pool.map(lambda _: len(call(request)), range(count)))
        return time.perf_counter() - began


def some_keys(start: int, stop: int) -> Keys:
    return np.arange(start + 1, stop + 1, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)


def fill(address: str, count: int, embedx: bool = True) -> Iterator[int]:
    """Write rows for the first `count` keys. Yields the number written so far."""
    with Shards(address, 600) as shards, HeldLease(shards, "bench", "bench", shards.descriptions[0].fleet_desc) as held:
        rows = np.random.default_rng(0).random((FILL, shards.table(0).row_words), np.float32)
        rows[:, 0], rows[:, 3] = rows[:, 0] + 100, embedx
        for start in range(0, count, FILL):
            keys = some_keys(start, min(count, start + FILL))
            write_rows(shards, held.lease, 0, keys, rows[: len(keys)])
            yield start + len(keys)


def transfer(fleet: str, count: int = 1_200_000) -> Figures:
    """As many rows as W has, in random order, down and up again; which is what an echo does with its bytes."""
    with started("psgpu.cli.serve", "--fleet-desc", fleet) as (address, _):
        list(fill(address, count))
        with (
            Shards(address, 60) as shards,
            HeldLease(shards, "bench", "bench", shards.descriptions[0].fleet_desc) as held,
        ):
            keys, rows = (
                np.random.default_rng(0).permutation(some_keys(0, count)),
                np.ones((count, shards.table(0).row_words), np.float32),
            )
            for times in (1, 5):
                began = time.perf_counter()
                for _ in range(times):
                    read_rows(shards, 0, keys, rows)
                    write_rows(shards, held.lease, 0, keys, rows)
            seconds = time.perf_counter() - began
    size = times * (rows.nbytes + keys.nbytes)
    return {"bytes_per_second": 2 * size / seconds, "echo_bytes_per_second": 2 * size / bare_seconds("Echo", size)}


def memory(fleet: str, embedx: bool, count: int = 20_000_000) -> Figures:
    """Resident bytes a key beyond the empty server's. The peak is the highest so far, from a quarter of the keys on."""
    with started("psgpu.cli.serve", "--fleet-desc", fleet) as (address, pid):

        def resident(name: str) -> int:
            return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0])

        empty = resident("VmRSS")
        peak = max((resident("VmHWM") - empty) / keys for keys in fill(address, count, embedx) if keys >= count // 4)
        return {"bytes_per_key": (resident("VmRSS") - empty) / count, "peak_bytes_per_key": peak}


if __name__ == "__main__":
    run_probe(echo, transfer, memory)
