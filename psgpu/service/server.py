"""A shard behind a gRPC port."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from psgpu.checkpoint.manifest import Checkpoint, open_checkpoint
from psgpu.config.descriptor import Descriptor, check_layouts, read_descriptor
from psgpu.config.server import ServerConfig
from psgpu.errors import InputError, warn
from psgpu.machine import cpu_allowance
from psgpu.service import wire
from psgpu.service.shard import Shard
from psgpu.table.store import Table


class Server:
    """Serves from the moment it is made. `address` has the real port."""

    def __init__(self, config: ServerConfig, descriptor: Descriptor | None = None, private: bool = False) -> None:
        """`descriptor` stands in for the file that `config` names. A job's `private` server expects no push."""
        checkpoint = open_checkpoint(config.load) if config.load else None
        if descriptor is None and config.fleet_desc:
            descriptor = read_descriptor(config.fleet_desc)
            warn(descriptor.warning)
        if descriptor is None:
            assert checkpoint
            descriptor = checkpoint.descriptor()

        # Without this option a second server would share a port that is in use, and half of its calls.
        options = [*wire.OPTIONS, ("grpc.so_reuseport", 0)]
        self._grpc = grpc.server(ThreadPoolExecutor(max(4, min(32, cpu_allowance()))), options=options)
        self.address = _bind(self._grpc, config.listen)
        tables = _tables(descriptor, config, checkpoint)
        for table in tables.values():
            Table(table.config, table.seed).warm_up(pushes=not private)
        shard = Shard(descriptor, tables, config.position, config.lease_seconds)
        handlers = {name: _handler(getattr(shard, name), *types) for name, types in wire.METHODS.items()}
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)])
        self._grpc.start()

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self, grace: float = 10.0) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        self._grpc.stop(grace).wait(grace + 5)


def _bind(server: Any, listen: str) -> str:
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {listen}: the port is in use, or the address is not this machine's"
        ) from None
    return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"


def _tables(descriptor: Descriptor, config: ServerConfig, checkpoint: Checkpoint | None) -> dict[int, Table]:
    stored = {table.id: table for table in checkpoint.manifest.tables} if checkpoint else {}
    tables = {
        table.id: Table(table, stored[table.id].seed if table.id in stored else table_seed(config.seed or 0, table.id))
        for table in descriptor.tables
    }
    if checkpoint:
        from psgpu.checkpoint.rows import read_shard  # pyarrow is slow to import

        check_layouts(checkpoint.descriptor(), descriptor, "the checkpoint", str(config.fleet_desc))
        for number, table in stored.items():
            for rows in read_shard(checkpoint, table, tables[number].layout, *config.position):
                tables[number].restore(rows)
    return tables


def table_seed(seed: int, table: int) -> int:
    return (seed + table * 0x9E3779B97F4A7C15) % 2**63


def _handler(method: Callable[[Any], Any], request_type: Any, reply_type: Any) -> Any:
    def handle(request: Any, context: Any) -> Any:
        try:
            return method(request)
        except tuple(wire.STATUS) as error:
            context.abort(next(code for kind, code in wire.STATUS.items() if isinstance(error, kind)), str(error))

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, reply_type.SerializeToString)
