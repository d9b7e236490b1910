"""A server whose rows are all in memory, beside one from before there were segments. Today's client calls both.

The two take turns at everything, so a slow spell of the machine hits both.
"""

import contextlib
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import psgpu
from tools.bench.passes import some_keys
from tools.bench.peers import BEFORE_SEGMENTS, earlier_code
from tools.bench.probe import ROOT, WORK, Figures, run_probe, seconds_of
from tools.bench.servers import Server, fill, psgpu_server, status_bytes
from tools.bench.workloads import descriptor

_OVERWRITES = 2  # of the whole table, which is enough for a data directory to be compacted
_TURNS_AT_CALLS = 20
_CALLS_PER_TURN = {100: 100, 10_000: 10}  # by the number of keys in a call
_TOUCHED_BYTES = 3 << 30  # more than a server and its files take
_QUIET_SECONDS = 1.5  # longer than a server waits between its syncs
_QUIET_TICKS = 2  # of CPU time, which an idle server may take in that time
_TICK_FIELDS = slice(13, 15)  # in /proc/PID/stat


class _Version:
    """The servers of one version of psgpu, and what is measured of them."""

    def __init__(self, code: Path, data: Path | None) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._code = code
        self._data = data

    def new_server(self, *words: object) -> contextlib.AbstractContextManager[Server]:
        """It starts on an empty data directory, if on any."""
        if self._data:
            shutil.rmtree(self._data, ignore_errors=True)
        return self._server(*words)

    def time_overwriting(self, server: Server, keys: int) -> None:
        _touch_free_memory()
        seconds = sum(seconds_of(partial(fill, server.address, keys)) for _ in range(_OVERWRITES))
        self.samples["overwrite_seconds"].append(seconds)
        _wait_until_idle(server)

    def time_filling_and_restart(self, keys: int) -> None:
        with self.new_server() as server:  # it ends with SIGKILL
            empty = status_bytes(server.pid, "VmRSS")
            _touch_free_memory()
            self.samples["fill_seconds"].append(seconds_of(partial(fill, server.address, keys)))
            _wait_until_idle(server)
            self.samples["bytes_per_key"].append((status_bytes(server.pid, "VmRSS") - empty) / keys)
            self.samples["peak_bytes_per_key"].append((status_bytes(server.pid, "VmHWM") - empty) / keys)
        if self._data:
            self._time_start("restart_seconds", self._server())

    def time_loading(self, checkpoint: Path) -> None:
        self._time_start("load_seconds", self.new_server("--load", checkpoint))

    def medians(self, prefix: str) -> Figures:
        return {prefix + name: statistics.median(values) for name, values in self.samples.items()}

    def _server(self, *words: object) -> contextlib.AbstractContextManager[Server]:
        keeping = ["--data-dir", self._data] if self._data else []
        return psgpu_server("--fleet-desc", descriptor(), *keeping, *words, code=self._code)

    def _time_start(self, name: str, starting: contextlib.AbstractContextManager[Server]) -> None:
        _touch_free_memory()
        began = time.perf_counter()
        with starting:
            self.samples[name].append(time.perf_counter() - began)


def life(durable: bool, keys: int = 10_000_000) -> Figures:
    """Pull from a table and push to it, overwrite, fill and load it, and if it is `durable`, restart after a kill."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        scratch = Path(name)
        today = _Version(ROOT, scratch / "today" if durable else None)
        old = _Version(earlier_code(BEFORE_SEGMENTS), scratch / "old" if durable else None)
        with today.new_server() as ours, old.new_server() as theirs:
            for server in (ours, theirs):
                fill(server.address, keys)
                _wait_until_idle(server)
            with psgpu.Client(ours.address) as our_client, psgpu.Client(theirs.address) as their_client:
                _time_calls([(today, our_client), (old, their_client)], keys)
            with psgpu.Tables(ours.address) as tables:
                tables.save(scratch / "saved")
            for version, server in ((today, ours), (old, theirs), (old, theirs), (today, ours)):
                version.time_overwriting(server, keys)
        for version in (today, old, old, today) * 2:
            version.time_filling_and_restart(keys)
            version.time_loading(scratch / "saved")
    return today.medians(prefix="") | old.medians(prefix="old_")


def _wait_until_idle(server: Server) -> None:
    """What it does in the background after its writes is then timed for neither side."""

    def ticks() -> int:
        return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[_TICK_FIELDS]))

    while True:
        before = ticks()
        time.sleep(_QUIET_SECONDS)
        if ticks() - before <= _QUIET_TICKS:
            return


def _touch_free_memory() -> None:
    """A virtual machine returns idle pages to its host. Getting them back would cost whoever happens to come first."""
    np.ones(_TOUCHED_BYTES, np.uint8)


def _time_calls(clients: Sequence[tuple[_Version, psgpu.Client]], count: int) -> None:
    rng = np.random.default_rng(0)
    stored = some_keys(0, count)
    for size, calls in _CALLS_PER_TURN.items():
        grads = np.full((size, 9), 0.01, np.float32)
        for version, client in [*clients] * _TURNS_AT_CALLS:
            for name, call in (("pull", client.pull), ("push", partial(client.push, grads=grads))):
                for keys in rng.choice(stored, (calls, size)):
                    version.samples[f"{name}_{size}_ms"].append(1e3 * seconds_of(partial(call, keys)))


if __name__ == "__main__":
    run_probe(life)
