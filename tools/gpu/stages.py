"""What each stage of the GPU check runs."""

import os
import platform
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from psgpu.system.machine import cpu_allowance
from tools.gpu.rates import measure_rates
from tools.gpu.requirements import installed_version
from tools.gpu.tasks import StageRun

_STAGE_SECONDS = 450  # with the checks before it, that is within 8 minutes

_KERNELS = "tests/embedding/test_triton_kernels.py"
_CUDA_GRAPH = "tests/job/test_cuda_graph.py"
_STEP_OPTIONS = "tests/job/test_step_options.py"
# pytest's arguments for each task, which runs those of the tests that are marked `gpu`. Tasks run side by side.
TESTS: dict[str, dict[str, list[str]]] = {
    "kernels": {
        "adagrad rules": [_KERNELS, "-k", "steps_follow and adagrad"],
        "other rules": [_KERNELS, "-k", "steps_follow and not adagrad"],
        "other rows": [_KERNELS, "-k", "not steps_follow"],
        "plans": ["tests/embedding", f"--ignore={_KERNELS}"],
        "copies and NCCL": ["tests/distributed"],
    },
    "job": {
        "eager": [_STEP_OPTIONS, "tests/job/test_not_finite.py", "-k", "not compile"],
        "models, caches and prediction": ["tests/job/test_gpu_jobs.py"],
        "features and regularisation": ["tests/job/test_features.py", "tests/job/test_regularisation.py"],
        "replayed steps": [_CUDA_GRAPH, "tests/job/test_torch_rules.py", "-k", "replayed_steps"],
        "refused models": [_CUDA_GRAPH, "-k", "model_that"],
        "other graphs": [_CUDA_GRAPH, "-k", "not (replayed_steps or model_that or compile)"],
    },
    "compile": {
        "jobs": [_STEP_OPTIONS, "-k", "compiled_steps"],
        "weight loads": [_STEP_OPTIONS, "-k", "compile and not compiled_steps"],
        "--cuda-graph": [_CUDA_GRAPH, "-k", "compile"],
    },
    "score": {"served scores": ["tests/scoring/test_served_scores.py"]},
}


def run_stages(names: Sequence[str], directory: Path, gpu: str) -> list[str]:
    """Return the tasks that have failed."""
    os.environ["PSGPU_TEST_DEVICE"] = "cuda"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an image may come with plugins that are slow or broken
    os.environ["PYTHONUNBUFFERED"] = "1"
    versions = {name: installed_version(name) for name in ("torch", "triton", "numba")}
    facts = {"gpu": gpu, "cpus": cpu_allowance(), "python": platform.python_version(), **versions}
    print(", ".join(f"{name} {value}" for name, value in facts.items()), flush=True)
    failed = []
    for name in names:
        stage = StageRun(name, directory, _STAGE_SECONDS, facts)
        if name == "bench":
            measure_rates(stage)
        else:
            _run_tests(stage, TESTS[name])
        failed += stage.failed
    return failed


def _run_tests(stage: StageRun, tasks: Mapping[str, Sequence[str]]) -> None:
    def run(task: str) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            pytest = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "-p", "no:cacheprovider"]
            stage.run(task, [*pytest, f"--basetemp={temporary}/tests", *tasks[task]])

    with ThreadPoolExecutor(len(tasks)) as threads:
        list(threads.map(run, tasks))
