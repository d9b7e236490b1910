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
_TESTS = (
    ["tests/embedding/test_triton_kernels.py", "-k", "follow_the_reference and (adagrad or naive)"],
    [
        "tests/embedding/test_triton_kernels.py",
        "-k",
        "not (follow_the_reference and (adagrad or naive)) and not compiles",
    ],
    ["tests/job/test_step_options.py", "-k", "compile"],
    ["tests/job/test_step_options.py", "-k", "not compile"],
)


def probe(module: str, function: str, **arguments: Any) -> dict[str, float]:
    command = [sys.executable, "-m", f"tools.bench.{module}", function, json.dumps(arguments | {"device": "cuda"})]
    figures: dict[str, float] = json.loads(
        subprocess.check_output(command, env=ENVIRONMENT, cwd=ROOT, timeout=200).splitlines()[-1]
    )
    return figures


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    import torch

    source, target = torch.empty(2, 1 << 29, dtype=torch.uint8, device="cuda")
    for count in (3, 50):
        began = time.perf_counter()
        for _ in range(count):
            target.copy_(source)
        torch.cuda.synchronize()
    return 2 * count * source.nbytes / (time.perf_counter() - began)


def main() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU, so nothing was checked")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    tests = [
        subprocess.Popen([*pytest, *words, f"--basetemp={ROOT}/build/gpu-check-{i}"], env=ENVIRONMENT, cwd=ROOT)
        for i, words in enumerate(_TESTS)
    ]
    failed = sum(bool(test.wait()) for test in tests)

    probe("steps", "steps", hidden=[64, 32], samples=100_000, strict=True)
    print("no step made a host sync")
    bandwidth = copy_bandwidth()
    print(f"copy bandwidth {bandwidth / 1e9:,.0f} GB/s. Million samples/s, with the batches on the device:")
    for batch in (16_384, 65_536):
        for name, settings in (
            ("embedding step", {}),
            ("at embedx_dim 63", {"dim": 63}),
            ("whole step", {"hidden": [400] * 3}),
        ):
            ours, theirs = (
                probe("steps", "steps", batch=batch, **settings),
                probe("torch_steps", "peer_steps", peer="bag", batch=batch, **settings),
            )
            share = "" if "hidden" in settings else f", {ours['bytes_per_second'] / bandwidth:.0%} of the bandwidth"
            print(
                f"batch {batch:,}, {name}: {ours['device_rate'] / 1e6:.1f}, "
                f"{ours['device_rate'] / theirs['rate']:.1f} x nn.EmbeddingBag{share}; "
                f"{ours['rate'] / 1e6:.1f} with planning and upload",
                flush=True,
            )
    sys.exit(f"gpu-check: {failed} of {len(tests)} groups of tests failed" if failed else 0)


if __name__ == "__main__":
    (ROOT / "build").mkdir(exist_ok=True)
    main()
