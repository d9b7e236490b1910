"""Copies from and to pinned memory that the host has not waited for yet.

What the host does through a NumPy view cannot be seen as it happens. So an upload's source is compared with its earlier
self when the host waits, and a download's target holds garbage until then.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tools.stand_in_cuda.faults import FaultKind, FaultLog
from tools.stand_in_cuda.memory import Region, StreamId, region_of
from tools.stand_in_cuda.places import calling_place


@dataclass(eq=False)
class _Copy:
    is_download: bool
    pinned: Tensor
    region: Region
    expected: Tensor  # what the pinned tensor holds until the host has waited
    downloaded: Tensor | None
    stream: StreamId
    sequence: int
    place: str


class PinnedCopies:
    """The caller holds the GPU's lock."""

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self._in_flight: list[_Copy] = []

    def start(self, pinned: Tensor, stream: StreamId, sequence: int, downloaded: Tensor | None) -> None:
        """Add an upload from the pinned tensor, or the download of these values into it."""
        copy = _Copy(
            is_download=downloaded is not None,
            pinned=pinned.detach(),
            region=region_of(pinned),
            expected=pinned.clone(),
            downloaded=downloaded,
            stream=stream,
            sequence=sequence,
            place=calling_place(),
        )
        self._in_flight.append(copy)

    def check_access(self, pinned: Tensor, name: str, writes: bool) -> None:
        """Note a fault if the host, or another copy, must not touch this memory yet."""
        region = region_of(pinned)
        for copy in list(self._in_flight):
            if copy.region.overlaps(region) and (writes or copy.is_download):
                detail = f"{name} uses pinned memory, and the host has not waited for the copy at {copy.place}"
                self._faults.note(FaultKind.PINNED, detail)
                self._finish(copy)

    def finish(self, has_ended: Callable[[StreamId, int], bool]) -> None:
        """Finish the copies that the host now knows to have ended."""
        for copy in list(self._in_flight):
            if has_ended(copy.stream, copy.sequence):
                self._finish(copy)

    def _finish(self, copy: _Copy) -> None:
        self._in_flight.remove(copy)
        if not torch.equal(_as_bytes(copy.pinned), _as_bytes(copy.expected)):
            detail = "the host has changed the pinned memory of this copy without waiting for it"
            self._faults.note(FaultKind.PINNED, detail, copy.place)
        if copy.downloaded is not None:
            copy.pinned.copy_(copy.downloaded)


def _as_bytes(tensor: Tensor) -> Tensor:
    """As values, NaNs would differ from themselves."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
