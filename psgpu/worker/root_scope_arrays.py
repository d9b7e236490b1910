"""The root scope as a job's caller gets it, who may have no torch."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.checkpoint.manifest import ROOT_SCOPE, Checkpoint

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """NumPy has neither bfloat16 nor 8-bit floats, so such a tensor becomes float32."""
    arrays = {}
    for name, tensor in tensors.items():
        numpy_lacks_type = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
        arrays[name] = tensor.float().numpy() if numpy_lacks_type else tensor.numpy()
    return arrays


def stored_arrays(checkpoint: Checkpoint) -> dict[str, NDArray[Any]]:
    return as_arrays(safetensors.torch.load(checkpoint.read(ROOT_SCOPE)))
