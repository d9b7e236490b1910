"""psgpu's steps alone, on the CPU."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch

from psgpu.distributed.device import Device
from psgpu.native.threads import OpenMpTeam
from psgpu.worker.feed.dealing.host_dealing import HostDealing
from psgpu.worker.feed.dealing.steps import Step
from tools.bench.probe import Figures, run_probe
from tools.bench.step_rig import StepRig

_WARM_UP_BATCHES = 3


def steps(
    workload: str = "w",
    dim: int = 8,
    batch: int = 4096,
    hidden: list[int] | None = None,
    samples: int = 10**9,
    **options: Any,
) -> Figures:
    """Without `hidden`, time the embedding step alone. `rate` includes making the plans."""
    threads = OpenMpTeam(torch.get_num_threads())
    rig = StepRig(
        workload=workload,
        samples=samples,
        dim=dim,
        batch=batch,
        hidden=hidden,
        device=Device(torch.device("cpu")),
        threads=threads,
        options=options,
    )
    dealing = HostDealing(**rig.dealing_arguments, most_readers=threads.count, between_steps=threads)

    def all_steps() -> Iterator[Step]:
        for window in rig.windows(dealing):
            yield from window.steps

    for step in itertools.islice(all_steps(), _WARM_UP_BATCHES):
        rig.take(step)
    rig.timers.seconds |= {"deal": 0, "build": 0}
    began = time.perf_counter()
    for step in all_steps():
        rig.take(step)
    seconds = time.perf_counter() - began
    rig.check_trained()
    return {"rate": rig.samples / seconds, "plan_seconds": rig.timers.seconds["deal"] + rig.timers.seconds["build"]}


if __name__ == "__main__":
    run_probe(steps)
