"""Where a server's rows lie, and what its tables start from."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from psgpu.checkpoint.manifest import Checkpoint, open_checkpoint
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.config.paddle.descriptor import Descriptor, check_layouts, read_descriptor
from psgpu.config.paddle.thresholds import with_thresholds
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError, warn
from psgpu.server.shard.shard_state import ShardState
from psgpu.system.storage import Local, locate
from psgpu.table.sparse_table import Table

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.directory.data_directory import DataDirectory
    from psgpu.tier.disk_tier import DiskTier


class Startup:
    """Making it checks what can be checked quickly. `fill` then does the slow part.

    If either fails, the data directory is free again. After any other failure of a start, `close` frees it.
    """

    def __init__(self, config: ServerConfig, descriptor: Descriptor | None, private: bool) -> None:
        """`descriptor` stands in for the file that `config` names. A job's `private` server keeps nothing."""
        self._config = config
        self._private = private
        is_durable = bool(config.data_dir) and not (private or config.refuses_writes)
        self.directory = _data_directory(config) if is_durable else None
        self._resumes = self.directory is not None and self.directory.has_tables
        self._is_compacting = False
        with self._closing_on_failure():
            if self._resumes and (config.load or config.seed is not None):
                warn(f"{config.data_dir} holds tables already, so --load and --seed have no effect")
            self.stored = None if self._resumes else _stored_tables(config)
            descriptor = with_thresholds(descriptor or self._descriptor(), config)
            if not (private or config.cache_memory):
                warn(descriptor.ssd_warning("--cache-memory with --data-dir"))
            self.state = ShardState(descriptor, config.position, config.seed or 0, self._tier(descriptor))

    def fill(self) -> None:
        with self._closing_on_failure():
            self._fill()

    def close(self) -> None:
        """It may be called at any stage, and more than once."""
        with self.state.writing:
            if self.state.tier and self._is_compacting:
                self._is_compacting = False
                self.state.tier.stop_compacting()
            if self.directory:
                self.directory.close()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.directory:
                self.directory.close()
            raise

    def _fill(self) -> None:
        state = self.state
        for table in state.tables.values():
            if state.tier:
                state.tier.warm_up(table.config, clients=not self._private)
            else:
                Table(table.config, table.seed).warm_up(clients=not self._private)
        if self.directory and self._resumes:
            self.directory.resume(state)
        elif self.directory:
            with self.directory.filling(state):
                self._load()
        else:
            self._load()
        if state.checkpoint and not self._config.refuses_writes:
            state.changes.follow(state.tables, state.checkpoint)
        if state.tier:
            state.tier.start_compacting()
            self._is_compacting = True

    def _load(self) -> None:
        if self.stored:
            source = str(self.stored.directory)
            check_layouts(
                self.stored.descriptor(), self.state.descriptor, source, self._config.fleet_desc or "this server"
            )
            self.state.load(self.stored)

    def _descriptor(self) -> Descriptor:
        if descriptor := _given_descriptor(self._config):
            return descriptor
        if self.directory and self._resumes:
            return self.directory.descriptor()
        if not self.stored:
            raise InputError("--fleet-desc or --load is required")
        return self.stored.descriptor()

    def _tier(self, descriptor: Descriptor) -> "DiskTier | None":
        config = self._config
        if not config.data_dir:
            return None
        from psgpu.tier.disk_tier import DiskTier
        from psgpu.tier.segment_files import Segments

        if self.directory:
            segments = self.directory.segments
        else:
            segments = Segments(_room_for_rows(config.data_dir, self._private), fsync=None)
        cache_bytes = config.cache_bytes
        return DiskTier(segments, None if cache_bytes is None else cache_bytes // len(descriptor.tables))


def check_replica_options(config: ServerConfig) -> Descriptor | None:
    """Refuse all that `Startup` would, as far as that needs no base. Return the descriptor of --fleet-desc, if any."""
    descriptor = _given_descriptor(config)
    if descriptor:
        with_thresholds(descriptor, config)
    if config.data_dir:
        _room_for_rows(config.data_dir, private=False)
    return descriptor


def _given_descriptor(config: ServerConfig) -> Descriptor | None:
    if not config.fleet_desc:
        return None
    descriptor = read_descriptor(config.fleet_desc)
    warn(descriptor.warning)
    return descriptor


def _room_for_rows(data_dir: str, private: bool) -> Local:
    """Return the directory of a server that keeps nothing there."""
    from psgpu.server.directory.data_directory import is_data_directory, local_directory

    root = local_directory(data_dir)
    if not private and is_data_directory(root):
        raise InputError(
            f"{root} holds a server's tables, which --read-only and --follow do not serve. "
            "They need --data-dir only for room, so give another."
        )
    return root


def _data_directory(config: ServerConfig) -> "DataDirectory":
    from psgpu.server.directory.data_directory import DataDirectory

    assert config.data_dir
    return DataDirectory(config.data_dir, config.fsync)


def _stored_tables(config: ServerConfig) -> Checkpoint | None:
    """Open what --load names, or else the newest base to follow."""
    if config.load:
        stored = open_checkpoint(config.load).require("checkpoint", "base")
        if stored.manifest.kind == "base" and not config.refuses_writes:
            raise InputError(f"{stored.directory} is a base, which has no optimizer state. Pass --read-only.")
        warn_of_unfinished_pass(stored)
        return stored
    if config.follow:
        from psgpu.server.follower import newest_base

        base = newest_base(locate(config.follow))
        if base is None:
            raise InputError(
                f"--follow {config.follow}: no base has been published there. Wait for one, or give --load."
            )
        return base
    return None
