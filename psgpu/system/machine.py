"""What this machine offers a process, found without importing torch."""

import ctypes
import itertools
import math
import os
from pathlib import Path

# The numbers of two of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def cpu_allowance(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """CPUs that this process may use: its affinity, capped by the quota of every cgroup above it."""
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    for group in _own_cgroups(membership, "cpu"):
        quota = _cpu_quota(cgroups, group)
        if quota is not None:
            cpus = min(cpus, quota)
    return cpus


def memory_allowance(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes that this process may use: the machine's, capped by the limit of every cgroup above it."""
    allowed = memory_bytes()
    for group in _own_cgroups(membership, "memory"):
        version_1 = cgroups / "memory" / group
        limits = _words(cgroups / group / "memory.max") + _words(version_1 / "memory.limit_in_bytes")
        for name, value in itertools.pairwise(_words(version_1 / "memory.stat")):
            if name == "hierarchical_memory_limit":  # it includes the cgroups above a container, which are not mounted
                limits.append(value)
        for limit in limits:
            if limit.isdigit():  # else it is "max"
                allowed = min(allowed, int(limit))
    return allowed


def _own_cgroups(membership: Path, controller: str) -> list[Path]:
    """The cgroups that this process is in under that controller, and all above them."""
    groups = []
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own_group = Path(path.lstrip("/"))
            groups += [own_group, *own_group.parents]
    return groups


def _cpu_quota(cgroups: Path, group: Path) -> int | None:
    """A cgroup's quota, rounded up to whole CPUs, or None if it has none."""
    words = _words(cgroups / group / "cpu.max")
    if not words:
        version_1 = cgroups / "cpu" / group
        words = _words(version_1 / "cpu.cfs_quota_us") + _words(version_1 / "cpu.cfs_period_us")
    if len(words) != 2:
        return None
    quota, period = words
    if not quota.isdigit():  # "max" in version 2, and -1 in version 1
        return None
    return math.ceil(int(quota) / int(period))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def keep_freed_memory() -> None:
    """Make glibc reuse large buffers instead of mapping fresh pages for each message and tensor.

    Page faults otherwise cost more than the work on the data. Call it only in processes that psgpu owns.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # smaller buffers come from the heap
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)  # this much may stay free at the heap's end


def limit_heaps(count: int) -> None:
    """Make all threads share that many of glibc's heaps, and not 8 for each core. Each keeps what was freed in it.

    Call it before there are many threads, and only in processes that psgpu owns.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_ARENA_MAX, count)


def return_freed_memory() -> None:
    """Give the holes in glibc's heaps back to the system. Passes differ in size, so those would only add up."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def server_threads(cpus: int) -> int:
    """The default number of calls that a server answers at once."""
    return max(8, min(32, 2 * cpus))


def memory_bytes() -> int:
    """The size of the machine's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
