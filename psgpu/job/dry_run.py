"""`--dry-run`: all checks of a job's start that need no other process, and then its plan in words."""

from psgpu.config.job import JobOptions
from psgpu.job.cluster import Cluster
from psgpu.job.output import Output
from psgpu.job.report.changed_settings import report_changed_settings
from psgpu.job.report.description import dry_run_lines
from psgpu.job.report.summary import warn_of_unused_settings
from psgpu.job.resolve.data_source import DataSource, Files, inspect_data
from psgpu.job.resolve.placement import Placement
from psgpu.job.resolve.request import Request
from psgpu.job.resolve.resolution import resolve
from psgpu.process.failures import reportable


def dry_run(
    request: Request, placement: Placement, cluster: Cluster, files: Files, inspected: DataSource | None, output: Output
) -> None:
    """`inspected` is what is known of the files already, if anything."""
    source = inspected or inspect_data(request, files)
    plan = resolve(request, placement, source, workers=placement.workers * cluster.size, readers=placement.readers)
    if plan.uses_running_servers:
        _check_credentials(request.options)
    from psgpu.worker.dense.rehearsal import rehearse  # it imports torch, which wrong data need not wait for

    try:
        rehearse(plan)
    except Exception as error:
        if placement.in_process:
            raise
        raise reportable(error) from None  # as from a worker's process
    output.settings_texts(plan)  # it may refuse an option
    warn_of_unused_settings(plan, request)
    print(*dry_run_lines(plan, placement, request), *report_changed_settings(plan, request), sep="\n")


def _check_credentials(options: JobOptions) -> None:
    """Read the files that the run would connect with."""
    from psgpu.client.credentials import Credentials  # gRPC is slow to import
    from psgpu.rpc.access import read_tls_files

    credentials = Credentials.of(options)
    read_tls_files(ca=credentials.tls_ca, cert=credentials.tls_cert, key=credentials.tls_key)
