"""What the launchers of one job settle among themselves: their workers' ranks, and that they have the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from psgpu.errors import InputError
from psgpu.job.resolve.placement import Placement
from psgpu.job.worker_processes import Workers
from psgpu.worker.job_plan import JobPlan, Rank


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """What each tells the others at the start."""

    machine: int
    workers: int
    readers: int
    shards: int
    token: str  # the servers that the job starts require the first launcher's


def worker_ranks(launchers: Sequence[Launcher], own: int, placement: Placement, rendezvous_prefix: str) -> list[Rank]:
    """Return a rank for each worker process of launcher number `own`."""
    machine = launchers[own].machine
    first_worker = sum(launcher.workers for launcher in launchers[:own])
    first_on_machine = sum(launcher.workers for launcher in launchers[:own] if launcher.machine == machine)
    return [
        Rank(
            process=first_worker * placement.stages + process,
            worker=first_worker + process // placement.stages,
            device=device,
            cpus=placement.cpus_per_process,
            compute_threads=placement.compute_threads,
            readers=placement.readers,
            machine=machine,
            machines=len({launcher.machine for launcher in launchers}),
            worker_on_machine=first_on_machine + process // placement.stages,
            workers_on_machine=sum(launcher.workers for launcher in launchers if launcher.machine == machine),
            rendezvous_prefix=rendezvous_prefix,
        )
        for process, device in enumerate(placement.process_devices)
    ]


def check_same_plan(plan: JobPlan, finished: bool, workers: Workers) -> None:
    """Raise on every launcher if they differ in something that their workers must share."""
    checkpoint = plan.start.checkpoint
    parts = {
        "data": plan.state.data,
        "descriptor": plan.descriptor.text,
        "schema": plan.schema,
        "batch or pass size": (plan.data.batch_size, plan.data.pass_size),
        "options": (
            plan.seed,
            plan.schedule.epochs,
            plan.data.shuffle,
            plan.model.arguments.get("hidden"),
            plan.step.rate,
            plan.step.micro_batches,
            plan.topology.stages,
            plan.topology.device,
        ),
        "checkpoint (all machines must share --output)": (checkpoint.manifest.id if checkpoint else None, finished),
    }
    everyone = workers.gather({name: xxhash.xxh3_64_hexdigest(repr(part).encode()) for name, part in parts.items()})
    for rank, digests in enumerate(everyone):
        for name in parts:
            if digests[name] != everyone[0][name]:
                raise InputError(f"torchrun's ranks 0 and {rank} differ in their {name}")
