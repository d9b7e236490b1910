"""A job that is killed at a seeded moment and resumed, against one that is left alone."""

import os
import random
import signal
import time

from tests.making import table_text, write_log
from tests.running import (
    assert_same_model,
    children_of,
    dump_lines,
    is_running,
    published,
    started,
    summary_of,
    train,
    wait_until,
)

MOMENTS = ("write-back", "saving", "publishing", "end of the day", "any")
VICTIMS = ("launcher", "worker", "server")
_WORKERS = 3


def job_options(directory):
    """Write the inputs of a job that uses everything that a resume must restore, and return its options."""
    log = write_log(directory, [1500, 700, 800], compress=[1])
    score = "base_threshold: 1 delta_threshold: 0.5 delete_threshold: 0.3"
    (directory / "fleet").write_text(table_text(threshold=1, score=score))
    model = {"hidden": "8,4", "dropout": 0.2, "batch_norm": True, "data_norm": True, "dense_lr_decay": 0.99}
    layout = {"workers": _WORKERS, "shards": 2, "batch_size": 50, "pass_size": 400, "epochs": 2, "device": "cpu"}
    days = {"checkpoint_every": 3, "publish_every": 2, "end_of_day": True, "resume": True}
    files = {"fleet_desc": directory / "fleet", "eval": directory / "data/part-2", "dump_fields": "label,prediction"}
    return log.options | model | layout | days | files


def outputs(directory):
    return {"output": directory / "out", "publish": directory / "published"}


def crash_and_resume(options, directory, reference, *, moment, victim, seed):
    """Kill the job, resume it, and assert that it wrote what the one in `reference` did.

    The seed chooses the pass, the delay, and which worker or server dies. Returns whether the kill came before the
    job had finished.
    """
    rng = random.Random(seed)
    number = rng.randint(1, 4)
    share = rng.uniform(0.05, 0.95)
    has_come = _moment_test(moment, directory, reference, number=number, share=share)
    with started("train", **options, **outputs(directory)) as job:
        while not has_come():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.001)
        longest_delay = 1 if moment == "any" else 0.01
        time.sleep(share * longest_delay)
        children = children_of(job)
        pids = {"launcher": [job.pid], "worker": children[:_WORKERS], "server": children[_WORKERS:]}
        os.kill(rng.choice(pids[victim]), signal.SIGKILL)
        job.wait(60)
        wait_until(lambda: not any(map(is_running, children)))
    interrupted = not (directory / "out/summary.json").exists()

    train(**options, **outputs(directory))
    _assert_same_results(directory / "out", reference / "out")
    assert published(directory / "published") == published(reference / "published")
    return interrupted


def _moment_test(moment, directory, reference, *, number, share):
    """Return a function that tells from the job's files whether the moment has come."""
    output = directory / "out"
    publications = directory / "published"
    whole_dump = _dumped_bytes(reference / "out")
    match moment:
        case "write-back":  # a pass's dump is written at the same time as its rows
            return lambda: _dumped_bytes(output) > share * whole_dump
        case "saving":
            return lambda: _has_begun(output / "checkpoint", number)
        case "publishing":  # the first publication is the base that the first delta follows
            return lambda: _has_begun(publications, number + 1)
        case "end of the day" if number % 2:  # at its shrink, which follows the last training pass
            return lambda: _dumped_bytes(output) == whole_dump
        case "end of the day":  # at its base
            last = len(os.listdir(reference / "published"))
            return lambda: _has_begun(publications, last)
        case "any":
            return (output / "job.toml").exists
    raise ValueError(moment)


def _dumped_bytes(output):
    return sum(path.stat().st_size for path in output.glob("dump/train/*/*"))


def _has_begun(directory, number):
    """Whether that checkpoint or publication is being written, or is complete."""
    return (directory / f".{number:06d}.partial").exists() or (directory / f"{number:06d}").exists()


def _assert_same_results(output, expected):
    assert_same_model(output, expected, tolerance=0)
    no_time = {"seconds": 0}
    for ours, theirs in zip(summary_of(output)["epochs"], summary_of(expected)["epochs"], strict=True):
        for phase in theirs:
            assert ours[phase] | no_time == theirs[phase] | no_time
    for folder in (expected / "dump").glob("*/*"):
        assert sorted(dump_lines(output / folder.relative_to(expected))) == sorted(dump_lines(folder))
