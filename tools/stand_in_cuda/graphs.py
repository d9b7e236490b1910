"""torch.cuda.CUDAGraph."""

import contextlib
from collections.abc import Iterator

import torch

from tools.stand_in_cuda.capture import Address, Capture, Node
from tools.stand_in_cuda.counters import thread_name
from tools.stand_in_cuda.faults import FaultKind
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import StreamId, replace_each
from tools.stand_in_cuda.streams import Stream


class Pool:
    """The memory of some graphs. It lives as long as any of them, or the handle."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []

    def storages_after(self, capture: Capture) -> list[torch.UntypedStorage]:
        later = self.captures[self.captures.index(capture) + 1 :]
        return [storage for other in later for storage in other.storages]


class CUDAGraph:
    def __init__(self) -> None:
        self._gpu = Gpu.installed
        self.reset()

    def reset(self) -> None:
        self._capture: Capture | None = None
        self._pool = Pool()

    def pool(self) -> Pool:
        return self._pool

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        gpu = self._gpu
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if self._capture is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph")
        with gpu.entered():
            stream = gpu.current_stream(gpu.thread.device)
            if stream.number == 0:
                raise gpu.faults.error(FaultKind.CAPTURE, "CUDA graphs must be captured on a non-default stream")
            if other := gpu.capture_on(stream):
                raise gpu.capture_error(other, "capture_begin")
            self._capture = Capture(stream, capture_error_mode)
            self._pool = pool or self._pool
            self._pool.captures.append(self._capture)
            gpu.captures.append(self._capture)

    def capture_end(self) -> None:
        gpu = self._gpu
        with gpu.entered():
            capture = self._capture
            if capture not in gpu.captures or capture.origin != gpu.current_stream(gpu.thread.device):
                raise gpu.faults.error(FaultKind.CAPTURE, "Capture must end on the same stream it began on")
            gpu.captures.remove(capture)
            if capture.has_failed:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            if len(capture.follows[capture.origin]) < len(capture.nodes):
                raise gpu.capture_error(capture, "capture_end with work on a stream that has not been waited for")

    def replay(self) -> None:
        gpu = self._gpu
        with gpu.entered():
            capture = self._capture
            if capture is None or capture.has_failed or capture in gpu.captures:
                raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
            stream = gpu.current_stream(capture.origin.device)
            if other := gpu.capture_on(stream):
                raise gpu.capture_error(other, "a replay")
            gpu.counters.launches[thread_name()] += 1
            for node in capture.nodes:
                self._run(node, stream)
            # The pool may have given this graph's temporaries to the graphs that were captured later.
            for storage in self._pool.storages_after(capture):
                gpu.fill_with_garbage(storage)

    def _run(self, node: Node, stream: StreamId) -> None:
        try:
            arguments = replace_each(node.arguments, Address, Address.tensor)
        except ReferenceError:
            detail = f"{node.name}, captured at {node.place}, uses memory that has been freed since"
            raise self._gpu.faults.error(FaultKind.FREED_GRAPH_INPUT, detail) from None
        self._gpu.add_to_traces(node.name, arguments)
        node.run(stream, *arguments)


@contextlib.contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: Pool | None = None, stream: Stream | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    torch.cuda.synchronize()
    with stream or Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
