"""Test and time psgpu on a GPU, from a checkout and without network. It needs the core dependencies and pytest."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "PSGPU_TEST_DEVICE": "cuda"}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

_KERNEL_TESTS = "tests/embedding/test_triton_kernels.py"
_STEP_TESTS = "tests/job/test_step_options.py"
# The groups run side by side. Each is a file and an expression for pytest's -k.
_TEST_GROUPS = [
    (_KERNEL_TESTS, "follow_the_reference and (adagrad or naive)"),
    (_KERNEL_TESTS, "not (follow_the_reference and (adagrad or naive)) and not compiles"),
    (_STEP_TESTS, "compile"),
    (_STEP_TESTS, "not compile"),
]
_TIMED_CASES: dict[str, dict[str, Any]] = {
    "embedding step": {},
    "at embedx_dim 63": {"dim": 63},
    "whole step": {"hidden": [400, 400, 400]},
}


def run_tests() -> int:
    """Return the number of groups that failed."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    processes = []
    for number, (file, selection) in enumerate(_TEST_GROUPS):
        command = [*pytest, file, "-k", selection, f"--basetemp={ROOT}/build/gpu-check-{number}"]
        processes.append(subprocess.Popen(command, env=ENVIRONMENT, cwd=ROOT))
    failed = [process for process in processes if process.wait() != 0]
    return len(failed)


def probe(module: str, function: str, **arguments: Any) -> dict[str, float]:
    """Run one of the benchmark's probes on the GPU, and return its figures."""
    command = [sys.executable, "-m", f"tools.bench.{module}", function, json.dumps(arguments | {"device": "cuda"})]
    printed = subprocess.check_output(command, env=ENVIRONMENT, cwd=ROOT, timeout=200)
    figures: dict[str, float] = json.loads(printed.splitlines()[-1])
    return figures


def copy_bandwidth() -> float:
    """Return the bytes that a copy on the GPU reads and writes in a second."""
    import torch

    source, target = torch.empty(2, 1 << 29, dtype=torch.uint8, device="cuda")

    def bandwidth(copies: int) -> float:
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        torch.cuda.synchronize()
        return 2 * copies * source.nbytes / (time.perf_counter() - began)

    bandwidth(copies=3)  # to warm up
    return bandwidth(copies=50)


def print_rates() -> None:
    bandwidth = copy_bandwidth()
    print(f"copy bandwidth {bandwidth / 1e9:,.0f} GB/s. Million samples/s, with the batches on the device:")
    for batch in (16_384, 65_536):
        for name, settings in _TIMED_CASES.items():
            ours = probe("steps", "steps", batch=batch, **settings)
            theirs = probe("torch_steps", "peer_steps", peer="bag", batch=batch, **settings)
            share = "" if "hidden" in settings else f", {ours['bytes_per_second'] / bandwidth:.0%} of the bandwidth"
            print(
                f"batch {batch:,}, {name}: {ours['device_rate'] / 1e6:.1f}, "
                f"{ours['device_rate'] / theirs['rate']:.1f} x nn.EmbeddingBag{share}; "
                f"{ours['rate'] / 1e6:.1f} with planning and upload",
                flush=True,
            )


def main() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU, so nothing was checked")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    (ROOT / "build").mkdir(exist_ok=True)
    failed = run_tests()
    probe("steps", "steps", hidden=[64, 32], samples=100_000, strict=True)
    print("no step made a host sync")
    print_rates()
    if failed:
        sys.exit(f"gpu-check: {failed} of {len(_TEST_GROUPS)} groups of tests failed")


if __name__ == "__main__":
    main()
