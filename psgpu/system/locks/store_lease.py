"""The lock of an object store, which has no locks: a record that its holder writes anew every few seconds.

A writer adds a record under a name of its own, and then lists the others. It holds the lease if there is none, and else
takes its record back. Of two that begin together, at least one sees the other, if listings show what has been written.
A record that stays the same for its `lease_seconds` is a dead writer's. So no two clocks are ever compared.
"""

import contextlib
import threading
import time
import uuid
from typing import NamedTuple

from psgpu.errors import InputError, JobError
from psgpu.system.locks.holder import Holder, Lock, Rival
from psgpu.system.storage import Location, writing

_RENEWALS_PER_LEASE = 6
_RELEASE_SECONDS = 10  # then the record is left to run out


class _Sighting(NamedTuple):
    record: bytes
    since: float  # on the monotonic clock
    has_changed: bool


class StoreLease(Lock):
    def __init__(self, guarded: Location, holder: Holder, file: Location) -> None:
        """The records' names begin with that of `file`."""
        super().__init__(guarded, holder)
        self._directory = file.parent
        self._name_start = f"{file.name}-"
        self._own = self._new_name()
        self._sightings: dict[str, _Sighting] = {}  # by name
        self._renewed = 0.0  # on the monotonic clock, when the last write of the record began
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_released, name="store lease", daemon=True)

    def try_to_take(self) -> Rival | None:
        if rival := self._find_rival():
            return rival
        self._own = self._new_name()
        self._renewed = time.monotonic()
        self._own.replace(self._holder.new_record())
        if rival := self._find_rival():
            self._own.remove()
            return rival
        self._renewer.start()
        return None

    def confirm(self) -> None:
        if self._age() > self._holder.lease_seconds / 2:  # else nobody can have taken it, nor will for a while
            self._renew()
        self.check()

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join(_RELEASE_SECONDS)

    def _new_name(self) -> Location:
        return self._directory / f"{self._name_start}{uuid.uuid4().hex}"

    def _age(self) -> float:
        return time.monotonic() - self._renewed

    def _other_names(self) -> list[str]:
        return [
            name for name in self._directory.names() if name.startswith(self._name_start) and name != self._own.name
        ]

    def _find_rival(self) -> Rival | None:
        """It removes the records of dead and of replaced writers."""
        rivals = []
        for name in self._other_names():
            with contextlib.suppress(FileNotFoundError):  # its writer has just left
                sighting = self._look_at(name)
                holder = Holder.from_record(sighting.record)
                has_run_out = time.monotonic() - sighting.since > holder.lease_seconds
                if has_run_out or self._holder.replaces(holder):
                    (self._directory / name).remove()
                else:
                    rivals.append(Rival(holder, is_alive=sighting.has_changed))
        return max(rivals, key=lambda rival: rival.is_alive, default=None)

    def _look_at(self, name: str) -> _Sighting:
        record = (self._directory / name).read()
        last = self._sightings.get(name)
        if last is None or last.record != record:
            self._sightings[name] = _Sighting(record, since=time.monotonic(), has_changed=last is not None)
        return self._sightings[name]

    def _renew(self) -> None:
        with self._renewing, writing(self._guarded):
            if self._is_lost:
                return
            began = time.monotonic()
            is_there = self._own.kind is not None
            may_have_run_out = self._age() > self._holder.lease_seconds
            if not is_there and (may_have_run_out or self._other_names()):  # else the directory was only cleared
                self._is_lost = True
                return
            self._own.replace(self._holder.new_record())
            was_open_to_others = not is_there or self._age() > self._holder.lease_seconds
            if was_open_to_others and self._other_names():
                self._is_lost = True
            self._renewed = began

    def _renew_until_released(self) -> None:
        pause = self._holder.lease_seconds / _RENEWALS_PER_LEASE
        while not self._is_lost and not self._released.wait(pause):
            with contextlib.suppress(InputError, JobError):  # an outage costs the lease only if somebody takes it
                self._renew()
        with contextlib.suppress(OSError, InputError, JobError):
            self._own.remove()
