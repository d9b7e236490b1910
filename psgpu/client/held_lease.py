"""Holding the writer lease on every shard for as long as a job runs."""

import contextlib
import os
import socket
import threading
import time
from typing import Self

from psgpu.client.connection import Shards
from psgpu.errors import JobError
from psgpu.protos import service_pb2 as pb


class HeldLease:
    def __init__(self, shards: Shards, job: str, purpose: str, fleet_desc: str) -> None:
        self._shards, described = shards, shards.describe()
        now = time.time_ns() // 10**6  # so that a restarted server does not see an old trainer's generation again
        self.lease = pb.Lease(job=job, generation=max(now, *(1 + reply.generation for reply in described)))
        self._interval = min(2.0, min(reply.lease_seconds for reply in described) / 5)
        self._ended = threading.Event()
        self._error: Exception | None = None
        holder = f"job {job[:8]} ({purpose}, process {os.getpid()} on {socket.gethostname()})"
        request = pb.AcquireLeaseRequest(lease=self.lease, holder=holder, fleet_desc=fleet_desc)
        try:
            for connection in shards.connections:  # in order, so that of two rivals one wins them all
                connection.call("AcquireLease", request)
        except BaseException:
            self.__exit__()
            raise
        threading.Thread(target=self._renew, name="lease", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        for connection in self._shards.connections:
            with contextlib.suppress(JobError):  # it runs out by itself
                connection.call("ReleaseLease", self.lease, timeout=1)

    def check(self) -> None:
        if self._error:
            raise self._error

    def _renew(self) -> None:
        while not self._ended.wait(self._interval):
            try:
                self._shards.call_all("RenewLease", self.lease)
            except Exception as error:
                self._error = error
                return
