"""One worker's parsed passes, kept in memory within a budget and else in files. Losing any of it costs only time."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from psgpu.errors import warn
from psgpu.native.pages import Arena
from psgpu.native.threads import Threads
from psgpu.worker.feed.reading.input_identity import Identity
from psgpu.worker.feed.reading.parsed import ParsedPass
from psgpu.worker.feed.reading.pass_file import DamagedError, read_pass, write_pass
from psgpu.worker.job_plan import Rank

_SPARE_BYTES = 1 << 30


class PassCache:
    """A pass is named by the identity of its phase's input, and by its number in the phase."""

    def __init__(self, *, memory_bytes: int, directory: Path, outlives_job: bool, rank: Rank, threads: Threads) -> None:
        """If the directory outlives the job, it gets every pass. Else it gets those that the memory cannot hold."""
        self._free_bytes = memory_bytes
        self._directory = directory
        self._outlives_job = outlives_job
        self._rank = rank
        self._threads = threads
        self._in_memory: dict[Path, tuple[Identity, ParsedPass]] = {}  # by the file that each would have
        self._arena = Arena(np.uint8)
        self._can_write = True
        self._written_bytes = 0
        self._has_warned_of_damage = False

    def find(self, identity: Identity, number: int, needed_again: bool) -> ParsedPass | None:
        """`needed_again` says that a later epoch of this job will ask for the pass."""
        path = self._path(identity, number)
        if path in self._in_memory:
            kept_identity, kept = self._in_memory[path]
            if not needed_again:
                self._drop_from_memory(path)
            if kept_identity == identity:
                return kept
        parsed = self._read(path, identity)
        if parsed and needed_again:
            self._keep_in_memory(path, identity, parsed)
        if not needed_again and not self._outlives_job:  # the last checkpoint may need the room
            _remove(path)
        return parsed

    def would_keep(self, needed_again: bool) -> bool:
        """Whether `keep` has any use for such a pass."""
        return needed_again or self._outlives_job

    def keep(self, identity: Identity, number: int, parsed: ParsedPass, needed_again: bool) -> None:
        """Keep a pass that has just been parsed, in place of any earlier one."""
        path = self._path(identity, number)
        is_in_memory = needed_again and self._keep_in_memory(path, identity, parsed)
        if self._can_write and (self._outlives_job or (needed_again and not is_in_memory)):
            self._write(path, identity, parsed)
        if parsed.reading.ends_phase:
            self._remove_from(identity, number + 1)

    def close(self) -> None:
        """Begin no more files. Any thread may call it."""
        self._can_write = False

    def _remove_from(self, identity: Identity, number: int) -> None:
        """Remove the passes that the same files had when they were longer."""
        while _remove(self._path(identity, number)):
            number += 1

    def _path(self, identity: Identity, number: int) -> Path:
        # With the dot, a job that finds the cache among its data files passes over it.
        return self._directory / f".psgpu-{identity.request}" / f"pass-{number}-worker-{self._rank.worker}"

    def _keep_in_memory(self, path: Path, identity: Identity, parsed: ParsedPass) -> bool:
        """The first passes stay. Epochs go round in a circle, so replacing the oldest would never give a hit."""
        self._drop_from_memory(path)
        if parsed.share.nbytes > self._free_bytes:
            return False
        self._free_bytes -= parsed.share.nbytes
        reading = replace(parsed.reading, values={})  # this job has those already
        self._in_memory[path] = (identity, parsed._replace(reading=reading))
        return True

    def _drop_from_memory(self, path: Path) -> None:
        if path in self._in_memory:
            _, parsed = self._in_memory.pop(path)
            self._free_bytes += parsed.share.nbytes

    def _read(self, path: Path, identity: Identity) -> ParsedPass | None:
        try:
            with path.open("rb") as file:
                return read_pass(file, identity.content, self._arena, self._threads)
        except DamagedError:
            if not self._has_warned_of_damage:
                warn(f"{path}: this cached pass is damaged or unfinished, so its data is parsed again")
            self._has_warned_of_damage = True
        except OSError:  # it is usually just not there. Writing it will name any other cause.
            pass
        return None

    def _write(self, path: Path, identity: Identity, parsed: ParsedPass) -> None:
        """A reader checks all that it reads, so the file need not be synced, nor hidden until it is whole."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # another job may be reading or writing it
            self._take_room(parsed.share.nbytes)
            with path.open("wb") as file:
                write_pass(file, parsed, identity.content, self._threads)
        except OSError as error:
            _remove(path)
            self._can_write = False
            advice = "" if self._outlives_job else " --cache-dir names another place, and --no-cache does without."
            warn(
                f"{self._directory}: cannot keep parsed data there ({error.strerror or error}), "
                f"so some will be parsed again.{advice}"
            )
        except BaseException:  # such as the end of the job
            _remove(path)
            raise

    def _take_room(self, size: int) -> None:
        """Checkpoints and dumps may need the same disk, so a machine's workers leave more free than they write."""
        self._written_bytes += size
        workers = self._rank.workers_on_machine
        free_afterwards = shutil.disk_usage(self._directory).free - workers * size
        if free_afterwards < _SPARE_BYTES + workers * self._written_bytes:
            raise OSError(errno.ENOSPC, "it would leave too little free space")


def _remove(path: Path) -> bool:
    """Returns whether it has removed a file."""
    try:
        path.unlink()
    except OSError:
        return False
    return True
