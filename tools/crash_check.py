"""Kill a three-worker job at 20 seeded moments, resume it, and compare every bit. Run: python -m tools.crash_check"""

import tempfile
from pathlib import Path

from tests.job.crashing import MOMENTS, VICTIMS, crash_and_resume, job_options, outputs
from tests.running import train


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        options = job_options(root)
        train(**options, **outputs(root))
        for seed in range(20):
            moment = MOMENTS[seed % len(MOMENTS)]  # the two lengths are coprime, so every pair comes up
            victim = VICTIMS[seed % len(VICTIMS)]
            interrupted = crash_and_resume(options, root / str(seed), root, moment=moment, victim=victim, seed=seed)
            remark = "" if interrupted else "; the job had finished"
            print(f"seed {seed}: {victim} at {moment}: the same bits{remark}", flush=True)


if __name__ == "__main__":
    main()
