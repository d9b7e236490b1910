"""The functions of torch.cuda."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import StreamId
from tools.stand_in_cuda.streams import Stream


class CudaFunctions:
    """Each public method replaces the function of its name."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def init(self) -> None:
        pass

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return self._gpu.settings.gpus

    def get_device_name(self, device: Any = None) -> str:
        return "Stand-in GPU"

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return (9, 0)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def current_device(self) -> int:
        return self._gpu.thread.device

    def set_device(self, device: Any) -> None:
        self._gpu.thread.device = self._gpu.device_number(device)

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        outer = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(outer)

    def current_stream(self, device: Any = None) -> Stream:
        return Stream.current(device)

    def default_stream(self, device: Any = None) -> Stream:
        return Stream(existing=StreamId(self._gpu.device_number(device), 0))

    def set_stream(self, stream: Stream) -> None:
        stream.make_current()

    def stream(self, stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
        # A new object, because several threads may enter the same stream.
        return contextlib.nullcontext() if stream is None else Stream(existing=stream.id)

    def is_current_stream_capturing(self) -> bool:
        return self._gpu.capture_on(self._gpu.current_stream(self.current_device())) is not None

    def synchronize(self, device: Any = None) -> None:
        gpu = self._gpu
        with gpu.entered():
            streams = [stream for stream in gpu.streams if stream.device == gpu.device_number(device)]
            gpu.count_sync("synchronize", streams)
            for stream in streams:
                gpu.host_learns(gpu.sanitizer.now(stream))

    def memory_allocated(self, device: Any = None) -> int:
        with self._gpu.entered():
            return self._gpu.allocated_bytes[self._gpu.device_number(device)]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._gpu.peak_bytes[self._gpu.device_number(device)]

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._gpu.peak_bytes[self._gpu.device_number(device)] = self.memory_allocated(device)

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        total = self._gpu.settings.memory_bytes
        return total - self.memory_allocated(device), total

    def empty_cache(self) -> None:
        pass

    def manual_seed(self, seed: int) -> None:
        self._generator(None).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for device in range(self.device_count()):
            self._generator(device).manual_seed(seed)

    def get_rng_state(self, device: Any = None) -> Tensor:
        return self._generator(device).get_state()

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        self._generator(device).set_state(new_state)

    def _generator(self, device: Any) -> torch.Generator:
        gpu = self._gpu
        number = gpu.device_number(device)
        if capture := gpu.capture_on(gpu.current_stream(number)):
            raise gpu.capture_error(capture, "getting or setting the random state")
        return gpu.generators[number]
