"""torch.cuda.Stream and torch.cuda.Event."""

from typing import Any, Self

import torch

from tools.stand_in_cuda.capture import Capture
from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import StreamId
from tools.stand_in_cuda.sanitizer import Moment


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, *, existing: StreamId | None = None) -> None:
        self._gpu = Gpu.installed
        with self._gpu.entered():
            self.id = existing or self._gpu.new_stream(self._gpu.device_number(device))
        self._outer: list[tuple[int, StreamId]] = []  # the device and its stream before each `with`

    @classmethod
    def current(cls, device: Any = None) -> Self:
        gpu = Gpu.installed
        return cls(existing=gpu.current_stream(gpu.device_number(device)))

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.id.device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def make_current(self) -> None:
        self._gpu.thread.device = self.id.device
        self._gpu.thread.streams[self.id.device] = self.id

    def __enter__(self) -> Self:
        self._outer.append((self._gpu.thread.device, self._gpu.current_stream(self.id.device)))
        self.make_current()
        return self

    def __exit__(self, *error: object) -> None:
        device, stream = self._outer.pop()
        self._gpu.thread.device = device
        self._gpu.thread.streams[self.id.device] = stream

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        if self._gpu.settings.plant != "no_host_waits":
            with self._gpu.entered():
                self._gpu.host_waits_for(self.id, "Stream.synchronize")

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._gpu = Gpu.installed
        self._moment: Moment | None = None  # None until it is recorded outside of a capture
        self._capture: Capture | None = None  # in which it was recorded
        self._follows: set[int] = set()  # the nodes of that capture that it comes after

    def record(self, stream: Stream | None = None) -> None:
        gpu = self._gpu
        with gpu.entered():
            stream = stream or Stream.current()
            self._capture = gpu.capture_on(stream.id)
            if self._capture is None:
                self._moment = gpu.sanitizer.now(stream.id)
            else:
                self._moment = None
                self._follows = set(self._capture.follows[stream.id])

    def wait(self, stream: Stream | None = None) -> None:
        gpu = self._gpu
        with gpu.entered():
            stream = stream or Stream.current()
            if self._capture is not None:
                if self._capture not in gpu.captures:
                    raise gpu.capture_error(self._capture, "a wait for an event of a capture that has ended")
                self._capture.follows.setdefault(stream.id, set()).update(self._follows)
            elif self._moment is not None:
                if capture := gpu.capture_on(stream.id):
                    raise gpu.capture_error(capture, "a wait for work outside of the capture")
                gpu.stream_waits(stream.id, self._moment)

    def synchronize(self) -> None:
        with self._gpu.entered():
            self._gpu.count_sync("Event.synchronize", [])
            if self._gpu.settings.plant != "no_host_waits":
                self._tell_host("Event.synchronize")

    def query(self) -> bool:
        """The work has always ended. Having asked, the host may rely on that."""
        with self._gpu.entered():
            self._gpu.refuse_sync_in_capture("Event.query", [])
            self._tell_host("Event.query")
        return True

    def _tell_host(self, cause: str) -> None:
        if self._capture is not None:
            raise self._gpu.capture_error(self._capture, f"{cause} of a captured event")
        if self._moment is not None:
            self._gpu.host_learns(self._moment)
