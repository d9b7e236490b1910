"""Run psgpu-train with its worker processes on the stand-in. The exit status is 1 if a fault is found."""

import argparse
import sys
import tempfile
import typing
from pathlib import Path

from psgpu.cli import train
from tools.stand_in_cuda import Settings, launching_on_stand_in, read_faults
from tools.stand_in_cuda.settings import Plant


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.stand_in_cuda", description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--skip-kernels", action="store_true", help="do not run Triton's kernels")
    parser.add_argument("--plant", choices=typing.get_args(Plant), help="make this fault on purpose")
    parser.add_argument("--fault-file", help="keep the faults in this file, as lines of JSON")
    parser.add_argument("train_arguments", nargs="+", help="psgpu-train's arguments, after --; not --workers 0")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        fault_file = Path(options.fault_file or f"{directory}/faults").absolute()
        fault_file.write_text("")
        settings = Settings(
            gpus=options.gpus, run_kernels=not options.skip_kernels, plant=options.plant, fault_file=str(fault_file)
        )
        sys.argv = ["psgpu-train", *options.train_arguments]
        status: int | str | None = 0
        try:
            with launching_on_stand_in(settings):
                train.main()
        except SystemExit as stop:
            status = stop.code
        faults = read_faults(fault_file)
    for fault in faults:
        print(f"{fault.place}: {fault.kind}: {fault.detail}", file=sys.stderr)
    sys.exit(1 if faults else status)


if __name__ == "__main__":
    main()
