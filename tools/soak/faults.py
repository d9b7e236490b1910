"""The faults of a soak. Each is over when its method returns, though its victims may not have noticed yet."""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

from tests.running import children_of
from tools.soak.service import Program, Server, Service
from tools.soak.stalled_calls import stall_request

_STALLED_CALLS = 100
_FULL_DISK = re.compile("No space left|are free")
_BALLAST_BLOCK = bytes(1 << 16)


class Faults:
    def __init__(self, service: Service, seed: int, total: int) -> None:
        self.counts: Counter[str] = Counter()
        self._killed_trainer: object = None  # its process
        self._service = service
        self._total = total
        self._random = random.Random(seed)

    def strike(self, job: Program) -> str:
        """Cause the next fault, a moment from now. Returns its description."""
        weights = {
            self.kill_server: 22,
            self.stop_server: 5,
            self.kill_trainer: 6,
            self.pause_server: 12,
            self.pause_trainer: 8,
            self.reset: 22,
            self.lose_replies: 8,
            self.go_silent: 4,
            self.stall_calls: 5,
            self.fill_disk: 8,
        }
        (fault,) = self._random.choices(list(weights), list(weights.values()))
        time.sleep(self._random.uniform(0, 0.3))
        self.counts[fault.__name__] += 1
        return f"{fault.__name__}: {fault(job)}"

    def excuse(self, job: Program) -> bool:
        """Whether the job may have failed: only its own kill or a full disk is a reason."""
        last_line = job.log.read_text().splitlines()[-1]
        return job.process is self._killed_trainer or bool(_FULL_DISK.search(last_line))

    def kill_server(self, job: Program) -> str:
        return self._restart(signal.SIGKILL)

    def stop_server(self, job: Program) -> str:
        return self._restart(signal.SIGTERM)

    def kill_trainer(self, job: Program) -> str:
        """Its launcher or one of its workers."""
        self._killed_trainer = job.process
        choice = self._random.random()
        with contextlib.suppress(OSError):  # the job has just ended
            processes = [job.process.pid, *children_of(job.process)]
            os.kill(processes[int(choice * len(processes))], signal.SIGKILL)
        job.process.wait(120)
        return job.name

    def pause_server(self, job: Program) -> str:
        return self._pause(self._any_server())

    def pause_trainer(self, job: Program) -> str:
        return self._pause(job)

    def reset(self, job: Program) -> str:
        server = self._any_server()
        server.proxy.reset()
        return server.name

    def lose_replies(self, job: Program) -> str:
        """So calls take effect, and are repeated all the same."""
        server = self._any_server()
        server.proxy.lose_replies()
        time.sleep(0.3)
        server.proxy.reset()
        return server.name

    def go_silent(self, job: Program) -> str:
        """Only a keepalive can find this out."""
        server = self._any_server()
        server.proxy.go_silent()
        time.sleep(13)  # as long as the clients need. Faults in a row could rightly outlast their timeout
        return server.name

    def stall_calls(self, job: Program) -> str:
        server = self._any_server()
        with contextlib.ExitStack() as connections:
            for _ in range(_STALLED_CALLS):
                connections.enter_context(stall_request(server.address))
            time.sleep(self._random.uniform(0.5, 3))
        return server.name

    def fill_disk(self, job: Program) -> str:
        disk: Path = self._random.choice(self._service.disks)
        ballast = disk / "ballast"
        with ballast.open("wb", buffering=0) as file:
            deadline = time.monotonic() + self._random.uniform(1, 2)
            while time.monotonic() < deadline:  # it also takes the room that is freed meanwhile
                try:
                    file.write(_BALLAST_BLOCK)
                except OSError:
                    time.sleep(0.005)
        ballast.unlink()
        return disk.name

    def _any_server(self) -> Server:
        return self._random.choice(self._service.servers)

    def _restart(self, number: signal.Signals) -> str:
        """The last shard is spared after the first third, so that a leak of a long life shows."""
        servers = self._service.servers
        if self.counts.total() > self._total // 3:
            servers = [server for server in servers if server is not self._service.shards[-1]]
        server = self._random.choice(servers)
        server.process.send_signal(number)
        server.process.communicate(timeout=120)
        server.start()
        return server.name

    def _pause(self, program: Program) -> str:
        """All its processes. The longer pauses outlast a lease."""
        seconds = self._random.uniform(0.2, 4)
        with contextlib.suppress(ProcessLookupError):  # the job has just ended
            os.killpg(program.process.pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.killpg(program.process.pid, signal.SIGCONT)
        return f"{program.name} for {seconds:.1f} s"
