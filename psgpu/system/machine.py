"""What this machine offers a process, found without importing torch."""

import ctypes
import importlib.util
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

from psgpu.errors import JobError

_COUNT_GPUS = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value)
"""


def cpu_allowance(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """CPUs that this process may use: its affinity, capped by the quota of every cgroup above it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for line in _words(membership):
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        for group in (own, *own.parents):
            old = cgroups / "cpu" / group
            quota = _words(cgroups / group / "cpu.max") or (
                _words(old / "cpu.cfs_quota_us") + _words(old / "cpu.cfs_period_us")
            )
            if len(quota) == 2 and quota[0].isdigit():
                cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return cpus


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def gpu_count() -> int:
    """GPUs that torch could use. The driver is asked in a child, as a process that starts CUDA cannot fork."""
    if not torch_has_cuda():
        return 0
    try:
        probe = subprocess.run([sys.executable, "-IS", "-c", _COUNT_GPUS], capture_output=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise JobError("the CUDA driver did not answer in 120 s. Check nvidia-smi, or pass --device cpu.") from None
    return int(probe.stdout) if probe.returncode == 0 else 0


def keep_freed_memory() -> None:
    """Make glibc reuse large buffers instead of mapping fresh pages for each message and tensor.

    Page faults otherwise cost more than the work on the data. Call it only in processes that psgpu owns.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)


def return_freed_memory() -> None:
    """Give the holes in glibc's heaps back to the system. Passes differ in size, so those would only add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def server_threads(cpus: int) -> int:
    return max(8, min(32, 2 * cpus))


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
