"""Train day after day through seeded faults, then as many days without any, and compare every bit.

It needs Linux, and root or user namespaces: its disks are small file systems in a mount namespace of its own.
The seed fixes the faults and their order. Where in the job each one lands depends on the machine.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import psgpu
from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from psgpu.client.shards import Shards
from tests.making import table_text
from tests.running import published
from tools.soak.days import remove_old_publications, start_day
from tools.soak.faults import Faults
from tools.soak.levels import Levels
from tools.soak.service import SHARDS, Program, Service, SoakFailure, wait_for

_DISK_SIZE = "128m"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_namespace:
        unshare = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--mount", "--map-root-user"]
        os.execvp("unshare", [*unshare, sys.executable, "-um", "tools.soak", "--in-namespace", *sys.argv[1:]])

    root = Path(tempfile.mkdtemp(prefix="psgpu-soak-"))
    try:
        _soak(root, options)
    except SoakFailure as failure:
        sys.exit(f"FAILED: {failure}\nThe logs are in {root}")
    shutil.rmtree(root)


def _soak(root: Path, options: argparse.Namespace) -> None:
    fleet_desc = root / "fleet.prototxt"
    fleet_desc.write_text(table_text(threshold=1))
    levels = Levels()
    with _service(root / "disturbed", fleet_desc) as service:
        days = _train_through_faults(service, fleet_desc, options, levels)
        disturbed = _result(service, days)
    with _service(root / "undisturbed", fleet_desc) as service:
        for day in range(days):
            _train_in_peace(start_day(service, day, fleet_desc, options.workers))
            remove_old_publications(service.publications)
        undisturbed = _result(service, days)

    for name, ours, theirs in zip(("keys", "rows", "history", "dense model"), disturbed, undisturbed, strict=True):
        if not np.array_equal(ours, theirs):
            raise SoakFailure(f"after {days} days, the runs differ in their {name}")
    print(f"After {days} days, {len(disturbed[0]):,} rows and the dense model have the bits of an undisturbed run.")
    if grown := levels.report():
        raise SoakFailure(f"not level: {', '.join(grown)}")


@contextlib.contextmanager
def _service(directory: Path, fleet_desc: Path) -> Iterator[Service]:
    disks = [directory / name for name in (*(f"shard-{shard}" for shard in range(SHARDS)), "jobs")]
    with contextlib.ExitStack() as stack:
        for disk in disks:
            disk.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "none", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        yield stack.enter_context(Service(fleet_desc, disks, logs=directory))


def _train_in_peace(job: Program) -> None:
    job.process.communicate(timeout=600)
    if job.process.returncode:
        raise job.failure()


def _train_through_faults(service: Service, fleet_desc: Path, options: argparse.Namespace, levels: Levels) -> int:
    """Return the number of days that it took. The first has no faults, and gives the replica its base."""
    _train_in_peace(start_day(service, 0, fleet_desc, options.workers))
    service.start_readers()
    faults = Faults(service, options.seed, options.faults)
    resumptions = 0
    for day in itertools.count(1):
        job = start_day(service, day, fleet_desc, options.workers)
        try:
            resumptions += _disturb_until_done(job, service, faults, options.faults, levels)
        finally:
            job.process.kill()
        _check_replica(service)
        remove_old_publications(service.publications)
        if faults.counts.total() == options.faults:
            break
    print(f"Faults: {dict(faults.counts)}")
    print(f"Jobs were resumed {resumptions} times, each after a full disk or their own kill.")
    print("The replica equalled the last publication at the end of each day.")
    _end_clients(service)
    return day + 1


def _disturb_until_done(job: Program, service: Service, faults: Faults, most_faults: int, levels: Levels) -> int:
    """Return how often the job had to be resumed."""
    resumptions = 0
    while True:
        _wait_for_progress(job, service)
        service.check_running()
        if job.process.poll() is None:
            if faults.counts.total() < most_faults:
                levels.sample(service)
                description = faults.strike(job)
                print(f"{time.strftime('%X')} {faults.counts.total():4} {description}")
            continue
        job.process.communicate()
        if "Traceback" in job.log.read_text() or (job.process.returncode and not faults.excuse(job)):
            raise job.failure()
        if job.process.returncode == 0:
            return resumptions
        resumptions += 1
        job.start()


def _wait_for_progress(job: Program, service: Service) -> None:
    """Wait until the job has ended, or has written to every shard: a fault should meet a job at work."""
    before = service.writes()

    def has_progressed() -> bool:
        return all(now > earlier for now, earlier in zip(service.writes(), before, strict=True))

    wait_for(f"{job.name} to go on", lambda: job.process.poll() is not None or has_progressed())


def _check_replica(service: Service) -> None:
    """Compare it with the publications' files, as read by pyarrow alone."""
    assert service.replica
    newest = open_checkpoint(service.publications).manifest.id
    expected = published(service.publications)
    with Shards(service.replica.address, 60) as replica, psgpu.Client(service.replica.address) as client:
        wait_for("the replica to catch up", lambda: replica.describe()[0].publication == newest)
        served = client.pull(np.array(list(expected), np.uint64), counts=True)
        has_no_others = replica.sizes()[0]["keys"] == len(expected)
    wanted = np.zeros_like(served)
    for row, values in zip(wanted, expected.values(), strict=True):
        row[: len(values)] = values  # a row without embedx is shorter
    if not (expected and has_no_others and np.array_equal(served, wanted)):
        raise SoakFailure("the replica differs from the last publication")


def _end_clients(service: Service) -> None:
    for client in service.clients:
        client.process.communicate(timeout=60)
        printed = client.log.read_text().strip()
        if client.process.returncode or not printed.isdecimal():  # a warning counts too
            raise client.failure()
        print(f"The {client.name} made {int(printed):,} pulls without an error.")


def _result(service: Service, days: int) -> list[np.ndarray]:
    root_scope = open_checkpoint(service.disks[-1] / f"day-{days - 1}").read(ROOT_SCOPE)
    return [*service.rows(), np.frombuffer(root_scope, np.uint8)]


if __name__ == "__main__":
    main()
