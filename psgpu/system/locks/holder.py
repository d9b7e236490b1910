"""Who holds a lock, as the lock's file records it, and what every kind of lock can do."""

import abc
import json
import os
import socket
import uuid
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from psgpu.errors import JobError
from psgpu.system.storage import Location

LONGEST_LEASE_SECONDS = 30.0
_FORMAT = {"format": "psgpu-lock", "version": 1}


@dataclass(frozen=True, kw_only=True)
class Holder:
    role: str = "another writer"  # such as "a running server"
    host: str = ""
    process: int = 0
    servers: str = ""  # those whose writer lease it has. The next holder of that lease may take the lock from it
    lease_seconds: float = LONGEST_LEASE_SECONDS  # in an object store, how long its record is good for

    def __str__(self) -> str:
        return f"{self.role} (process {self.process} on {self.host})" if self.process else self.role

    @classmethod
    def this_process(cls, role: str, servers: str, lease_seconds: float) -> Self:
        return cls(
            role=role, host=socket.gethostname(), process=os.getpid(), servers=servers, lease_seconds=lease_seconds
        )

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        """A record that is damaged, or not written yet, gives a holder without a name."""
        import msgspec  # only a writer that meets another needs it

        try:
            return msgspec.json.decode(record, type=cls)
        except (ValueError, msgspec.DecodeError):
            return cls()

    def new_record(self) -> bytes:
        """No two are equal."""
        return json.dumps(_FORMAT | asdict(self) | {"id": uuid.uuid4().hex}).encode() + b"\n"

    def replaces(self, other: "Holder") -> bool:
        """Whether the servers refuse the other's writes by now, so that it can commit nothing."""
        return bool(self.servers) and self.servers == other.servers


class Rival(NamedTuple):
    holder: Holder
    is_alive: bool  # False as long as that is not known


class Lock(abc.ABC):
    """A forked child does not hold its parent's."""

    def __init__(self, guarded: Location, holder: Holder) -> None:
        self._guarded = guarded
        self._holder = holder
        self._is_lost = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def check(self) -> None:
        """Raise if another writer is known to have taken it. This never waits."""
        if self._is_lost:
            raise JobError(f"{self._guarded}: this process has lost its lock, and another may be writing there")

    @abc.abstractmethod
    def confirm(self) -> None:
        """Like `check`, but it asks the storage where need be. For the moment before a commit."""

    @abc.abstractmethod
    def try_to_take(self) -> Rival | None:
        """Return None if it is now held."""

    @abc.abstractmethod
    def release(self) -> None:
        """It never raises, and does nothing unless the lock is held."""
