"""Copies between the host and a device."""

from functools import partial

import torch
from torch import Tensor

from tools.stand_in_cuda.gpu import Gpu
from tools.stand_in_cuda.memory import StreamId, device_of, is_pinned


def copy_across(gpu: Gpu, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """One of the tensors is on the host, and the other on a device."""
    is_upload = device_of(source) is None
    on_host = source if is_upload else target
    device = device_of(target if is_upload else source)
    assert device is not None
    if target.numel() == 0:
        return
    stream = gpu.current_stream(device)
    name = "upload" if is_upload else "download"
    # torch converts on the host, through a pageable temporary.
    is_direct = on_host.dtype == (target if is_upload else source).dtype and on_host.is_contiguous()
    is_asynchronous = non_blocking and is_pinned(on_host) and is_direct
    if not is_asynchronous:
        gpu.count_sync(f"pageable {name}" if non_blocking else f"blocking {name}", [stream])

    run = _upload if is_upload else _download
    gpu.queue(stream, name, partial(run, gpu), target, source, is_asynchronous)
    # A non-blocking upload of pageable memory may return as soon as the driver has taken the bytes.
    has_ended = not non_blocking or not (is_asynchronous or is_upload)
    if has_ended:
        gpu.host_learns(gpu.sanitizer.now(stream))


def _upload(gpu: Gpu, stream: StreamId, target: Tensor, source: Tensor, is_asynchronous: bool) -> None:
    gpu.counters.bytes_to_device += target.nbytes
    if is_pinned(source):
        gpu.pinned_copies.check_access(source, "an upload", writes=False)
    sequence = gpu.access(stream, "upload", reads=[], writes=[target])
    target.copy_(source)
    if is_asynchronous:
        gpu.pinned_copies.start(source, stream, sequence, downloaded=None)


def _download(gpu: Gpu, stream: StreamId, target: Tensor, source: Tensor, is_asynchronous: bool) -> None:
    gpu.counters.bytes_to_host += source.nbytes
    if is_pinned(target):
        gpu.pinned_copies.check_access(target, "a download", writes=True)
    sequence = gpu.access(stream, "download", reads=[source], writes=[])
    if not is_asynchronous:
        target.copy_(source)
        return
    garbage = torch.empty_like(target)
    gpu.fill_with_garbage(garbage.untyped_storage())
    target.copy_(garbage)
    gpu.pinned_copies.start(target, stream, sequence, downloaded=source.clone())
