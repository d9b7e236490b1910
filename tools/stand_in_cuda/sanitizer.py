"""Feeding torch's stream sanitizer, which knows what is ordered after what.

It takes a tensor's address for the whole tensor, so overlapping views would escape it, while a storage's address would
make two halves of a buffer collide. It is therefore given *pieces*: a block is cut wherever an access begins or ends.
"""

import bisect
import dataclasses
import traceback
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch.cuda import _sanitizer

from tools.stand_in_cuda.faults import FaultKind, FaultLog
from tools.stand_in_cuda.memory import Block, Region, StreamId, Use
from tools.stand_in_cuda.places import calling_place

Piece = tuple[int, int]  # a block's number, and the first byte
Moment = dict[StreamId, int]  # for each stream, the last launch that has ended by then

# It stands for the sanitizer's `traceback` module. A whole stack for each launch costs more than most operators do.
NO_STACKS = SimpleNamespace(StackSummary=traceback.StackSummary, walk_stack=lambda frame: ())


class Sanitizer:
    """The caller holds the GPU's lock."""

    def __init__(self, faults: FaultLog, strict_record_stream: bool) -> None:
        self._faults = faults
        self._strict_record_stream = strict_record_stream
        self._handler: Any = _sanitizer.EventHandler()  # it is declared for integers, and takes any keys
        self._syncs: Any = self._handler.syncs
        self._histories: Any = self._handler.tensors_accessed.accesses  # by piece
        self._cuts: dict[Block, list[int]] = {}  # where the pieces start

    def add_stream(self, stream: StreamId) -> None:
        self._handler._handle_stream_creation(stream)

    def now(self, stream: StreamId) -> Moment:
        """Return the moment at which the work that is queued on the stream will have ended."""
        self._handler._handle_event_record("event", stream)
        moment: Moment = self._syncs.recorded_sync_states["event"]
        return moment

    def stream_waits(self, stream: StreamId, moment: Moment) -> None:
        self._syncs.recorded_sync_states["event"] = moment
        self._handler._handle_event_wait("event", stream)

    def host_waits(self, moment: Moment) -> None:
        self._syncs.recorded_sync_states["event"] = moment
        self._handler._handle_event_synchronization("event")

    def host_has_waited(self, stream: StreamId, sequence: int) -> bool:
        return bool(sequence <= self._syncs.host_sync_state[stream])

    def allocate(self, block: Block) -> None:
        """torch hands out memory that the stream's earlier work may still be using, so that work counts as a write."""
        self._cuts[block] = [0]
        history = self._histories[block.number, 0] = _sanitizer.TensorInfo(None)
        last_launch = self._syncs.current_sync_states[block.stream][block.stream]
        if last_launch and not block.in_graph_pool:
            stream: Any = block.stream
            name = f"the work before its allocation at {calling_place()}"
            history.write = _sanitizer.Access(
                _sanitizer.AccessType.WRITE, last_launch, stream, name, [], False, traceback.StackSummary()
            )

    def free(self, block: Block) -> None:
        """The block's own stream may reuse it from now on, unless `record_stream` has named the others that use it."""
        for start in self._cuts.pop(block):
            self._handler._handle_memory_deallocation((block.number, start))
        if block.in_graph_pool:
            return
        for stream, use in block.foreign_uses.items():
            if stream in block.recorded_streams:
                continue
            has_ended = self._syncs.is_ordered_after(block.stream, use.sequence, stream)
            if self._strict_record_stream or not has_ended:
                detail = f"memory of {block.stream} was freed after {use.name} had used it on {stream}"
                self._faults.note(FaultKind.RECORD_STREAM, detail, use.place)

    def launch(self, stream: StreamId, name: str, reads: Sequence[Region], writes: Sequence[Region]) -> int:
        """Note a fault if the accesses race with earlier ones. Returns the launch's sequence number."""
        place = calling_place()
        reads = [region for region in reads if self._is_tracked(region)]
        writes = [region for region in writes if self._is_tracked(region)]
        for region in (*reads, *writes):
            self._cut(region.block, region.start)
            self._cut(region.block, region.stop)
        written = {piece for region in writes for piece in self._pieces(region)}
        read = {piece for region in reads for piece in self._pieces(region)} - written

        races = self._handler._handle_kernel_launch(
            stream, read, written, set(), f"{name} at {place}", defaultdict(list)
        )
        if races:
            earlier = races[0].previous_access
            detail = f"{name} on {stream} does not wait for {earlier.operator} on {earlier.stream}"
            self._faults.note(FaultKind.RACE, detail, place)

        for piece in read:  # a constant would otherwise gather reads without end
            history = self._histories[piece]
            history.reads = list({access.stream: access for access in history.reads}.values())
        for region in writes:
            self._join(region)
        sequence: int = self._handler.seq_num
        for region in (*reads, *writes):
            if region.block.stream != stream:
                region.block.foreign_uses[stream] = Use(sequence, name, place)
        return sequence

    def _is_tracked(self, region: Region) -> bool:
        return region.start < region.stop and region.block in self._cuts

    def _cut(self, block: Block, at: int) -> None:
        cuts = self._cuts[block]
        index = bisect.bisect_right(cuts, at)
        before = cuts[index - 1]
        if before != at and at != block.size:
            cuts.insert(index, at)
            history = self._histories[block.number, before]
            self._histories[block.number, at] = dataclasses.replace(history, reads=list(history.reads))

    def _pieces(self, region: Region) -> list[Piece]:
        cuts = self._cuts[region.block]
        starts = cuts[bisect.bisect_left(cuts, region.start) : bisect.bisect_left(cuts, region.stop)]
        return [(region.block.number, start) for start in starts]

    def _join(self, written: Region) -> None:
        """The pieces that one launch has written have the same history, so one will do."""
        cuts = self._cuts[written.block]
        inner = slice(bisect.bisect_right(cuts, written.start), bisect.bisect_left(cuts, written.stop))
        for start in cuts[inner]:
            del self._histories[written.block.number, start]
        del cuts[inner]
