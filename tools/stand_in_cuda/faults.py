"""What the stand-in finds wrong."""

import dataclasses
import enum
import json
from dataclasses import dataclass
from pathlib import Path

from tools.stand_in_cuda.places import calling_place


class FaultKind(enum.StrEnum):
    # On a GPU these go unnoticed, and spoil results now and then. Here they are noted, and the work goes on.
    RACE = "stream race"
    RECORD_STREAM = "freed without record_stream"
    PINNED = "pinned memory in flight"
    # These are noted and also raise.
    HOST_POINTER = "host pointer"
    MIXED_DEVICES = "mixed devices"
    NUMPY = "numpy of a device tensor"
    OUT_OF_BOUNDS = "kernel out of bounds"
    CAPTURE = "not permitted in a capture"
    FREED_GRAPH_INPUT = "freed graph input"
    COLLECTIVE = "unsupported collective"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    place: str  # file:line
    detail: str


class FaultLog:
    """It keeps the first fault of each kind at each place."""

    def __init__(self, path: str | None) -> None:
        self.found: list[Fault] = []
        self._path = path

    def note(self, kind: FaultKind, detail: str, place: str | None = None) -> None:
        fault = Fault(kind, place or calling_place(), detail)
        if any(earlier.kind == kind and earlier.place == fault.place for earlier in self.found):
            return
        self.found.append(fault)
        if self._path is not None:  # at once, because a launcher ends its workers by killing them
            with open(self._path, "a") as file:
                file.write(json.dumps(dataclasses.asdict(fault)) + "\n")

    def error(self, kind: FaultKind, detail: str, error_type: type[Exception] = RuntimeError) -> Exception:
        """Note the fault, and return the error to raise for it."""
        self.note(kind, detail)
        return error_type(f"{kind}: {detail}")


def read_faults(path: str | Path) -> list[Fault]:
    """Return what all processes have written to a `Settings.fault_file`."""
    if not Path(path).exists():
        return []
    records = map(json.loads, Path(path).read_text().splitlines())
    return [Fault(FaultKind(record["kind"]), record["place"], record["detail"]) for record in records]
