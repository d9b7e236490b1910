"""Whether memory, open files and disk use stay level."""

import contextlib
import os
import shutil
import statistics
from collections import defaultdict

from tools.bench.servers import status_bytes
from tools.soak.service import Service

_MOST_GROWTH = 1.25
_SLACK = {"MB": 8, "files": 4}  # that may come on top


class Levels:
    def __init__(self) -> None:
        self._samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)  # by what, and its unit

    def sample(self, service: Service) -> None:
        for program in service.programs:
            pid = program.process.pid
            with contextlib.suppress(OSError, IndexError):  # it has died, which another check reports
                self._samples[f"memory of {program.name}", "MB"].append(status_bytes(pid, "VmRSS") / 1e6)
                self._samples[f"open in {program.name}", "files"].append(len(os.listdir(f"/proc/{pid}/fd")))
        for disk in service.disks:
            self._samples[f"disk of {disk.name}", "MB"].append(shutil.disk_usage(disk).used / 1e6)
            file_count = sum(len(names) for _, _, names in os.walk(disk))
            self._samples[f"on disk of {disk.name}", "files"].append(file_count)

    def report(self) -> list[str]:
        """Print the median of each third of the run, and return what has grown from the second to the last."""
        grown = []
        for (what, unit), values in self._samples.items():
            bounds = [len(values) * third // 3 for third in range(4)]
            first, second, last = (statistics.median(values[bounds[i] : bounds[i + 1]]) for i in range(3))
            print(f"{what:30} {first:7.0f} {second:7.0f} {last:7.0f} {unit}")
            if last > _MOST_GROWTH * second + _SLACK[unit]:
                grown.append(what)
        return grown
