"""The state of a process's stand-in GPUs."""

import contextlib
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tools.stand_in_cuda.capture import Capture
from tools.stand_in_cuda.counters import Counters, HostSync, Stopwatch, thread_name
from tools.stand_in_cuda.faults import FaultKind, FaultLog
from tools.stand_in_cuda.memory import Block, StreamId, fill_bytes, mark, region_of
from tools.stand_in_cuda.pinned import PinnedCopies
from tools.stand_in_cuda.places import calling_place
from tools.stand_in_cuda.sanitizer import Moment, Sanitizer
from tools.stand_in_cuda.settings import Settings
from tools.stand_in_cuda.trace import Trace


class _ThreadState(threading.local):
    """As with CUDA, a new thread starts on device 0 and on the default streams."""

    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, StreamId] = {}  # by device
        self.traces: list[Trace] = []
        # Where an operator without tensor arguments puts its result. torch itself takes every device for the CPU.
        self.factory_device: int | None = None


class Gpu:
    """A user of the stand-in needs `faults`, `counters` and `tracing`. Other methods are called within `entered`."""

    installed: ClassVar["Gpu"]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.faults = FaultLog(settings.fault_file)
        self.counters = Counters()
        self.stopwatch = Stopwatch(self.counters.seconds)
        self.sanitizer = Sanitizer(self.faults, settings.strict_record_stream)
        self.pinned_copies = PinnedCopies(self.faults)
        self.thread = _ThreadState()
        self.captures: list[Capture] = []  # those that are under way
        self.generators = [torch.Generator() for _ in range(settings.gpus)]
        self.allocated_bytes: Counter[int] = Counter()  # by device
        self.peak_bytes: Counter[int] = Counter()
        self.streams = [StreamId(device, 0) for device in range(settings.gpus)]
        for stream in self.streams:
            self.sanitizer.add_stream(stream)
        self._stream_numbers = itertools.count(1)
        self._lock = threading.RLock()
        # Memory may be freed at any moment, even amid the stand-in's own work, so it is dealt with at the next entry.
        self._freed: deque[Block] = deque()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Give the trace of what the calling thread queues within the block."""
        trace = Trace()
        self.thread.traces.append(trace)
        try:
            yield trace
        finally:
            self.thread.traces.remove(trace)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Within the block no other thread uses the GPUs, and all tensors are plain CPU tensors."""
        with self.stopwatch, self._lock, plain_torch():
            while self._freed:
                self._free(self._freed.popleft())
            yield

    def close(self) -> None:
        with self.entered():
            self.pinned_copies.finish(lambda stream, sequence: True)

    def device_number(self, device: torch.device | str | int | None) -> int:
        """Return the number of a GPU that is given in any of torch's ways."""
        number = torch.device(device).index if isinstance(device, str | torch.device) else device
        if number is None:
            return self.thread.device
        if not 0 <= number < self.settings.gpus:
            raise RuntimeError(f"CUDA error: invalid device ordinal {number}")
        return number

    def new_stream(self, device: int) -> StreamId:
        stream = StreamId(device, next(self._stream_numbers))
        self.streams.append(stream)
        self.sanitizer.add_stream(stream)
        return stream

    def current_stream(self, device: int) -> StreamId:
        return self.thread.streams.get(device) or StreamId(device, 0)

    def capture_on(self, stream: StreamId) -> Capture | None:
        return next((capture for capture in self.captures if stream in capture.follows), None)

    def allocate(self, tensor: Tensor, stream: StreamId | None) -> None:
        """Turn a new tensor's storage into memory of the stream's device, or without a stream into pinned memory."""
        storage = tensor.untyped_storage()
        capture = None if stream is None else self.capture_on(stream)
        block = Block(storage.nbytes(), stream, in_graph_pool=capture is not None)
        mark(tensor, block, on_free=self._freed.append)
        for trace in self.thread.traces:
            trace.add_allocation(block)
        if capture is not None:
            capture.storages.append(storage)
        if stream is not None:
            self.sanitizer.allocate(block)
            self.allocated_bytes[stream.device] += block.size
            self.peak_bytes[stream.device] = max(self.peak_bytes[stream.device], self.allocated_bytes[stream.device])

    def fill_with_garbage(self, storage: torch.UntypedStorage) -> None:
        """Floats become NaN, and integers -1. But what a skipped kernel should have written must be harmless."""
        fill_bytes(storage, 0xFF if self.settings.run_kernels else 0)

    def queue(self, stream: StreamId, name: str, run: Callable[..., Any], *arguments: Any) -> Any:
        """Return `run(stream, *arguments)`, or only record that call if the stream is being captured."""
        if capture := self.capture_on(stream):
            capture.add(stream, name, run, arguments)
            return None
        self.counters.launches[thread_name()] += 1
        self.add_to_traces(name, arguments)
        return run(stream, *arguments)

    def add_to_traces(self, name: str, arguments: Any) -> None:
        for trace in self.thread.traces:
            trace.add_launch(name, arguments)

    def access(self, stream: StreamId, name: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> int:
        """Tell the sanitizer of a launch on these device tensors, and return its sequence number."""
        return self.sanitizer.launch(stream, name, list(map(region_of, reads)), list(map(region_of, writes)))

    def stream_waits(self, stream: StreamId, moment: Moment) -> None:
        if self.settings.plant != "no_stream_waits":
            self.sanitizer.stream_waits(stream, moment)

    def host_learns(self, moment: Moment) -> None:
        """The host knows from now on that this moment has passed."""
        self.sanitizer.host_waits(moment)
        self.pinned_copies.finish(self.sanitizer.host_has_waited)

    def host_waits_for(self, stream: StreamId, cause: str) -> None:
        self.count_sync(cause, [stream])
        self.host_learns(self.sanitizer.now(stream))

    def count_sync(self, cause: str, streams: Sequence[StreamId]) -> None:
        """Count a call in which the host waits for these streams. Raises if a capture forbids that."""
        self.refuse_sync_in_capture(cause, streams)
        self.counters.host_syncs[HostSync(thread_name(), calling_place(), cause)] += 1

    def refuse_sync_in_capture(self, cause: str, streams: Sequence[StreamId]) -> None:
        for capture in self.captures:
            if capture.forbids_syncs_in_this_thread() or any(stream in capture.follows for stream in streams):
                raise self.capture_error(capture, cause)

    def capture_error(self, capture: Capture, cause: str) -> Exception:
        capture.has_failed = True
        detail = f"CUDA error: operation not permitted when stream is capturing ({cause})"
        return self.faults.error(FaultKind.CAPTURE, detail)

    def _free(self, block: Block) -> None:
        if block.stream is not None:
            self.sanitizer.free(block)
            self.allocated_bytes[block.stream.device] -= block.size


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Within the block, operators run as they are: without the stand-in's modes, autocast or autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield
