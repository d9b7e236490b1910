"""Whether the server at an address is still the one that a connection has known."""

import threading

from psgpu.errors import ServiceError, warn
from psgpu.protos import service_pb2 as pb


class ServerIdentity:
    """Safe from any thread. Servers of the first release name no instance, and so never seem to restart."""

    def __init__(self, address: str, tolerates_loss: bool) -> None:
        """If it `tolerates_loss`, a server that comes back without its rows brings a warning and no error."""
        self.known: pb.DescribeReply | None = None
        self.instance = ""
        self._address = address
        self._tolerates_loss = tolerates_loss
        self._writes = 0  # the most that the server has owned to
        self._lock = threading.Lock()

    def note_writes(self, writes: int) -> None:
        with self._lock:
            self._writes = max(self._writes, writes)

    def accept(self, reply: pb.DescribeReply, instance_when_asked: str) -> bool:
        """Take the server's new description, or raise if that is of something else.

        Returns False if the reply may be older than what another thread has learnt meanwhile.
        """
        with self._lock:
            if reply.instance != self.instance:
                if self.instance != instance_when_asked:
                    return False
                if self.known:
                    self._check_after_restart(self.known, reply)
                self._writes = 0
            self.known = reply
            self.instance = reply.instance
            self._writes = max(self._writes, reply.writes)
            return True

    def _check_after_restart(self, old: pb.DescribeReply, new: pb.DescribeReply) -> None:
        has_same_tables = bool(old.tables_id) and new.tables_id == old.tables_id
        if not has_same_tables and (difference := _difference(old, new)):
            raise ServiceError(
                f"server {self._address} has come back as something else: {difference}. "
                "Restart it with its earlier options, or connect anew."
            )
        if has_same_tables and new.writes_at_start < self._writes:
            loss = f"without its last {self._writes - new.writes_at_start:,} writes, as after a power cut"
        elif old.tables_id and not has_same_tables:
            loss = "without the rows that it had: it has no --data-dir, or another"
        else:
            return
        if not self._tolerates_loss:
            raise ServiceError(
                f"server {self._address} has restarted {loss}. A job goes on from its last checkpoint with --resume."
            )
        warn(f"server {self._address} has restarted {loss}")


def _difference(old: pb.DescribeReply, new: pb.DescribeReply) -> str | None:
    if (new.shard, new.shards) != (old.shard, old.shards):
        return f"it is shard {new.shard}/{new.shards}, and was {old.shard}/{old.shards}"
    # A replica takes the seeds of each new base while it runs, so those that it had at first mean nothing.
    serves_publications = all(reply.read_only and reply.publication for reply in (old, new))
    new_tables = {table.id: table for table in new.tables}
    for was in old.tables:
        table = new_tables.get(was.id)
        if table is None:
            return f"it lacks table {was.id}"
        if table.width != was.width:
            return f"table {was.id} has width {table.width}, and had {was.width}"
        if table.row_words != was.row_words:
            return f"table {was.id} has another optimizer or accessor"
        if table.seed != was.seed and not serves_publications:
            return f"table {was.id} has another seed"
    return None
