"""A read-only shard, as a follower of publications sees it."""

from collections.abc import Callable
from functools import partial

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.publications import apply_delta
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.server.shard.shard_state import ShardState
from psgpu.system.pace import Pace


class ShardReplica:
    def __init__(self, state: ShardState) -> None:
        self._state = state

    @property
    def publication(self) -> str:
        return self._state.publication

    def prepare(self, publication: Checkpoint) -> Callable[[Pace], None]:
        check_layouts(publication.descriptor(), self._state.descriptor, str(publication.directory), "the server")
        return partial(self._apply, publication)

    def _apply(self, publication: Checkpoint, pace: Pace) -> None:
        state = self._state
        if publication.manifest.kind == "base":
            state.load(publication)
            return
        apply_delta(publication, state.tables, pace, state.position, state.writing)
        state.checkpoint = ""
        state.publication = publication.manifest.id
