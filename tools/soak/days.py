"""The training of a soak: one job for each day, which starts from the day before and publishes as it goes."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from psgpu.checkpoint.manifest import open_checkpoint
from tests.running import command
from tools.soak.service import TIMEOUT_SECONDS, Program, Service

_SAMPLES = 300_000  # of a day
_SLOTS = 4
_VALUES = 20_000  # of a slot. With a limit, the tables stop growing


def start_day(service: Service, day: int, fleet_desc: Path, workers: int) -> Program:
    """It has --resume, so to start it again is all that a failure needs."""
    data = service.logs / "clicks.csv"
    _write_clicks(data, seed=day)
    outputs = service.disks[-1]
    shutil.rmtree(outputs / f"day-{day - 2}", ignore_errors=True)
    arguments = command(
        "train",
        train=data,
        fleet_desc=fleet_desc,
        servers=service.addresses,
        init_from=outputs / f"day-{day - 1}" if day else None,
        output=outputs / f"day-{day}",
        resume=True,
        hidden=16,
        device="cpu",
        workers=workers,
        threads_per_worker=1,
        batch_size=512,
        pass_size=4096,
        checkpoint_every=5,
        publish=service.publications,
        publish_every=7,
        end_of_day=day % 2 == 0,  # so that every other day ends on a delta
        timeout=TIMEOUT_SECONDS,
    )
    return Program(f"day {day}", arguments, service.logs)


def remove_old_publications(directory: Path) -> None:
    """Remove all before the newest base, as an operator would."""
    publications = sorted(directory.glob("0*"))
    bases = [path for path in publications if open_checkpoint(path).manifest.kind == "base"]
    for path in publications[: publications.index(bases[-1])]:
        shutil.rmtree(path)


def _write_clicks(path: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    values = rng.zipf(1.1, (_SLOTS, _SAMPLES)) % _VALUES
    columns = {"label": (rng.random(_SAMPLES) < 0.1 + 0.5 * (values[0] % 2)).astype(int)}
    columns |= {f"c{slot}": np.char.add("v", values[slot].astype(str)) for slot in range(_SLOTS)}
    pyarrow.csv.write_csv(pa.table(columns), path)
