"""Test and time psgpu on a GPU, from a checkout, without network and without installing it.

Each stage ends within 8 minutes, goes on after a failure, and writes STAGE.log and STAGE.json into --output.
`budget` needs no GPU. It prints, as one line of JSON, what a job on workload W asks of the host.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("kernels", "job", "compile", "score", "bench")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)} (default: all), or budget")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check", help="default: build/gpu-check")
    parser.add_argument("--files", type=int, default=16, help="how many of W's 16 files `budget` trains on")
    options = parser.parse_args()
    stages = options.stages or list(STAGES)
    if stages != ["budget"] and not set(stages) <= set(STAGES):
        parser.error(f"give any of {', '.join(STAGES)}, or budget alone")
    if not 1 <= options.files <= 16:
        parser.error("--files must be from 1 to 16")

    # Commands run in the checkout, so a relative entry of PYTHONPATH would no longer be found.
    folders = [ROOT, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(folder.resolve()) for folder in folders)
    sys.path.insert(0, str(ROOT))
    from tools.gpu.requirements import UnfitMachineError, check_gpu, check_packages

    try:
        check_packages(for_tests=stages != ["budget"], for_servers="score" in stages)
        if stages == ["budget"]:
            _print_budget(options.files)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            os.environ.pop("TRITON_INTERPRET", None)
            _run_stages(stages, options.output.resolve(), gpu=check_gpu())
    except UnfitMachineError as error:
        sys.exit(f"gpu-check: {error}")


def _print_budget(files: int) -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
    from tools.gpu.budget import print_budget

    print_budget(files)


def _run_stages(stages: list[str], output: Path, gpu: str) -> None:
    from tools.gpu.stages import run_stages

    failed = run_stages(stages, output, gpu)
    if failed:
        sys.exit(f"gpu-check: these failed: {', '.join(failed)}. The logs are in {output}.")


if __name__ == "__main__":
    main()
