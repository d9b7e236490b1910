"""The stand-in's settings, which reach worker processes through the environment."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Literal, Self

_VARIABLE = "STAND_IN_CUDA"

Plant = Literal[
    "no_stream_waits",  # a stream does not wait for events, streams or collectives
    "no_host_waits",  # `synchronize` of an event or a stream does nothing
    "no_record_stream",
    "host_pointer",  # each Triton kernel gets a host copy of its first tensor
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    gpus: int = 1
    memory_bytes: int = 80 << 30  # of each GPU; it is reported, and not enforced
    run_kernels: bool = True  # if not, Triton kernels are skipped, and uninitialised memory holds zeros
    # Demand `record_stream` for every use on another stream, even if a wait has made it needless in this run.
    strict_record_stream: bool = False
    plant: Plant | None = None  # a fault to make on purpose, to see that it is found
    fault_file: str | None = None  # every process appends its faults to it

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))
