"""This launcher's place among those that torchrun has started."""

import os
from dataclasses import dataclass
from typing import Self

from psgpu.config.job import JobConfig
from psgpu.errors import InputError, warn

_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The defaults are those of a launcher that torchrun has not started."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the launchers of this machine
    local_size: int = 1
    machine: int = 0
    max_restarts: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
            machine=int(os.environ["GROUP_RANK"]),
            max_restarts=int(os.environ["TORCHELASTIC_MAX_RESTARTS"]),
        )

    @property
    def one_machine(self) -> bool:
        return self.size == self.local_size

    def allowing_restarts(self, config: JobConfig) -> JobConfig:
        """A restarted launcher cannot tell that it is one, so if torchrun may restart it, every attempt resumes."""
        if self.max_restarts and not self.one_machine and self.local_rank == 0 and os.getenv(_OWN_STORE) != "1":
            warn(f"torchrun's c10d rendezvous cannot take in a replaced machine without {_OWN_STORE}=1 on all machines")
        if not self.max_restarts or not config.checkpoint:
            return config
        if config.overwrite:
            raise InputError(
                "--overwrite would start afresh at each of torchrun's restarts. Remove the output instead."
            )
        return config.with_values({"resume": True})
