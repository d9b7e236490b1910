"""A launcher's side of a job whose processes have been started. Under torchrun, the first launcher leads."""

import contextlib
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import xxhash

from psgpu.checkpoint.manifest import ROOT_SCOPE
from psgpu.client.connection import Shards
from psgpu.client.held_lease import HeldLease
from psgpu.config.job import JobConfig
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError, JobError, warn
from psgpu.job.cluster import Cluster
from psgpu.job.output import Output
from psgpu.job.report.display import Display
from psgpu.job.report.history import History
from psgpu.job.resolve.continuity import keeps_tables
from psgpu.job.resolve.request import Origin
from psgpu.job.resolve.resolution import Files, make_task
from psgpu.job.worker_processes import Crew
from psgpu.process.children import Child, Children
from psgpu.rpc.access import Credentials
from psgpu.worker.job_plan import Done, JobState, Note, Seat, Start, Task, best_epoch

SUMMARY_VERSION = 1
_FEW_KEYS = 0.1
Result = tuple[dict[str, Any], dict[str, Any]]  # the root scope and the summary


class _Launcher(NamedTuple):
    machine: int
    workers: int
    readers: int
    shards: int
    token: str


class Run:
    """The output is untouched until all that can be checked has been."""

    def __init__(
        self, config: JobConfig, origin: Origin, cluster: Cluster, output: Output, children: Children, crew: Crew
    ) -> None:
        self._config, self._origin, self._cluster = config, origin, cluster
        self._output, self._children, self._crew = output, children, crew

    def run(self, files: Files, servers: list[Child], gpus: Sequence[int | None], cpus: int) -> Result:
        config, crew = self._config, self._crew
        own = _Launcher(
            self._cluster.machine, max(1, config.workers or 0), config.readers or 1, len(servers), secrets.token_hex(16)
        )
        launchers: list[_Launcher] = crew.gather(own)
        self._start_servers(servers, launchers)
        task = make_task(
            config, self._origin, files, sum(one.workers for one in launchers), max(one.readers for one in launchers)
        )
        finished = self._output.summary() if config.resume else None
        self._agree(task, finished is not None)
        if finished is not None:
            return _stored_scope(task), finished
        crew.prepare(task, self._seats(launchers, gpus, max(1, cpus // len(gpus))))
        addresses = tuple(address for part in crew.gather(self._children.one_from_each(servers)) for address in part)
        credentials = Credentials.of(config) if config.servers else Credentials(launchers[0].token)
        if self._cluster.rank == 0:
            return self._lead(task, config.servers or addresses, credentials)
        start = crew.gather(None)[0]._replace(credentials=credentials)
        if self._output.job() != start.job:
            raise InputError(
                f"--output {config.output} is not the directory that rank 0 writes to. All machines must share it."
            )
        self._train(task, start, None)
        crew.gather(None)  # this machine's servers stay until the leader has finished
        return {}, {}

    def _lead(self, task: Task, addresses: tuple[str, ...], credentials: Credentials) -> Result:
        config, job = task.config, task.state.job or self._output.job()
        with Shards(addresses, config.timeout, credentials) as shards:
            check_layouts(
                task.descriptor, shards.descriptor(), config.fleet_desc or "this job", f"server {addresses[0]}"
            )
            with HeldLease(shards, job, f"output {config.output}", task.descriptor.text) as held:
                start = Start(
                    addresses, credentials, job, held.lease.generation, keeps_tables(task, shards, job, addresses)
                )
                self._output.prepare(task, start)
                warn(task.descriptor.warning)
                warn(self._origin.warning)
                self._crew.gather(start._replace(credentials=Credentials()))
                first, profiles = self._train(task, start, held)
                assert first.state
                summary = _summary(task, first.state, shards) | {"workers": profiles}
                self._crew.gather(None)
                if task.predicting:
                    _finish_predictions(task, first.state)
                if config.servers:
                    shards.call_all("RenewLease", held.lease)  # a replaced run must not mark its successor's output
                self._output.finish(summary)
        return first.root_scope or {}, summary

    def _train(self, task: Task, start: Start, held: HeldLease | None) -> tuple[Done, list[dict[str, Any]]]:
        with contextlib.ExitStack() as stack:
            inferred = (task.format.tabular or task.format.name == "libsvm") and None in (
                self._config.dense,
                self._config.sparse,
            )
            display = stack.enter_context(contextlib.closing(Display(task, inferred))) if held else None
            history = stack.enter_context(contextlib.closing(History(task))) if held else None

            def hear(event: Any) -> None:
                if display and history:
                    display.show(event)
                    if not isinstance(event, Note):
                        history.add(event)

            stack.enter_context(self._stopping_on_sigterm())
            reports = self._crew.run(start, hear, held.check if held else lambda: None)
        if reports[0].state and reports[0].state.place:
            raise JobError(f"stopped by SIGTERM. --resume goes on from the checkpoint in {task.output / 'checkpoint'}")
        everyone = self._crew.gather([report.profile for report in reports])
        return reports[0], [profile for part in everyone for profile in part]

    @contextlib.contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        """The first signal asks for a checkpoint. A second one gets the usual treatment."""
        if not self._config.checkpoint or threading.current_thread() is not threading.main_thread():
            yield
            return

        def stop(*_: Any) -> None:
            signal.signal(signal.SIGTERM, previous)
            self._crew.stop()

        previous = signal.signal(signal.SIGTERM, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _start_servers(self, servers: list[Child], launchers: list[_Launcher]) -> None:
        first, total = (sum(one.shards for one in part) for part in (launchers[: self._cluster.rank], launchers))
        for shard, server in enumerate(servers, first):
            near = self._cluster.one_machine
            listen = f"unix:{self._children.directory}/shard-{shard}" if near else f"{self._cluster.network()[1]}:0"
            settings: dict[str, Any] = {
                "seed": self._config.seed,
                "threads": self._config.server_threads,
                "insecure": True,
            }
            server.send(
                (
                    ServerConfig(listen=listen, shard=f"{shard}/{total}", **settings),
                    self._origin.descriptor,
                    True,
                    launchers[0].token,
                )
            )

    def _agree(self, task: Task, finished: bool) -> None:
        shared = ("seed", "epochs", "shuffle", "hidden", "dense_lr", "pipeline_stages", "accumulate_steps", "device")
        parts = {
            "data": task.state.data,
            "descriptor": task.descriptor.text,
            "schema": asdict(task.schema),
            "batch or pass size": (task.batch_size, task.pass_size),
            "options": [getattr(task.config, name) for name in shared],
            "checkpoint (all machines must share --output)": (
                task.checkpoint and task.checkpoint.manifest.id,
                finished,
            ),
        }
        everyone = self._crew.gather(
            {name: xxhash.xxh3_64_hexdigest(repr(part).encode()) for name, part in parts.items()}
        )
        for rank, digests in enumerate(everyone):
            for name in (name for name in parts if digests[name] != everyone[0][name]):
                raise InputError(f"torchrun's ranks 0 and {rank} differ in their {name}")

    def _seats(self, launchers: list[_Launcher], gpus: Sequence[int | None], cpus: int) -> list[Seat]:
        stages, machine, before = (
            self._config.pipeline_stages or 1,
            self._cluster.machine,
            launchers[: self._cluster.rank],
        )
        first, machines = stages * sum(one.workers for one in before), len({one.machine for one in launchers})
        first_here, here = (sum(one.workers for one in part if one.machine == machine) for part in (before, launchers))
        return [
            Seat(first + i, gpu, cpus, (machine, machines), (first_here + i // stages, here), self._crew.meeting)
            for i, gpu in enumerate(gpus)
        ]


def _stored_scope(task: Task) -> dict[str, Any]:
    import safetensors.numpy

    return (
        safetensors.numpy.load(task.checkpoint.read(ROOT_SCOPE)) if task.checkpoint and "progress" in task.parts else {}
    )


def _summary(task: Task, state: JobState, shards: Shards) -> dict[str, Any]:
    epochs = [
        {end.phase: end.metrics for end in state.ended if end.epoch == epoch + 1}
        for epoch in range(state.ended[-1].epoch)
    ]
    sizes, kept = shards.sizes(), best_epoch(state.ended) if task.config.early_stop else len(epochs)
    summary = {
        "version": SUMMARY_VERSION,
        **epochs[kept - 1],
        "tables": {str(table.id): sizes[table.id] for table in task.descriptor.tables},
    }
    summary |= {"best_epoch": kept} if task.config.early_stop else {}
    return summary | ({} if state.keys_found is None else {"keys_found": state.keys_found}) | {"epochs": epochs}


def _finish_predictions(task: Task, state: JobState) -> None:
    from psgpu.dump.predictions import merge_parts  # pyarrow is slow to import

    merge_parts(task.output, task.workers)
    if state.keys_found is not None and state.keys_found < _FEW_KEYS:
        warn(
            f"only {state.keys_found:.1%} of the data's keys are in the checkpoint. Are its "
            "values written as in training?"
        )
