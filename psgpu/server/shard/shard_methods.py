"""A shard's methods as its port sees them: who may call each, and which calls wait for each other."""

from functools import partial

from psgpu.rpc import array_messages, wire
from psgpu.server.port.calls import Headers, Method
from psgpu.server.port.gate import Gate
from psgpu.server.port.lane import Lane
from psgpu.server.shard.shard import Shard

# These calls wait for each other, and for compaction or a growing index. They must not hold up the others.
_WRITES = {*wire.NUMBERED, "CountRanks", "AcquireLease", "ReleaseLease"}


def methods_of(shard: Shard, gate: Gate, at_once: int) -> list[Method]:
    """That many reads are worked on `at_once`, and as many writes."""
    reads = Lane("read", at_once)
    writes = Lane("write", at_once)
    return [
        Method(
            name=name,
            check=partial(_check_headers, shard, gate, name),
            parse=partial(array_messages.parse, request_type),
            answer=getattr(shard, name),
            serialize=array_messages.serialize,
            lane=writes if name in _WRITES else reads,
        )
        for name, (request_type, _) in wire.METHODS.items()
    ]


def _check_headers(shard: Shard, gate: Gate, method: str, headers: Headers) -> None:
    only_reads = method in wire.READS
    if gate.admit(headers) == "reader" and not only_reads:
        raise wire.Forbidden(f"{method} needs the write token, and this is the read token")
    for name, value in headers:
        if name == wire.INSTANCE_HEADER and value != shard.instance:
            raise wire.ServerRestarted("it has restarted")
    if shard.read_only and not only_reads:
        raise wire.Forbidden("this server is read-only")
