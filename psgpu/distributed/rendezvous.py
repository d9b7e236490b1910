"""How the launchers that torchrun has started find each other, through its key-value store."""

import contextlib
import datetime
import os
import time
import uuid
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

from psgpu.distributed.value_codec import decode, encode
from psgpu.errors import JobError

Value = TypeVar("Value")


def torchrun_store(timeout: float, host: bool = False) -> dist.TCPStore:
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, None, host, datetime.timedelta(seconds=timeout), wait_for_workers=False)


class Rendezvous:
    """One launcher's side. A launcher has no torch, so its first worker holds this for it."""

    def __init__(self, timeout: float) -> None:
        self._rank = int(os.environ["RANK"])
        self._size = int(os.environ["WORLD_SIZE"])
        self._timeout = timeout
        self._round = 0
        agent_hosts_store = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        with self._waiting_for("torchrun's store"):
            self._store = torchrun_store(timeout, host=self._rank == 0 and not agent_hosts_store)
        # After a restart the store may still hold an earlier attempt's keys, so each attempt has a prefix of its own.
        self.prefix = self._offer_prefix() if self._rank == 0 else self._ask_for_prefix()

    def gather(self, own: Value) -> list[Value]:
        """Return every launcher's value. All make the same calls."""
        self._round += 1
        key = f"{self.prefix}/{self._round}"
        with self._waiting_for("torchrun's store"):
            self._store.set(f"{key}/{self._rank}", encode(own))  # type: ignore[arg-type]
        values = []
        for rank in range(self._size):
            with self._waiting_for(f"the launcher of rank {rank}"):
                encoded = self._store.get(f"{key}/{rank}")
            values.append(decode(encoded))
        with self._waiting_for("the other launchers"):
            self._store.set(f"{key}/read/{self._rank}", "")
            if self._rank == 0:  # it may host the store, so it leaves last
                self._store.wait([f"{key}/read/{rank}" for rank in range(self._size)])
        return values

    def _ask_for_prefix(self) -> str:
        """Post a fresh token. Only an answer under that token can be from this attempt's rank 0."""
        token = uuid.uuid4().hex
        with self._waiting_for("the launcher of rank 0"):
            self._store.set(f"psgpu/hello/{self._rank}", token)
            prefix = self._store.get(f"psgpu/answer/{token}").decode()
            self._store.set(f"{prefix}/joined/{self._rank}", "")
        return prefix

    def _offer_prefix(self) -> str:
        """Answer each rank's token until it has joined. The first token seen may be an earlier attempt's."""
        prefix = uuid.uuid4().hex
        deadline = time.monotonic() + self._timeout
        for rank in range(1, self._size):
            with self._waiting_for(f"the launcher of rank {rank}"):
                while not self._store.check([f"{prefix}/joined/{rank}"]):
                    token = self._store.get(f"psgpu/hello/{rank}").decode()
                    self._store.set(f"psgpu/answer/{token}", prefix)
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    time.sleep(0.02)
        return prefix

    @contextlib.contextmanager
    def _waiting_for(self, peer: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TimeoutError):
            address = f"port {os.environ['MASTER_PORT']} of {os.environ['MASTER_ADDR']}"
            raise JobError(
                f"lost touch with {peer}, or heard nothing in {self._timeout:g} s, through {address}"
            ) from None
