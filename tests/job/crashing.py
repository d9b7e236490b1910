"""A job that is killed at a seeded moment and resumed, against one that is left alone."""

import json
import os
import random
import signal
import time

from tests.making import table_text, write_log
from tests.running import assert_same_model, children_of, dump_lines, is_running, published, started, train, wait_until

MOMENTS = ("write-back", "saving", "publishing", "end of the day", "any")
VICTIMS = ("launcher", "worker", "server")


def job_options(directory):
    log = write_log(directory, [1500, 700, 800], compress=[1])
    score = "base_threshold: 1 delta_threshold: 0.5 delete_threshold: 0.3"
    (directory / "fleet").write_text(table_text(threshold=1, score=score))
    model = {"hidden": "8,4", "dropout": 0.2, "batch_norm": True, "data_norm": True, "dense_lr_decay": 0.99}
    layout = {"workers": 3, "shards": 2, "batch_size": 50, "pass_size": 400, "epochs": 2, "device": "cpu"}
    days = {"checkpoint_every": 3, "publish_every": 2, "end_of_day": True, "resume": True}
    files = {"fleet_desc": directory / "fleet", "eval": directory / "data/part-2", "dump_fields": "label,prediction"}
    return log.options | model | layout | days | files


def outputs(directory):
    return {"output": directory / "out", "publish": directory / "published"}


def crash_and_resume(options, directory, reference, seed):
    """Returns what was killed when, and whether the job had not finished by then."""
    rng, moment, victim = random.Random(seed), MOMENTS[seed % 5], VICTIMS[seed % 3]
    out, number, share = directory / "out", rng.randint(1, 4), rng.uniform(0.05, 0.95)

    def dumped_bytes(root):
        return sum(path.stat().st_size for path in root.glob("dump/train/*/*"))

    def begun(root, number):
        return (root / f".{number:06d}.partial").exists() or (root / f"{number:06d}").exists()

    whole, last = dumped_bytes(reference / "out"), len(os.listdir(reference / "published"))
    reached = {  # a pass's dump is written at the same time as its rows
        "write-back": lambda: dumped_bytes(out) > share * whole,
        "saving": lambda: begun(out / "checkpoint", number),
        "publishing": lambda: begun(directory / "published", number + 1),
        "end of the day": lambda: dumped_bytes(out) == whole if number % 2 else begun(directory / "published", last),
        "any": lambda: (out / "job.toml").exists(),
    }[moment]
    with started("train", **options, **outputs(directory)) as job:
        while not reached():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.001)
        time.sleep(share if moment == "any" else share * 0.01)
        children = children_of(job)
        os.kill(
            {"launcher": job.pid, "worker": rng.choice(children[:3]), "server": rng.choice(children[3:])}[victim],
            signal.SIGKILL,
        )
        job.wait(60)
        wait_until(lambda: not any(map(is_running, children)))
    interrupted = not (out / "summary.json").exists()

    resumed, expected = train(**options, **outputs(directory)), json.loads((reference / "out/summary.json").read_text())
    assert_same_model(out, reference / "out", tolerance=0)
    for ours, theirs in zip(resumed["epochs"], expected["epochs"], strict=True):
        assert all(ours[phase] | {"seconds": 0} == theirs[phase] | {"seconds": 0} for phase in theirs)
    for folder in (reference / "out/dump").glob("*/*"):
        assert sorted(dump_lines(out / folder.relative_to(reference / "out"))) == sorted(dump_lines(folder))
    assert published(directory / "published") == published(reference / "published")
    return f"{victim} at {moment}", interrupted
