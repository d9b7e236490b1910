"""The processes of a soak: two durable shards, a replica and pulling clients, with proxies between them."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from psgpu.client.row_transfer import scan_rows
from psgpu.client.shards import Shards
from tests.running import command, free_ports
from tools.soak.proxy import Proxy

SHARDS = 2
TIMEOUT_SECONDS = 24  # of the trainer and the clients
_PATIENCE_SECONDS = 180


class SoakFailure(Exception):
    pass


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SoakFailure(f"waited {_PATIENCE_SECONDS} s for {what}")
        time.sleep(0.05)


class Program:
    """A command that can be started again. All that it prints goes to one log."""

    def __init__(self, name: str, arguments: list[str], logs: Path) -> None:
        self.name = name
        self.log = logs / f"{name}.log"
        self._arguments = arguments
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._arguments, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def failure(self) -> SoakFailure:
        last_lines = "\n".join(self.log.read_text().splitlines()[-5:])
        return SoakFailure(f"{self.name} has ended with status {self.process.returncode}:\n{last_lines}")


class Server(Program):
    def __init__(self, name: str, logs: Path, **options: Any) -> None:
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self._starts = 0
        super().__init__(name, command("serve", listen=self.address, **options), logs)
        self.proxy = Proxy(self.address)

    def start(self) -> None:
        super().start()
        self._starts += 1
        wait_for(f"{self.name} to listen", self._listens)

    def _listens(self) -> bool:
        if self.process.poll() is not None:
            raise self.failure()
        return self.log.read_text().count("listening on") == self._starts


class Service:
    """`disks` has a directory for each shard, and the last for the jobs' outputs and publications."""

    def __init__(self, fleet_desc: Path, disks: list[Path], logs: Path) -> None:
        self.disks = disks
        self.logs = logs
        self.publications = disks[-1] / "published"
        self.replica: Server | None = None
        self.clients: list[Program] = []
        self.shards = [
            Server(
                f"shard {shard}",
                logs,
                fleet_desc=fleet_desc,
                shard=f"{shard}/{SHARDS}",
                data_dir=disks[shard] / "rows",
                cache_memory="1M" if shard == 0 else None,  # one reads its rows from the disk
                lease_seconds=3,
            )
            for shard in range(SHARDS)
        ]
        self.addresses = ",".join(shard.proxy.address for shard in self.shards)
        self._direct = Shards([shard.address for shard in self.shards], _PATIENCE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._direct.close()
        for program in self.programs:
            with contextlib.suppress(ValueError):  # it has been waited for
                program.kill()

    @property
    def servers(self) -> list[Server]:
        return [*self.shards, self.replica] if self.replica else self.shards

    @property
    def programs(self) -> list[Program]:
        return [*self.servers, *self.clients]

    def start_readers(self) -> None:
        """A base must have been published."""
        self.replica = Server("replica", self.logs, follow=self.publications)
        for name, addresses in (
            ("client of shards", self.addresses),
            ("client of replica", self.replica.proxy.address),
        ):
            arguments = [sys.executable, "-m", "tools.soak.pulling_client", addresses, str(TIMEOUT_SECONDS)]
            self.clients.append(Program(name, arguments, self.logs))

    def check_running(self) -> None:
        for program in self.programs:
            if program.process.poll() is not None:
                raise program.failure()

    def writes(self) -> list[int]:
        """Of each shard. Raises if one has ever lost any that it had told of."""
        return [reply.writes for reply in self._direct.describe()]

    def rows(self) -> list[np.ndarray]:
        """All keys in order, and the bits of their rows and of their history."""
        batches = [batch for shard in range(SHARDS) for batch in scan_rows(self._direct, shard, table=0)]
        keys, rows, history = (np.concatenate(column) for column in zip(*batches, strict=True))
        order = np.argsort(keys)
        return [keys[order], rows[order].view(np.uint32), history[order].view(np.uint32)]
