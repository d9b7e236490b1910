"""Whether a checkpoint can consist of an earlier one's files, its *base*, and of the changes since."""

from collections.abc import Sequence

from psgpu.checkpoint import manifest
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.system.storage import Location, reading

# Past either limit all rows are written anew, which bounds a checkpoint's size and the time and memory to read it.
_MOST_CHANGED = 0.5  # of a table's keys, summed over the changes
_MOST_CHANGES = 32


def choose_base(
    root: Location, last: Checkpoint | None, descriptor: Descriptor, servers: Sequence[pb.DescribeReply]
) -> Checkpoint | None:
    """Return the newest checkpoint under `root`, or the `last` that was loaded or saved, if it will do."""
    known_since = {server.changes_since for server in servers}
    try:
        candidates = [manifest.open_checkpoint(root) if manifest.complete_numbers(root) else None, last]
        for base in filter(None, candidates):
            if known_since == {base.manifest.id} and _is_worth_it(base, descriptor, servers) and _is_intact(base):
                return base
    except InputError:
        pass  # the servers have all that a damaged one had
    return None


def _is_worth_it(base: Checkpoint, descriptor: Descriptor, servers: Sequence[pb.DescribeReply]) -> bool:
    records = {record.id: record for record in base.manifest.tables}
    table_ids = {table.id for table in descriptor.tables}
    if not all(table_id in records and len(records[table_id].shards) == len(servers) for table_id in table_ids):
        return False
    infos = [info for server in servers for info in server.tables if info.id in table_ids]
    changes_by_shard = [changes for table_id in table_ids for changes in records[table_id].changes]
    changed = sum(info.changed for info in infos) + sum(change.keys for own in changes_by_shard for change in own)
    has_few_files = max(map(len, changes_by_shard), default=0) < _MOST_CHANGES
    return has_few_files and changed <= _MOST_CHANGED * sum(info.keys for info in infos)


def _is_intact(base: Checkpoint) -> bool:
    """Whether its files have their sizes, and none was touched after the manifest. To read them would take too long."""
    with reading(base.directory):
        committed = (base.directory / manifest.MANIFEST).status()
        for file in base.manifest.files:
            status = (base.directory / file.name).status()
            if not (committed and status and status.size == file.size and status.modified <= committed.modified):
                return False
    return True
