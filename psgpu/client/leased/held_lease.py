"""Holding the writer lease on every shard for as long as a job runs."""

import contextlib
import os
import socket
import threading
import time
from typing import Self

from psgpu.client.shards import Shards
from psgpu.client.transport.connection import Connection
from psgpu.errors import JobError
from psgpu.protos import service_pb2 as pb

_LONGEST_RENEWAL_SECONDS = 2.0
_RENEWALS_PER_LEASE = 5


class HeldLease:
    """Acquires the lease, and renews it in the background until it is released. Writes must carry `lease`."""

    def __init__(self, shards: Shards, job: str, purpose: str, fleet_desc: str) -> None:
        """Servers name the `purpose` to those whom they refuse, and use the rates and thresholds of `fleet_desc`."""
        self._shards = shards
        descriptions = shards.describe()
        # A restarted server may have forgotten its generation. The clock keeps it from seeing an old trainer's again.
        milliseconds = time.time_ns() // 1_000_000
        highest_generation = max(reply.generation for reply in descriptions)
        self.lease = pb.Lease(job=job, generation=max(milliseconds, highest_generation + 1))
        lease_seconds = min(reply.lease_seconds for reply in descriptions)
        self._renewal_seconds = min(_LONGEST_RENEWAL_SECONDS, lease_seconds / _RENEWALS_PER_LEASE)
        self._released = threading.Event()
        self._error: Exception | None = None
        holder = f"job {job[:8]} ({purpose}, process {os.getpid()} on {socket.gethostname()})"
        request = pb.AcquireLeaseRequest(lease=self.lease, holder=holder, fleet_desc=fleet_desc)
        try:
            for connection in shards.connections:  # in order, so that of two rivals one wins them all
                connection.call("AcquireLease", request)
        except BaseException:
            self.release()
            raise
        for connection in shards.connections:  # each by itself, so that one that is away does not cost the others
            threading.Thread(target=self._renew, args=(connection,), name="lease", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        self._released.set()
        for connection in self._shards.connections:
            with contextlib.suppress(JobError):  # it runs out by itself
                connection.call("ReleaseLease", self.lease, timeout=1)

    def check(self) -> None:
        """Raise the error of a failed renewal, if there was one."""
        if self._error:
            raise self._error

    def _renew(self, connection: Connection) -> None:
        while not self._released.wait(self._renewal_seconds):
            try:
                connection.call("RenewLease", self.lease)
            except Exception as error:
                self._error = error
                return
