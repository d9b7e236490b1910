"""Running a stage's commands within its time, and keeping what they print."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tools.bench.probe import ROOT

_SHOWN_LINES = 25  # of a failed command's output


class StageRun:
    """Safe from any thread. The files are up to date after each command, in case the machine is taken away."""

    def __init__(self, name: str, directory: Path, seconds: float, facts: Mapping[str, Any]) -> None:
        """All commands end within `seconds` from now. The `facts` begin the JSON file."""
        self._name = name
        self._deadline = time.monotonic() + seconds
        self._log = directory / f"{name}.log"
        self._figures = directory / f"{name}.json"
        self._report: dict[str, Any] = {**facts, "tasks": {}, "figures": {}}
        self._lock = threading.Lock()
        self.failed: list[str] = []
        directory.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")

    def run(self, task: str, command: Sequence[str], most_seconds: float = float("inf")) -> str | None:
        """Return the command's output, or None if it has failed or run out of time."""
        began = time.monotonic()
        seconds = min(most_seconds, self._deadline - began)
        result, output = _run(command, seconds) if seconds > 0 else ("not run, as the stage's time was up", "")
        spent = time.monotonic() - began
        with self._lock:
            with self._log.open("a") as log:
                log.write(f"=== {task}: {result}\n{output}\n")
            self._report["tasks"][task] = {"result": result, "seconds": round(spent, 1)}
            self._save()
            print(f"{self._name}, {task}: {result} ({spent:.0f} s)", flush=True)
            if result == "passed":
                return output
            self.failed.append(f"{self._name}/{task}")
            print(*output.splitlines()[-_SHOWN_LINES:], sep="\n", flush=True)
        return None

    def note(self, name: str, figure: float) -> None:
        with self._lock:
            self._report["figures"][name] = figure
            self._save()
            print(f"    {name}: {figure:,.2f}", flush=True)

    def _save(self) -> None:
        self._figures.write_text(json.dumps(self._report, indent=2) + "\n")


def _run(command: Sequence[str], seconds: float) -> tuple[str, str]:
    """Return how the command ended, and what it printed. It gets a process group, which is ended with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
        try:
            status = process.wait(seconds)
            result = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            result = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return result, output.read()
