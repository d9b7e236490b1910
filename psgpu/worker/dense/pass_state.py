"""What a process's part of the model holds only within a pass: its own buffers, and its random numbers.

Between passes the buffers are merged into the root scope, and each pass seeds the generators anew.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from psgpu.distributed.collectives import widened


class PassState:
    def __init__(
        self, model: nn.Module, stat_vars: Sequence[str], own: Collection[str] | None, stage: int, device: torch.device
    ) -> None:
        """`own` names the variables of this process, if it is one stage of several."""
        self._model = model
        self._stat_vars = stat_vars
        self._own = own
        self._has_gpu = device.type == "cuda"
        self._host_generator = f"random/{stage}/cpu"
        self._gpu_generator = f"random/{stage}/cuda"

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"buffers/{name}": buffer for name, buffer in self._buffers().items()}
        tensors[self._host_generator] = torch.get_rng_state()
        if self._has_gpu:
            tensors[self._gpu_generator] = torch.cuda.get_rng_state()
        return tensors

    @torch.no_grad()
    def restore(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Go on from some workers' `tensors`: with the sum of their statistic variables, and the first one's rest."""
        if not states:
            return
        first = states[0]
        for name, buffer in self._buffers().items():
            values = [state[f"buffers/{name}"] for state in states if f"buffers/{name}" in state]
            if name in self._stat_vars and len(values) > 1:
                buffer.copy_(widened(torch.stack(values)).sum(0))
            elif values:
                buffer.copy_(values[0])
        if self._host_generator in first:  # else the job has more stages now
            torch.set_rng_state(first[self._host_generator])
        if self._has_gpu and self._gpu_generator in first:
            torch.cuda.set_rng_state(first[self._gpu_generator])

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self._model.named_buffers() if self._own is None or name in self._own}
