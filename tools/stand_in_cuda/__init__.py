"""A stand-in for CUDA on CPU memory, under which whole `device="cuda"` jobs run and are checked.

    with stand_in_cuda() as gpu:
        psgpu.train(psgpu.JobConfig(..., device="cuda", workers=0))
    assert gpu.faults.found == []

    python -m tools.stand_in_cuda --fault-file faults.jsonl --gpus 2 -- --device cuda --workers 2 ...

A device tensor is a CPU tensor whose storage carries a mark. Work runs at once, in the order of the calls, while
torch's stream sanitizer is told on which stream it would have run. So a race is found even though it does no harm here.

It cannot show: speed; CUDA's rounding and random numbers; an operator or dtype that only the CPU has; whether a kernel
compiles; races within a kernel, or between the branches of one graph; torch.compile; sparse tensors. As in torch's
sanitizer, a wait of one host thread counts for all threads.

Importing this package does not import torch, because a launcher must not.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tools.stand_in_cuda.faults import Fault, FaultKind, read_faults
from tools.stand_in_cuda.launcher import launching_on_stand_in
from tools.stand_in_cuda.settings import Settings

if TYPE_CHECKING:
    from tools.stand_in_cuda.gpu import Gpu

__all__ = ["Fault", "FaultKind", "Settings", "launching_on_stand_in", "read_faults", "stand_in_cuda"]


@contextlib.contextmanager
def stand_in_cuda(settings: Settings | None = None) -> Iterator["Gpu"]:
    """Give GPUs to this thread, and to the threads and the psgpu workers that are started within the block."""
    from tools.stand_in_cuda.installation import installed

    settings = settings or Settings()
    with launching_on_stand_in(settings), installed(settings) as gpu:
        yield gpu
