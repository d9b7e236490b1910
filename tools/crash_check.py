"""Kill a three-worker job at 20 seeded moments, resume it, and compare every bit. Run: python -m tools.crash_check"""

import tempfile
from pathlib import Path

from tests.job.crashing import crash_and_resume, job_options, outputs
from tests.running import train


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        options = job_options(root)
        train(**options, **outputs(root))
        for seed in range(20):
            what, interrupted = crash_and_resume(options, root / str(seed), root, seed)
            print(f"seed {seed}: {what}: the same bits" + "; the job had finished" * (not interrupted), flush=True)


if __name__ == "__main__":
    main()
