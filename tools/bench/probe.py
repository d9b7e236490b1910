"""What every probe shares. Peers import this, so it needs only the standard library."""

import contextlib
import ctypes
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build/bench"
Figures = dict[str, float]

_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_MMAP_BYTES = 32 << 20  # psgpu's settings, which the peers get too
_TRIM_BYTES = 256 << 20
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(_MMAP_BYTES), "MALLOC_TRIM_THRESHOLD_": str(_TRIM_BYTES)}


def probe_command(call: str, arguments: dict[str, Any], python: str | Path = sys.executable) -> list[str]:
    """Return the command that runs the probe "module:function"."""
    module, function = call.split(":")
    return [str(python), "-m", f"tools.bench.{module}", function, json.dumps(arguments)]


def environment_with(code: Path) -> dict[str, str]:
    """Return this process's environment, in which Python looks in that folder first, and then where it did."""
    folders = [str(code), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@contextlib.contextmanager
def timing_processes() -> Iterator[Figures]:
    """Give figures that are filled in at the end of the block, which must have waited for the processes it started.

    `process_seconds` is the wall time, and `process_cpu_seconds` the user and system time of those processes and of
    all that they have waited for in turn. So both include imports, and whatever comes after the training.
    `read_bytes` is what they have read from a disk, and not from the page cache.
    """
    spent: Figures = {}
    blocks_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    cpu_before = _cpu_seconds_of_children()
    began = time.perf_counter()
    yield spent
    spent["process_seconds"] = time.perf_counter() - began
    spent["process_cpu_seconds"] = _cpu_seconds_of_children() - cpu_before
    spent["read_bytes"] = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - blocks_before)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def nameless_bytes(pid: int) -> int:
    """The size of the files without a name that a process has open: its reserve, and segments that it has removed."""
    sizes = {}
    with contextlib.suppress(OSError):  # it has ended
        for handle in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                status = handle.stat()
                if status.st_nlink == 0:
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def disk_bytes_read(pid: int) -> int:
    """What that process has read from a disk so far, and not from the page cache."""
    return int(Path(f"/proc/{pid}/io").read_text().partition("read_bytes:")[2].split()[0])


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def calls_per_second(work: Callable[[], object], finish: Callable[[], None], least_seconds: float = 1) -> float:
    """Call `work` again and again, for at least that long. `finish` waits for what it has queued on a device."""
    finish()
    began = time.perf_counter()
    calls = 0
    while not calls or time.perf_counter() - began < least_seconds:
        work()
        finish()
        calls += 1
    return calls / (time.perf_counter() - began)


def run_probe(*probes: Callable[..., Figures]) -> None:
    """Run the probe that the command line names, with its arguments as JSON, and print its figures as the last line."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
    by_name = {probe.__name__: probe for probe in probes}
    arguments = json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}
    figures = by_name[sys.argv[1]](**arguments)
    print("\n" + json.dumps(figures), flush=True)
