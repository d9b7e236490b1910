"""All that the stand-in changes in psgpu itself: what a launcher learns of the machine, and which workers it starts."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from psgpu.system.gpus import Gpus
from tools.stand_in_cuda.settings import Settings


@contextlib.contextmanager
def launching_on_stand_in(settings: Settings) -> Iterator[None]:
    """Within the block, a job finds GPUs, and its worker processes run on the stand-in. This does not import torch."""
    with (
        mock.patch("psgpu.job.launch.probe_gpus", return_value=Gpus(count=settings.gpus)),
        mock.patch("psgpu.job.launch.check_triton_can_build"),  # the interpreter compiles nothing
        mock.patch("psgpu.job.programs.WORKER", "tools.stand_in_cuda.worker"),
        mock.patch.dict(os.environ, settings.as_environment(), TRITON_INTERPRET="1"),
    ):
        yield
