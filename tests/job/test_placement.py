"""Which device each process gets, and what a machine cannot run. No process is started."""

import re

import numpy as np
import pytest

from psgpu import InputError, JobConfig
from psgpu.distributed.device import check_room
from psgpu.job.resolve.placement import Hardware, place


@pytest.mark.parametrize(
    ("settings", "placements"),
    [
        ({}, [[0], [0, 1], [*range(8)]]),
        ({"workers": 0}, [[0]] * 3),
        ({"accumulate_steps": 4, "workers": 2}, ["needs 2 GPUs", [0, 1], [0, 1]]),
        ({"cuda_graph": True, "compile": "complete-update"}, [[0], [0, 1], [*range(8)]]),
        ({"gpus_per_worker": 0.5}, [[0, 0], [0, 0, 1, 1], [i // 2 for i in range(16)]]),
        ({"gpus_per_worker": 2}, ["needs 2 GPUs, and 1 are visible", [0, 1], [*range(8)]]),
        ({"pipeline_stages": 3}, ["needs 3 GPUs", "needs 3 GPUs", [*range(6)]]),
        ({"pipeline_stages": 2, "workers": 2}, ["needs 4 GPUs", "needs 4 GPUs", [0, 1, 2, 3]]),
        ({"pipeline_stages": 2, "gpus_per_worker": 0.5}, ["exactly one GPU"] * 3),
        ({"gpus_per_worker": 1.5}, ["exactly one GPU"] * 3),
        ({"pipeline_stages": 2, "compile": "complete-update"}, ["do not go with --compile complete-update"] * 3),
        ({"pipeline_stages": 2, "accumulate_steps": 1}, ["at least 2 micro-batches"] * 3),
        ({"threads_per_worker": 16}, [[0], [0, 1], "need 128 CPUs, and 32 are allowed"]),
    ],
    ids=str,
)
def test_placement_on_one_two_and_eight_gpus(settings, placements):
    """A placement is the GPU of each process, or the message of a refusal."""
    config = JobConfig(train="t", output="o", **settings)
    for gpus, expected in zip((1, 2, 8), placements, strict=True):
        hardware = Hardware(cpus=32, gpus=gpus)
        if isinstance(expected, str):
            with pytest.raises(InputError, match=expected):
                place(config, hardware)
        else:
            assert place(config, hardware).process_devices == tuple(f"cuda:{gpu}" for gpu in expected)


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"device": "cuda"}, 0, "--device cuda: (no GPU is visible|this build of torch has no CUDA)"),
        ({"workers": 3}, 2, "needs 3 GPUs, and 2 are visible"),
        ({"workers": 5, "gpus_per_worker": 0.5}, 2, "needs 3 GPUs"),
        ({"gpus_per_worker": 0.5}, 0, "needs a GPU"),
        ({"kernels": "numba"}, 1, "only on the CPU"),
        ({"compile": "forward-train", "compile_backend": "cudagraphs"}, 0, "need a GPU"),
        ({"compile": "forward-train", "compile_backend": "aot_eager", "compile_mode": "max-autotune"}, 1, "no mode"),
        ({"cuda_graph": True}, 0, "--cuda-graph needs a GPU"),
        ({"cuda_graph": True, "pipeline_stages": 2}, 2, "2 pipeline stages do not go with --cuda-graph"),
        ({"cuda_graph": True, "compile": "forward-train", "compile_backend": "cudagraphs"}, 1, "own CUDA graphs"),
        ({"cuda_graph": True, "compile": "forward-train", "compile_mode": "max-autotune"}, 1, "own CUDA graphs"),
        ({"compile_backend": "inductor"}, 1, "no effect without --compile"),
    ],
)
def test_what_the_machine_or_the_backend_lacks_is_refused(settings, gpus, message):
    with pytest.raises(InputError, match=message):
        place(JobConfig(fleet_desc="f", train="t", output="o", **settings), Hardware(cpus=16, gpus=gpus))


@pytest.mark.parametrize("step_bytes", [0, 10_000_000])
def test_the_pass_size_that_a_refusal_names_fits(step_bytes):
    keys = np.random.default_rng(0).zipf(1.3, 400_000)  # one for each sample
    room = step_bytes + 100 * len(np.unique(keys))
    batch_size = 512

    def check_pass(samples):
        pass_bytes = 3 * 72 * len(np.unique(keys[:samples]))
        check_room(room, pass_bytes=pass_bytes, step_bytes=step_bytes, samples=samples, batch_size=batch_size)

    with pytest.raises(InputError, match=r"a pass of 400,000 samples needs .* --pass-size \d+") as refused:
        check_pass(len(keys))
    suggested = int(re.search(r"--pass-size (\d+)", str(refused.value))[1])
    assert suggested > 50_000 and suggested % batch_size == 0
    check_pass(suggested)


def test_a_step_that_does_not_fit_by_itself_is_refused_with_advice_on_the_batch_size():
    with pytest.raises(InputError, match="with a smaller --batch-size"):
        check_room(20 << 30, pass_bytes=30 << 30, step_bytes=25 << 30, samples=1 << 20, batch_size=16_384)
