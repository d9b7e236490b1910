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
    servers: str = "",
    lease_seconds: float = LONGEST_LEASE_SECONDS,
) -> Lock:
    """Make the directory if need be, and lock it. Those who are refused are told the `role`, such as "a running job".

    If another has it, this raises InputError, or with `wait_seconds` JobError after that time. Whoever holds the writer
    lease of running `servers` names them, and so takes the lock from an earlier holder of that lease.
    `lease_seconds` is how long a killed process keeps a directory of an object store.
    """
    holder = Holder.this_process(role, servers, min(lease_seconds, LONGEST_LEASE_SECONDS))
    return _take(directory, directory / LOCK_NAME, holder, wait_seconds)


def lock_output(output: Location) -> Lock:
    """Lock the name of a file or a directory that is to appear whole. Raises InputError if another has it."""
    if not isinstance(output, Local) and "://" not in output.parent.path:
        raise InputError(f"{output} is the top of a store. Give a name within it.")
    holder = Holder.this_process("a running command", servers="", lease_seconds=LONGEST_LEASE_SECONDS)
    return _take(output, output.parent / f".{output.name}{LOCK_NAME}", holder, wait_seconds=0)


def _take(guarded: Location, file: Location, holder: Holder, wait_seconds: float) -> Lock:
    lock: Lock
    if isinstance(guarded, Local) and isinstance(file, Local):
        lock = FileLock(guarded, holder, file.absolute())  # the process may change its directory meanwhile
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
            if waited >= wait_seconds and (rival.is_alive or waited > _LONGEST_DOUBT_SECONDS):
                raise JobError(f"{in_use}, still after {waited:.0f} s") if wait_seconds else InputError(in_use)
            if waited > _QUIET_SECONDS and not has_warned:
                doubt = "" if rival.is_alive else f", or for {rival.holder.lease_seconds:g} s if it has died"
                warn(f"{in_use}. Waiting for it{doubt}.")
                has_warned = True
            time.sleep(pause * random.SystemRandom().random())  # at random, so that of two rivals one comes first
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return lock
