"""psgpu's steps alone, on a GPU."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from psgpu.distributed.cuda_device import CudaDevice
from psgpu.distributed.graphs import Recording
from psgpu.native.threads import ONE_THREAD
from psgpu.worker.dense.dense_step import cuda_matmul_precision
from psgpu.worker.feed.dealing.device_dealing import DeviceDealing
from psgpu.worker.feed.dealing.device_steps import DeviceSteps
from tools.bench.probe import Figures, calls_per_second, run_probe
from tools.bench.step_rig import StepRig

_COPIED_BYTES = 1 << 29  # far more than a GPU's cache


def gpu_steps(
    workload: str = "w", dim: int = 8, batch: int = 16_384, hidden: list[int] | None = None, **options: Any
) -> Figures:
    """Without `hidden`, time the embedding step alone. The samples are on the device, and a host sync is an error.

    `rate` is of eager steps and `graph_rate` of replayed ones, both with dealing and planning. `planned_rate` is of a
    graph whose plans were made before, and `bytes_per_second` the least memory traffic that its rate means.
    """
    device = CudaDevice(torch.device("cuda:0"))
    with device.on("compute"), cuda_matmul_precision(tf32=options.get("precision") == "tf32"):
        rig = StepRig(
            workload=workload,
            samples=10**9,
            dim=dim,
            batch=batch,
            hidden=hidden,
            device=device,
            threads=ONE_THREAD,
            options=options,
        )
        (window,) = rig.windows(DeviceDealing(**rig.dealing_arguments, device=device))
        assert isinstance(window.steps, DeviceSteps)
        figures = _time_steps(rig, window.steps)
        rig.check_trained()
    return figures


def _time_steps(rig: StepRig, steps: DeviceSteps) -> Figures:
    def take_next() -> None:
        rig.take(steps.next_step())

    def each_batch(take: Callable[[], None]) -> None:
        steps.cursor.zero_()
        for _ in range(len(steps)):
            take()

    def rate(take_pass: Callable[[], None]) -> float:
        def without_syncs() -> None:
            torch.cuda.set_sync_debug_mode("error")
            take_pass()
            torch.cuda.set_sync_debug_mode("default")

        return rig.samples * calls_per_second(without_syncs, finish=torch.cuda.synchronize)

    planned = list(steps)

    def take_planned() -> None:
        for step in planned:
            rig.take(step)

    take_planned()  # this compiles the kernels
    figures = {"rate": rate(lambda: each_batch(take_next))}
    one_step = Recording(take_next)
    figures["graph_rate"] = rate(lambda: each_batch(one_step.replay))
    figures["planned_rate"] = rate(Recording(take_planned).replay)

    # Each bag is written and read once, and each distinct row is read twice and written once.
    distinct = statistics.mean(int((step.plans[0].targets >= 0).sum()) for step in planned)
    bytes_per_step = 2 * rig.grads.nbytes + 3 * rig.cache.rows[0].nbytes * distinct
    return figures | {"bytes_per_second": figures["planned_rate"] / len(rig.grads) * bytes_per_step}


def copy_bandwidth() -> Figures:
    """The bytes that a copy on the GPU reads and writes in a second."""
    source, target = torch.empty(2, _COPIED_BYTES, dtype=torch.uint8, device="cuda")

    def copy_several_times() -> None:
        for _ in range(10):
            target.copy_(source)

    copy_several_times()
    return {"bytes_per_second": 20 * _COPIED_BYTES * calls_per_second(copy_several_times, torch.cuda.synchronize)}


if __name__ == "__main__":
    run_probe(gpu_steps, copy_bandwidth)
