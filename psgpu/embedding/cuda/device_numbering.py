"""Numbering a pass's keys on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from psgpu.distributed.device import Device
from psgpu.embedding.numbering import Numbering
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.threads import Threads
from psgpu.table.layout import Keys


class DeviceNumbering(Numbering):
    """The host only sends the raw keys, as they are parsed. The device sorts them, and numbers them in that order."""

    def __init__(self, features: TableFeatures, device: Device) -> None:
        super().__init__(features)
        self._device = device
        self._uploaded: list[Tensor] = []

    def _add_keys(self, pieces: Sequence[Keys], threads: Threads) -> None:
        self._uploaded.append(self._device.upload_joined([keys.view(np.int64) for keys in pieces], threads))

    def _finish_keys(self) -> tuple[Tensor, Tensor]:
        no_keys = torch.empty(0, dtype=torch.int64, device=self._device.torch)  # this worker may have read nothing
        keys = torch.cat([no_keys, *self._uploaded])
        self._uploaded = []
        distinct, numbers = torch.unique(keys, return_inverse=True)
        return distinct, numbers.int()
