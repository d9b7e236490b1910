"""A launcher's side of a job whose processes have been started.

Under torchrun there are several launchers. The first one leads: it holds the lease, writes the output and shows the
progress. The others follow, and only watch their own processes.
"""

import contextlib
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from psgpu.client.credentials import Credentials
from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.shards import Shards
from psgpu.config.options import size_bytes
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.config.server_options import ServerConfig
from psgpu.dump.output_directory import JOB_ID, SUMMARY
from psgpu.errors import InputError, JobError, LeaseError, warn
from psgpu.job.cluster import Cluster
from psgpu.job.first_files import inspect_first_files
from psgpu.job.interfaces import cluster_interface
from psgpu.job.launchers import Launcher, check_same_plan, worker_ranks
from psgpu.job.output import Output
from psgpu.job.own_server import Listening, Serve
from psgpu.job.report.changed_settings import report_changed_settings
from psgpu.job.report.display import Display
from psgpu.job.report.history import History
from psgpu.job.report.summary import make_summary, warn_of_other_thresholds, warn_of_unused_settings
from psgpu.job.resolve.data_source import DataSource, Files, inspect_data
from psgpu.job.resolve.placement import Placement
from psgpu.job.resolve.request import Request
from psgpu.job.resolve.resolution import resolve
from psgpu.job.resolve.served_rows import keeps_rows
from psgpu.job.result import JobResult
from psgpu.job.worker_processes import Workers
from psgpu.process.children import Child, Children
from psgpu.system.shared_storage import LONGEST_DELAY_SECONDS, catch_up, wait_until_seen
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase
from psgpu.worker.messages import Done, Event, Note, Start

_SAME_SIGNAL_SECONDS = 5  # Slurm and systemd signal every process of a job, and torchrun then passes its own signal on


class Run:
    """The output is untouched until all that can be checked has been."""

    def __init__(
        self,
        request: Request,
        placement: Placement,
        cluster: Cluster,
        *,
        output: Output,
        children: Children,
        workers: Workers,
        servers: Sequence[Child],
    ) -> None:
        self._request = request
        self._options = request.options
        self._placement = placement
        self._cluster = cluster
        self._output = output
        self._children = children
        self._workers = workers
        self._servers = servers

    def run(self, files: Files, inspected: DataSource | None) -> JobResult:
        """`inspected` is what is known of the files already, if anything."""
        launchers = self._workers.gather(self._own_launcher())
        self._configure_servers(launchers)
        source = self._agree_on_first_files(inspected) if inspected else inspect_data(self._request, files)
        plan = resolve(
            self._request,
            self._placement,
            source,
            workers=sum(launcher.workers for launcher in launchers),
            readers=max(launcher.readers for launcher in launchers),
        )
        if self._options.resume:
            catch_up(plan.output / SUMMARY)
        earlier_summary = self._output.summary() if self._options.resume else None
        check_same_plan(plan, finished=earlier_summary is not None, workers=self._workers)
        if earlier_summary is not None:
            return JobResult(_stored_root_scope(plan), earlier_summary)

        ranks = worker_ranks(launchers, self._cluster.rank, self._placement, self._workers.rendezvous_prefix)
        self._workers.prepare(plan, ranks)
        addresses = self._addresses_of_own_servers()
        credentials = Credentials(launchers[0].token)
        if plan.uses_running_servers:
            addresses = self._options.servers
            credentials = Credentials.of(self._options)
        if self._cluster.rank == 0:
            return self._lead(plan, addresses, credentials)
        self._follow(plan, credentials)
        return JobResult({}, {})

    def _agree_on_first_files(self, own: DataSource) -> DataSource:
        """Each launcher may have found other ones. The leader's count."""
        files = self._workers.gather(own.files[Phase.TRAIN])[0]
        return own if files == own.files[Phase.TRAIN] else inspect_first_files(self._request, files)

    def _own_launcher(self) -> Launcher:
        return Launcher(
            machine=self._cluster.machine,
            workers=self._placement.workers,
            readers=self._placement.readers,
            shards=len(self._servers),
            token=secrets.token_hex(16),
        )

    def _configure_servers(self, launchers: Sequence[Launcher]) -> None:
        first = sum(launcher.shards for launcher in launchers[: self._cluster.rank])
        total = sum(launcher.shards for launcher in launchers)
        cache_bytes = size_bytes("cache_memory", self._options.cache_memory)
        for shard, server in enumerate(self._servers, first):
            if self._cluster.one_machine:
                listen = f"unix:{self._children.directory}/shard-{shard}"
            else:
                listen = f"{cluster_interface().host}:0"
            config = ServerConfig(
                listen=listen,
                shard=f"{shard}/{total}",
                seed=self._options.seed,
                threads=self._options.server_threads,
                data_dir=self._options.table_dir,
                cache_memory=None if cache_bytes is None else str(cache_bytes // len(self._servers)),
                insecure=True,  # it has a token, and no TLS
            )
            server.send(Serve(config, self._request.descriptor, token=launchers[0].token))

    def _addresses_of_own_servers(self) -> tuple[str, ...]:
        """Wait until those of all launchers listen."""
        by_launcher = self._workers.gather(self._children.one_from_each(self._servers, Listening))
        return tuple(server.address for servers in by_launcher for server in servers)

    def _lead(self, plan: JobPlan, addresses: tuple[str, ...], credentials: Credentials) -> JobResult:
        job = plan.state.job or self._output.job_id()
        with Shards(addresses, plan.timeout, credentials) as shards:
            our_name = self._request.fleet_desc or "this job"
            check_layouts(plan.descriptor, shards.descriptor(), our_name, f"server {addresses[0]}")
            if plan.schedule.max_keys and not all(reply.revision for reply in shards.descriptions):
                raise InputError("--max-keys needs servers that can evict keys. Upgrade psgpu on them.")
            with HeldLease(shards, job, f"output {plan.output}", plan.descriptor.text) as held:
                start = Start(
                    servers=addresses,
                    credentials=credentials,
                    job=job,
                    generation=held.lease.generation,
                    keep_tables=keeps_rows(self._request, job, addresses, shards.describe()),
                )
                self._output.prepare(plan, start)
                warn_of_unused_settings(plan, self._request)
                warn_of_other_thresholds(plan, shards.descriptor())
                self._from_leader(replace(start, credentials=Credentials()))  # each launcher has its own

                def check_still_the_writer() -> None:
                    held.check()
                    self._output.check()

                with self._reporting(plan) as on_event:
                    reports = self._run_workers(plan, start, on_event, check=check_still_the_writer)
                with _after_training(plan):
                    summary = self._finish(plan, reports, shards)
                    if plan.uses_running_servers:
                        shards.call_all("RenewLease", held.lease)  # a replaced run must not mark its successor's output
                    self._output.finish(summary)
        return JobResult(reports[0].root_scope, summary)

    def _follow(self, plan: JobPlan, credentials: Credentials) -> None:
        leaders_start = self._from_leader(None)
        wait_until_seen(plan.output / JOB_ID, leaders_start.job_file, min(plan.timeout, LONGEST_DELAY_SECONDS))
        if self._output.job_id() != leaders_start.job:
            raise InputError(
                f"--output {self._options.output} is not the directory that rank 0 writes to. "
                "All machines must share it."
            )
        start = replace(leaders_start, credentials=credentials)
        reports = self._run_workers(plan, start, on_event=lambda event: None, check=lambda: None)
        self._gather_profiles(reports)  # this machine's servers stay until the leader has asked for their sizes

    def _from_leader(self, start: Start | None) -> Start:
        """The leader gives the message that starts the workers, and every launcher gets it."""
        leaders_start = self._workers.gather(start)[0]
        assert leaders_start
        return leaders_start

    def _run_workers(
        self, plan: JobPlan, start: Start, on_event: Callable[[Event], None], check: Callable[[], None]
    ) -> list[Done]:
        with self._pausing_on_sigterm(plan):
            reports = self._workers.run(start, on_event, check)
        state = reports[0].state
        if plan.watch or not (state and state.place):  # SIGTERM is a watching job's proper end
            return reports
        if not (state.passes or state.steps):
            raise JobError("stopped by SIGTERM before the first step")
        raise JobError(f"stopped by SIGTERM. --resume goes on from the checkpoint in {plan.output / 'checkpoint'}")

    def _gather_profiles(self, reports: Sequence[Done]) -> list[dict[str, Any]]:
        by_launcher = self._workers.gather([report.profile for report in reports])
        return [profile for profiles in by_launcher for profile in profiles]

    def _finish(self, plan: JobPlan, reports: Sequence[Done], shards: Shards) -> dict[str, Any]:
        """Let the other launchers go, complete the results, and return the summary."""
        state = reports[0].state
        assert state
        table_sizes = shards.sizes()
        try:
            profiles = self._gather_profiles(reports)
        except JobError as error:
            warn(f"the summary lacks the other machines' timings: {error}")
            profiles = [report.profile for report in reports]
        if Phase.PREDICT in plan.schedule.phases:
            _merge_predictions(plan)
        return make_summary(plan, state, profiles=profiles, table_sizes=table_sizes)

    @contextlib.contextmanager
    def _reporting(self, plan: JobPlan) -> Iterator[Callable[[Event], None]]:
        """Give a function that shows an event and adds it to the history."""
        display = Display(plan, self._placement, self._options)
        for line in report_changed_settings(plan, self._request):
            display.show(Note(line))
        with contextlib.closing(display), contextlib.closing(History(plan, self._options.tensorboard)) as history:

            def on_event(event: Event) -> None:
                display.show(event)
                history.add(event)

            yield on_event

    @contextlib.contextmanager
    def _pausing_on_sigterm(self, plan: JobPlan) -> Iterator[None]:
        """The first signal asks for a checkpoint. One that comes much later gets the usual treatment."""
        if not plan.schedule.checkpoints or threading.current_thread() is not threading.main_thread():
            yield
            return

        asked_at: float | None = None

        def pause(*_: Any) -> None:
            nonlocal asked_at
            if asked_at is None:
                asked_at = time.monotonic()
                self._workers.pause()
            elif time.monotonic() - asked_at > _SAME_SIGNAL_SECONDS:
                signal.signal(signal.SIGTERM, previous)
                signal.raise_signal(signal.SIGTERM)

        previous = signal.signal(signal.SIGTERM, pause)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)


def _stored_root_scope(plan: JobPlan) -> dict[str, Any]:
    if not plan.start.resumed:
        return {}
    from psgpu.worker.root_scope_arrays import stored_arrays  # it takes torch to read all types of tensors

    return stored_arrays(plan.start.resumed)


@contextlib.contextmanager
def _after_training(plan: JobPlan) -> Iterator[None]:
    """Have a failure say that it has not cost the model."""
    try:
        yield
    except LeaseError:
        raise  # the output is another run's now
    except JobError as error:
        if not plan.schedule.checkpoints:
            raise
        raise type(error)(
            f"{str(error).rstrip('.')}. The trained model is in {plan.output / 'checkpoint'}, and --resume completes "
            "the output."
        ) from None


def _merge_predictions(plan: JobPlan) -> None:
    from psgpu.dump.predictions import PARTS, merge_parts  # pyarrow is slow to import

    for worker in range(plan.topology.workers):
        part = plan.output / PARTS / str(worker)
        if not wait_until_seen(part):
            raise JobError(f"{part}: worker {worker} has written it, and this machine does not see it")
    merge_parts(plan.output, plan.topology.workers, plan.schema.targets)
