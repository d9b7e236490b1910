"""The launcher's side of a job whose processes have been started."""

import contextlib
from typing import Any

from psgpu.config.descriptor import Descriptor, check_layouts, parse_descriptor
from psgpu.config.job import JobConfig
from psgpu.data.files import DataFile
from psgpu.errors import warn
from psgpu.job.display import Display
from psgpu.job.lease import HeldLease
from psgpu.job.output import Output
from psgpu.job.processes import Child, Children
from psgpu.job.resolve import make_task
from psgpu.service.connection import Shards
from psgpu.worker.task import Done, PhaseEnd, Start, Task

SUMMARY_VERSION = 1


def run(
    config: JobConfig,
    descriptor: Descriptor,
    files: dict[str, list[DataFile]],
    output: Output,
    children: Children,
    workers: list[Child],
    servers: list[Child],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the root scope and the summary. The output is untouched until all that can be checked has been."""
    task = make_task(config, descriptor, files)
    for worker in workers:
        worker.send(task)
    ready = children.one_from_each([*workers, *servers])
    addresses = config.servers or tuple(ready[len(workers) :])

    with Shards(addresses, config.timeout) as shards:
        served = parse_descriptor(shards.descriptions[0].fleet_desc, f"server {addresses[0]}")
        check_layouts(descriptor, served, config.fleet_desc, f"server {addresses[0]}")
        with HeldLease(shards, output.job, task.config.output, descriptor.text) as held:
            output.prepare(task.config)
            warn(descriptor.warning)
            for worker in workers:
                worker.send(Start(addresses, output.job, held.lease.generation))
            ended, reports = _watch(task, children, workers, held)
            summary = _summary(task, ended, reports, shards)
            shards.call_all("RenewLease", held.lease)  # a replaced run must not mark its successor's output
            output.finish(summary)
    return reports[0].root_scope, summary


def _watch(task: Task, children: Children, workers: list[Child], held: HeldLease) -> tuple[list[PhaseEnd], list[Done]]:
    ended, reports = [], {}
    with contextlib.closing(Display(task)) as display:
        for child, message in children.messages(held.check):
            if isinstance(message, Done):
                reports[child.name] = message
                if len(reports) == len(workers):
                    break
                continue
            display.show(message)
            if isinstance(message, PhaseEnd):
                ended.append(message)
    return ended, [reports[worker.name] for worker in workers]


def _summary(task: Task, ended: list[PhaseEnd], reports: list[Done], shards: Shards) -> dict[str, Any]:
    epochs = [
        {end.phase: end.metrics for end in ended if end.epoch == epoch + 1} for epoch in range(task.config.epochs)
    ]
    parts = [table for reply in shards.describe() for table in reply.tables]
    tables = {
        str(table.id): {
            name: sum(getattr(part, name) for part in parts if part.id == table.id)
            for name in ("keys", "keys_with_embedx", "bytes")
        }
        for table in task.descriptor.tables
    }
    workers = [report.profile for report in reports]
    return {"version": SUMMARY_VERSION, **epochs[-1], "tables": tables, "epochs": epochs, "workers": workers}
