"""What becomes of the rows that running servers hold when a job starts on them."""

from collections.abc import Sequence

from psgpu.errors import InputError
from psgpu.job.resolve.request import Request
from psgpu.protos.service_pb2 import DescribeReply


def keeps_rows(request: Request, job: str, addresses: Sequence[str], servers: Sequence[DescribeReply]) -> bool:
    """Whether the job trains on the rows as they are. Raises rather than drop or use rows without being told to."""
    options = request.options
    table_ids = {table.id for table in request.descriptor.tables}
    for address, server in zip(addresses, servers, strict=True):
        keys = sum(table.keys for table in server.tables if table.id in table_ids)
        if keys == 0 or _may_be_reset(request, job, server):
            continue
        if request.start.resumes:
            raise InputError(
                f"--resume: {_writer_name(server)} has written to server {address} since this job did, and resuming "
                "would undo that. Use empty servers, or start a new job with --init-from and --tables."
            )
        if not options.tables:
            raise InputError(
                f"server {address} holds {keys:,} keys already. Give --tables keep to train on them, "
                "or --tables replace."
            )
        if options.tables == "keep" and "tables" in (options.init_parts or ()):
            raise InputError(
                "--tables keep keeps the servers' rows, and --init-parts tables replaces them; give one of them"
            )
        return options.tables == "keep"
    return False


def _may_be_reset(request: Request, job: str, server: DescribeReply) -> bool:
    """Whether nothing is lost when the server's rows become those that the job starts from."""
    checkpoint = request.start.source_of("tables")
    if checkpoint and server.checkpoint == checkpoint.manifest.id:
        return True
    written_by_this_job = request.options.resume and server.writer == job
    if request.start.resumes:
        unchanged_since_loading = bool(server.checkpoint) and not server.writer  # it was restarted with --load
        return written_by_this_job or unchanged_since_loading
    # The job had written no checkpoint yet. With --tables keep, the rows that it began with exist nowhere else.
    return written_by_this_job and request.options.tables != "keep"


def _writer_name(server: DescribeReply) -> str:
    if not server.writer:
        return "somebody else"
    return "a client" if server.writer == "client" else f"job {server.writer[:8]}"
