"""Removing the publications that a newer base has replaced."""

import threading
import time

from psgpu.checkpoint import manifest
from psgpu.errors import InputError, JobError, warn
from psgpu.system.storage import Location, reading

_LONGEST_PAUSE_SECONDS = 60


class OldPublications:
    """Only what comes before a base is ever removed, so each base that stays has all its deltas.

    Readers take no lock. One that has begun on a publication has `grace_seconds` from the next base on to finish.
    """

    def __init__(self, root: Location, kept_bases: int, grace_seconds: float) -> None:
        self._root = root
        self._kept_bases = kept_bases
        self._grace_seconds = grace_seconds
        self._deltas: set[int] = set()  # the numbers whose manifests need not be read again
        self._stopped = threading.Event()

    def start(self) -> None:
        """Remove them now and then on a thread, as that may take long in a store."""
        threading.Thread(target=self._run, name="old publications", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def remove(self) -> None:
        """The oldest go first. That includes what a crash has left of an earlier removal."""
        first_kept = self._first_kept()
        with reading(self._root):
            numbers = sorted(int(name) for name in self._root.names() if name.isdecimal())
        for number in numbers:
            if number < first_kept and not self._stopped.is_set():
                manifest.discard(manifest.numbered(self._root, number))

    def _first_kept(self) -> int:
        numbers = manifest.complete_numbers(self._root)
        self._deltas.intersection_update(numbers)
        bases = 0
        for number in reversed(numbers):
            if number in self._deltas:
                continue
            try:
                found = manifest.open_checkpoint(manifest.numbered(self._root, number)).manifest
            except InputError:  # it cannot serve as a base
                continue
            if found.kind != "base":
                self._deltas.add(number)
                continue
            bases += 1
            if bases >= self._kept_bases and time.time() - found.created >= self._grace_seconds:
                return number
        return 0

    def _run(self) -> None:
        last_failure = ""
        while not self._stopped.wait(min(self._grace_seconds / 2, _LONGEST_PAUSE_SECONDS)):
            try:
                self.remove()
                last_failure = ""
            except (InputError, JobError) as error:
                if str(error) != last_failure:
                    warn(f"old publications cannot be removed for now: {error}")
                last_failure = str(error)
