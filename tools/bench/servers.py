"""Servers on loopback: psgpu's, and a bare gRPC echo to compare with."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.row_transfer import read_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.rpc import wire
from tools.bench.passes import some_keys
from tools.bench.probe import ROOT, Figures, run_probe

_ROWS_PER_WRITE = 1 << 19
_SHOW_WORD = 0  # of a row
_HAS_EMBEDX_WORD = 3


class Server(NamedTuple):
    address: str
    pid: int
    http_address: str = ""


@contextlib.contextmanager
def started(module: str, *words: Any, data_limit: int | None = None, code: Path = ROOT) -> Iterator[Server]:
    """Run a Python module from `code` that prints `listening on HOST:PORT`, and kill it at the end of the block."""
    limiting = ["prlimit", f"--data={data_limit}"] if data_limit else []
    command = [*limiting, sys.executable, "-m", module, *map(str, words)]
    with subprocess.Popen(command, cwd=code, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().split()[-1]
            http_address = process.stdout.readline().split()[-1] if "--http-listen" in words else ""
            yield Server(address, process.pid, http_address)
        finally:
            process.kill()


def psgpu_server(
    *words: Any, data_limit: int | None = None, code: Path = ROOT
) -> contextlib.AbstractContextManager[Server]:
    return started("psgpu.cli.serve", *words, data_limit=data_limit, code=code)


def echo() -> Figures:
    """Serve for ever. Echo returns its request, Take returns nothing, and Give as many bytes as the request says."""
    answers = {"Echo": lambda data, _: data, "Take": lambda data, _: b"", "Give": lambda size, _: bytes(int(size))}
    return _serve("bare", answers)


def fixed_reply(reply: str) -> Figures:
    """Serve for ever, and answer every inference request, unread, with these bytes in hexadecimal."""
    data = bytes.fromhex(reply)
    return _serve("inference.GRPCInferenceService", {"ModelInfer": lambda request, _: data})


def _serve(service: str, answers: dict[str, Callable[[bytes, Any], bytes]]) -> Figures:
    server = grpc.server(ThreadPoolExecutor(8), options=wire.OPTIONS)
    handlers = {name: grpc.unary_unary_rpc_method_handler(answer) for name, answer in answers.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
    return {}


@contextlib.contextmanager
def bare() -> Iterator[Callable[[str], Callable[[bytes], bytes]]]:
    """Run the echo server, and give a function from a method's name to its stub."""
    with (
        started("tools.bench.servers", "echo") as server,
        grpc.insecure_channel(server.address, wire.OPTIONS) as channel,
    ):
        yield lambda method: channel.unary_unary(f"/bare/{method}")


def bare_seconds(method: str, size: int) -> float:
    """Return the time that the echo server takes to move `size` bytes in psgpu's size of message, three in flight."""
    request = b"%d" % wire.MESSAGE_BYTES if method == "Give" else os.urandom(wire.MESSAGE_BYTES)
    with bare() as methods, ThreadPoolExecutor(3) as pool:
        call = methods(method)

        def seconds(messages: int) -> float:
            began = time.perf_counter()
            list(pool.map(lambda _: len(call(request)), range(messages)))
            return time.perf_counter() - began

        seconds(messages=16)  # to warm up
        return seconds(messages=size // wire.MESSAGE_BYTES)


def lease(shards: Shards) -> HeldLease:
    return HeldLease(shards, job="bench", purpose="bench", fleet_desc=shards.descriptions[0].fleet_desc)


def filling(address: str, count: int, embedx: bool = True, first: int = 0) -> Iterator[int]:
    """Write rows for `count` keys from the `first` on. Yields the number written so far after each write."""
    with Shards(address, 600) as shards, lease(shards) as held:
        rows = np.random.default_rng(0).random((_ROWS_PER_WRITE, shards.table(0).row_words), np.float32)
        rows[:, _SHOW_WORD] += 100  # so that every row is worth publishing
        rows[:, _HAS_EMBEDX_WORD] = embedx
        for start in range(0, count, _ROWS_PER_WRITE):
            keys = some_keys(first + start, first + min(count, start + _ROWS_PER_WRITE))
            write_rows(shards, held.lease, 0, keys, rows[: len(keys)])
            yield start + len(keys)


def fill(address: str, count: int, first: int = 0) -> None:
    for _ in filling(address, count, first=first):
        pass


def transfer(fleet: str, count: int = 1_200_000) -> Figures:
    """Read and write back as many rows as W has, in random order. An echo moves its bytes both ways too."""
    rounds = 5
    with psgpu_server("--fleet-desc", fleet) as server:
        fill(server.address, count)
        with Shards(server.address, 60) as shards, lease(shards) as held:
            keys = np.random.default_rng(0).permutation(some_keys(0, count))
            rows = np.ones((count, shards.table(0).row_words), np.float32)

            def read_and_write() -> None:
                read_rows(shards, 0, keys, rows)
                write_rows(shards, held.lease, 0, keys, rows)

            read_and_write()  # to warm up
            began = time.perf_counter()
            for _ in range(rounds):
                read_and_write()
            seconds = time.perf_counter() - began
    size = rounds * (rows.nbytes + keys.nbytes)
    return {"bytes_per_second": 2 * size / seconds, "echo_bytes_per_second": 2 * size / bare_seconds("Echo", size)}


def status_bytes(pid: int, field: str) -> int:
    after_name = Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2]
    return 1024 * int(after_name.split()[0])


def memory(fleet: str, embedx: bool, count: int = 20_000_000) -> Figures:
    """Measure resident bytes a key, beyond the empty server's. The peak counts from a quarter of the keys on."""
    with psgpu_server("--fleet-desc", fleet) as server:
        empty = status_bytes(server.pid, "VmRSS")
        peaks = []
        for keys in filling(server.address, count, embedx):
            if keys >= count // 4:
                peaks.append((status_bytes(server.pid, "VmHWM") - empty) / keys)
        full = status_bytes(server.pid, "VmRSS")
    return {"bytes_per_key": (full - empty) / count, "peak_bytes_per_key": max(peaks)}


if __name__ == "__main__":
    run_probe(echo, fixed_reply, transfer, memory)
