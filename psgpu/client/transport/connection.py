"""Calls to one server, which are repeated until they succeed or their time is up."""

import contextlib
import copy
import os
import random
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError

from psgpu.client.credentials import Credentials
from psgpu.client.transport.channels import Channels
from psgpu.client.transport.grpc_channel import Failure, Target
from psgpu.client.transport.server_identity import ServerIdentity
from psgpu.config.server_options import check_address
from psgpu.errors import InputError, LeaseError, ServiceError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import array_messages, wire

_ERROR_BY_STATUS = {
    grpc.StatusCode.NOT_FOUND: InputError,
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.FAILED_PRECONDITION: LeaseError,
    grpc.StatusCode.ABORTED: wire.ServerRestarted,
}
_PASSING_STATUSES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)
_ONCE_FOR_OLD_SERVERS = ("AcquireLease", "WriteRows", "Maintain", "Freeze")  # which would take a repeat for a new call
_LEAST_ATTEMPT_SECONDS = 20  # beyond this, an attempt gets half of the timeout, as pings do not find every lost call
_LONGEST_ATTEMPT_SECONDS = 1_000_000  # poll() and gRPC overflow at a timeout that stands for no limit
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_LONGEST_PING_SECONDS = 10
_PINGS_PER_TIMEOUT = 4  # so a dead connection is noticed when half of the time is left


@dataclass
class _Sender:
    """A name under which writes are numbered, so that a server applies a repeated or a late one only once.

    It has at most one write in flight.
    """

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_sequence: int = 0


class Connection:
    """One server, for any thread of the process that made it. Every error names the address."""

    def __init__(self, address: str, timeout: float, credentials: Credentials, tolerates_loss: bool = False) -> None:
        """Call `describe` first. `tolerates_loss` is that of ServerIdentity."""
        check_address(address)
        self.address = address
        self._timeout = timeout
        self._headers = credentials.metadata or ()
        ping_seconds = max(wire.LEAST_PING_SECONDS, min(_LONGEST_PING_SECONDS, timeout / _PINGS_PER_TIMEOUT))
        self._channels = Channels(Target(address, credentials, ping_seconds))
        self._identity = ServerIdentity(address, tolerates_loss)
        self._idle_senders: list[_Sender] = []
        self.pinned_instance = ""
        self._process = os.getpid()

    def pinned_to(self, instance: str) -> Self:
        """A view whose calls raise ServerRestarted once that instance is gone, for what a restart would spoil."""
        view = copy.copy(self)
        view.pinned_instance = instance
        return view

    def describe(self, timeout: float | None = None) -> pb.DescribeReply:
        """Raises if the server has come back as something else, or without what was written to it."""
        timeout = timeout or self._timeout
        return self._describe(timeout, deadline=time.monotonic() + timeout)

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """Return the reply. A refusal or a failure raises InputError, LeaseError or ServiceError.

        A write takes effect once, however often it is sent. For that, this sets the request's sender and sequence.
        """
        timeout = timeout or self._timeout
        deadline = time.monotonic() + timeout
        if method not in wire.NUMBERED:
            return self._call_across_restarts(method, request, timeout, deadline)
        sender = self._take_sender()
        try:
            request_type, _ = wire.METHODS[method]
            request.MergeFrom(request_type(sender=sender.name, sequence=sender.last_sequence))
            reply = self._call_across_restarts(method, request, timeout, deadline)
        finally:
            self._idle_senders.append(sender)
        self._identity.note_writes(reply.writes)
        return reply

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that made it."""
        return self._process != os.getpid()

    def check_process(self) -> None:
        if self.is_inherited:
            raise ServiceError(
                f"the connection to server {self.address} was made before this process was forked, and cannot be "
                "used here. Make a new one in the child."
            )

    def close(self) -> None:
        self._channels.close()

    def _take_sender(self) -> _Sender:
        try:
            sender = self._idle_senders.pop()
        except IndexError:
            sender = _Sender()
        sender.last_sequence += 1
        return sender

    def _describe(self, timeout: float, deadline: float) -> pb.DescribeReply:
        while True:
            instance = self._identity.instance
            reply: pb.DescribeReply = self._repeat("Describe", b"", self.pinned_instance, timeout, deadline)
            if self._identity.accept(reply, instance_when_asked=instance):
                break
        if reply.revision < wire.HEALING_REVISION and self._channels.target.ping_seconds:
            self._channels.stop_pinging()  # such a server would hang up in a long call
        return reply

    def _call_across_restarts(self, method: str, request: Any, timeout: float, deadline: float) -> Any:
        data = array_messages.serialize(request)
        if self.pinned_instance:
            return self._repeat(method, data, self.pinned_instance, timeout, deadline)
        while True:
            with contextlib.suppress(wire.ServerRestarted):
                return self._repeat(method, data, self._identity.instance, timeout, deadline)
            self._describe(timeout, deadline)

    def _repeat(self, method: str, request: bytes, instance: str, timeout: float, deadline: float) -> Any:
        """Send the request to that instance of the server, or with "" to any, until there is an answer."""
        self.check_process()
        headers = (*self._headers, (wire.INSTANCE_HEADER, instance)) if instance else self._headers
        may_repeat = self._may_repeat(method)
        longest_attempt = max(_LEAST_ATTEMPT_SECONDS, timeout / 2) if may_repeat else timeout
        longest_attempt = min(longest_attempt, _LONGEST_ATTEMPT_SECONDS)
        pause = _FIRST_PAUSE_SECONDS
        attempt = self._channels.call
        while True:
            began = time.monotonic()
            answer = attempt(method, request, headers, min(longest_attempt, deadline - began))
            if not isinstance(answer, Failure):
                return self._parse(method, answer)
            has_time = deadline - time.monotonic() > 2 * pause
            if not (has_time and answer.status in _PASSING_STATUSES and may_repeat):
                raise self._error(method, answer, timeout)
            # On a slow link a ping waits behind the message, and would end every attempt in the same way.
            may_be_slow = self._may_have_missed_ping(answer, seconds=time.monotonic() - began)
            attempt = self._channels.call_without_pings if may_be_slow else self._channels.call
            self._channels.closed.wait(pause * random.uniform(0.5, 1))  # so that clients do not all return at once
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _may_have_missed_ping(self, failure: Failure, seconds: float) -> bool:
        """It goes by the attempt's `seconds`, as the words for a missed ping differ between versions of gRPC."""
        return failure.status == grpc.StatusCode.UNAVAILABLE and 0 < self._channels.target.ping_seconds <= seconds

    def _may_repeat(self, method: str) -> bool:
        known = self._identity.known
        return method not in _ONCE_FOR_OLD_SERVERS or (known is not None and known.revision >= wire.HEALING_REVISION)

    def _parse(self, method: str, reply: bytes) -> Any:
        _, reply_type = wire.METHODS[method]
        try:
            return array_messages.parse(reply_type, reply)
        except DecodeError:
            raise ServiceError(f"server {self.address}: its answer to {method} is not psgpu's") from None

    def _error(self, method: str, failure: Failure, timeout: float) -> Exception:
        reason = failure.reason
        if failure.status == grpc.StatusCode.DEADLINE_EXCEEDED:
            reason = f"no answer to {method} in {timeout:g} s"
        elif failure.status == grpc.StatusCode.UNAVAILABLE:
            _, _, last_error = reason.rpartition("last error: ")
            reason = f"cannot be reached ({last_error})"
        elif failure.status == grpc.StatusCode.CANCELLED:
            reason = f"{method} was cancelled. The server is stopping, or messages take too long to travel"
        error_class = _ERROR_BY_STATUS.get(failure.status, ServiceError)
        return error_class(f"server {self.address}: {reason}")
