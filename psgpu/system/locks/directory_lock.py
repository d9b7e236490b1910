"""Becoming the one writer of a directory, or of an output that is yet to be made."""

import random
import time

from psgpu.errors import InputError, JobError, warn
from psgpu.system.locks.file_lock import FileLock
from psgpu.system.locks.holder import LONGEST_LEASE_SECONDS, Holder, Lock
from psgpu.system.locks.store_lease import StoreLease
from psgpu.system.storage import Local, Location, writing

LOCK_NAME = ".psgpu-lock"

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_QUIET_SECONDS = 3  # a longer wait gets a warning
_LONGEST_DOUBT_SECONDS = 1.5 * LONGEST_LEASE_SECONDS  # about whether a holder is alive


def lock_directory(
    directory: Location,
    role: str,
    *,
    wait_seconds: float = 0,
    other_machine_seconds: float = 0,
    servers: str = "",
    lease_seconds: float = LONGEST_LEASE_SECONDS,
) -> Lock:
    """Make the directory if need be, and lock it. Those who are refused are told the `role`, such as "a running job".

    If another has it, this raises InputError, or JobError if it was to wait.

    wait_seconds:          how long to wait for any holder.
    other_machine_seconds: how long to wait for one on another machine, as NFS keeps a dead machine's locks for a while.
    servers:               those whose writer lease the caller has. It takes the lock from an earlier holder of that.
    lease_seconds:         in an object store, how long this process keeps the directory after it is killed.
    """
    holder = Holder.this_process(role, servers, min(lease_seconds, LONGEST_LEASE_SECONDS))
    return _take(directory, directory / LOCK_NAME, holder, wait_seconds, other_machine_seconds)


def lock_output(output: Location) -> Lock:
    """Lock the name of a file or a directory that is to appear whole. Raises InputError if another has it."""
    if not isinstance(output, Local) and "://" not in output.parent.path:
        raise InputError(f"{output} is the top of a store. Give a name within it.")
    holder = Holder.this_process("a running command", servers="", lease_seconds=LONGEST_LEASE_SECONDS)
    return _take(output, output.parent / f".{output.name}{LOCK_NAME}", holder, wait_seconds=0, other_machine_seconds=0)


def _take(guarded: Location, file: Location, holder: Holder, wait_seconds: float, other_machine_seconds: float) -> Lock:
    lock: Lock
    if isinstance(guarded, Local) and isinstance(file, Local):
        lock = FileLock(guarded, holder, file)
    else:
        lock = StoreLease(guarded, holder, file)
    began = time.monotonic()
    pause = _FIRST_PAUSE_SECONDS
    has_warned = False
    with writing(guarded):
        file.parent.make_directory()
        while rival := lock.try_to_take():
            waited = time.monotonic() - began
            in_use = f"{guarded} is in use by {rival.holder}"
            limit = wait_seconds
            if isinstance(lock, FileLock) and rival.holder.host not in ("", holder.host):
                limit = max(limit, other_machine_seconds)
            if waited >= limit and (rival.is_alive or waited > _LONGEST_DOUBT_SECONDS):
                raise JobError(f"{in_use}, still after {waited:.0f} s") if limit else InputError(in_use)
            if waited > _QUIET_SECONDS and not has_warned:
                seconds = limit if rival.is_alive else max(limit, rival.holder.lease_seconds)
                warn(f"{in_use}. Waiting up to {seconds:g} s for it to finish, or to be found dead.")
                has_warned = True
            time.sleep(pause * random.SystemRandom().random())  # at random, so that of two rivals one comes first
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return lock
