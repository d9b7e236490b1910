"""Whole jobs with `device="cuda"` on the stand-in CUDA, which runs the branches that only a GPU takes."""

import contextlib
import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

from psgpu import InputError
from psgpu.distributed.graphs import Recording
from psgpu.worker.feed.rows.resident import ResidentRows
from tests.making import write_log
from tests.running import (
    DEVICE,
    MODELS,
    SMOOTH_SGD,
    assert_same_job,
    assert_same_model,
    command,
    saved_scope,
    train_here,
)
from tools.stand_in_cuda import FaultKind, Settings, read_faults, stand_in_cuda

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.xdist_group("stand-in"),
    pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in needs Triton's interpreter"),
]


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [141])
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"]}
    job = {"batch_size": 32, "pass_size": 64, "prefetch": True, "dump_fields": "prediction,hidden"}
    return files | SMOOTH_SGD | job


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train_here(**options, output=output)
    return output


def train_without_faults(**options):
    with stand_in_cuda(Settings(strict_record_stream=True)) as gpu:
        train_here(**options, device="cuda")
    assert gpu.faults.found == []
    assert gpu.counters.bytes_to_device > 0


def run_in_processes(directory, *stand_in_arguments, **options):
    """Run psgpu-train on the stand-in, with its output in `directory / "out"`. Returns the process and its faults."""
    _python, _m, _module, *arguments = command("train", **options, device="cuda", output=directory / "out")
    stand_in = [sys.executable, "-m", "tools.stand_in_cuda", "--fault-file", directory / "faults", *stand_in_arguments]
    done = subprocess.run([*stand_in, "--", *arguments], capture_output=True, text=True, timeout=400)
    return done, read_faults(directory / "faults")


def test_one_worker_gives_the_cpus_model(options, baseline, tmp_path):
    train_without_faults(**options, output=tmp_path)
    assert_same_job(tmp_path, baseline)


def test_bf16_is_close(options, baseline, tmp_path):
    train_without_faults(**options, precision="bf16", output=tmp_path)
    assert_same_model(tmp_path, baseline, tolerance=0.02)
    assert np.abs(saved_scope(tmp_path)["out.weight"] - saved_scope(baseline)["out.weight"]).max() > 1e-6


def test_a_model_with_buffers_and_dropout_gives_the_cpus_model(options, tmp_path):
    """The stand-in draws the CPU's random numbers, so the models agree if the device's generator is seeded alike."""
    model = {"model": "dlrm", "hidden": "8", "batch_norm": True, "dropout": 0.1, "data_norm": True, "use_cvm": True}
    job = {"accumulate_steps": 2, "checkpoint_every": 1, "dump_param": "layers.0.linear.bias"}
    settings = options | model | job | {"dump_fields": "prediction"}
    del settings["stat_vars"]
    train_without_faults(**settings, output=tmp_path / "cuda")
    train_here(**settings, output=tmp_path / "cpu")
    assert_same_job(tmp_path / "cuda", tmp_path / "cpu")


@pytest.mark.parametrize(("gpus", "gpus_per_worker"), [("1", 0.5), ("2", 1)], ids=["gloo", "nccl"])
def test_two_workers_give_the_cpus_model(options, baseline, tmp_path, gpus, gpus_per_worker):
    layout = {"workers": 2, "shards": 1, "gpus_per_worker": gpus_per_worker, "threads_per_worker": 1}
    done, faults = run_in_processes(tmp_path, "--gpus", gpus, **options, **layout)
    assert faults == []
    assert done.returncode == 0, done.stderr
    assert_same_job(tmp_path / "out", baseline)


def test_pipeline_stages_give_the_cpus_model(options, tmp_path):
    settings = options | {"model": f"{MODELS}:Staged", "stat_vars": "second.clicks", "dump_fields": "prediction,first"}
    done, faults = run_in_processes(tmp_path, "--gpus", "2", **settings, workers=1, shards=1, pipeline_stages=2)
    assert faults == []
    assert done.returncode == 0, done.stderr
    train_here(**settings, output=tmp_path / "cpu")
    assert_same_job(tmp_path / "out", tmp_path / "cpu")


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        ("no_stream_waits", FaultKind.RACE),
        ("no_host_waits", FaultKind.PINNED),
        ("no_record_stream", FaultKind.RECORD_STREAM),
        ("host_pointer", FaultKind.HOST_POINTER),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_planted_fault_is_found(options, tmp_path, plant, kind):
    settings = Settings(plant=plant, strict_record_stream=True, run_kernels=False)
    # A job that reads garbage may fail in any way.
    with stand_in_cuda(settings) as gpu, contextlib.suppress(Exception):
        train_here(**options, device="cuda", output=tmp_path)
    assert any(fault.kind == kind and fault.place.startswith("psgpu/") for fault in gpu.faults.found)


def test_a_fault_in_a_worker_process_fails_the_command(options, tmp_path):
    done, faults = run_in_processes(tmp_path, "--plant", "no_stream_waits", "--skip-kernels", **options, workers=1)
    assert FaultKind.RACE in {fault.kind for fault in faults}
    assert done.returncode == 1 and "stream race" in done.stderr


def test_a_job_in_the_callers_process_gives_the_stream_back(options, tmp_path):
    with stand_in_cuda(Settings(run_kernels=False)), torch.cuda.stream(callers := torch.cuda.Stream()):
        train_here(**options, device="cuda", output=tmp_path)
        assert torch.cuda.current_stream() == callers


def test_a_job_in_the_callers_process_leaves_nothing_on_the_gpu(options, tmp_path):
    """It must not take the garbage collector to free a graph, which might then happen during a later capture."""
    with stand_in_cuda(Settings(run_kernels=False)):
        gc.collect()
        gc.disable()
        try:
            train_here(**options, device="cuda", cuda_graph=True, output=tmp_path)
            left = [type(item) for item in gc.get_objects() if type(item) in (Recording, ResidentRows)]
        finally:
            gc.enable()
    assert left == []


def test_a_pass_that_does_not_fit_is_refused_and_rows_stay_only_in_what_it_leaves(options, tmp_path):
    def rows_written(memory_bytes):
        with stand_in_cuda(Settings(run_kernels=False, memory_bytes=memory_bytes)):
            job = options | {"epochs": 3, "eval": (), "dump_fields": ()}
            summary = train_here(**job, device="cuda", output=tmp_path / str(memory_bytes))
        return summary["workers"][0]["rows_written"], summary["tables"]["0"]["keys"]

    with pytest.raises(InputError, match="a pass of 64 samples needs .* --pass-size 32"):
        rows_written(60_000)
    written, keys = rows_written(1 << 30)
    assert written == keys
    written, keys = rows_written(95_000)
    assert written > keys
