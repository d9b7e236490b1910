"""The whole loop: click logs arrive, psgpu-train publishes, and the scores of psgpu-score follow.

In each log the users prefer another item. This prints how long the server takes to prefer it too.

Usage: python examples/continuous.py NEW_DIR [options for psgpu-train]
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

ITEMS = [f"item-{number}" for number in range(20)]
USERS = 2000
SAMPLES_IN_LOG = 20_000
SHIFTS = 5
PATIENCE_SECONDS = 300  # the first run compiles kernels


def deliver_log(directory: Path, favourite: int) -> float:
    """Write a log under a hidden name and rename it, so that it is never seen half written. Returns when that was."""
    rng = np.random.default_rng(favourite)
    users = rng.integers(USERS, size=SAMPLES_IN_LOG)
    items = rng.integers(len(ITEMS), size=SAMPLES_IN_LOG)
    clicks = rng.random(SAMPLES_IN_LOG) < np.where(items == favourite, 0.6, 0.1)
    lines = [f"{click:d},user-{user},{ITEMS[item]}\n" for click, user, item in zip(clicks, users, items, strict=True)]
    hidden = directory / ".arriving"
    hidden.write_text("".join(["clicked,user,item\n", *lines]))
    hidden.rename(directory / f"log-{favourite}.csv")
    return time.monotonic()


def scores(url: str) -> tuple[list[float], str]:
    """Return one user's score for every item, and the number of the publication that gave them."""
    inputs = [
        {"name": "user", "shape": [1], "datatype": "BYTES", "data": ["user-1"]},
        {"name": "item", "shape": [len(ITEMS)], "datatype": "BYTES", "data": ITEMS},
    ]
    request = urllib.request.Request(f"{url}/v2/models/psgpu/infer", json.dumps({"inputs": inputs}).encode())
    with urllib.request.urlopen(request, timeout=10) as response:
        reply = json.load(response)
    (prediction,) = [output for output in reply["outputs"] if output["name"] == "prediction"]
    return prediction["data"], reply["model_version"]


def is_ready(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/v2/health/ready", timeout=10).close()
    except urllib.error.HTTPError:
        return False
    return True


def wait_until(condition: Callable[[], bool], processes: list[subprocess.Popen[str]]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            sys.exit("the scores do not follow. See train.log and score.log")
        time.sleep(0.05)


@contextlib.contextmanager
def running(command: str, arguments: list[str], directory: Path) -> Iterator[subprocess.Popen[str]]:
    """Run psgpu-COMMAND in the directory, and stop it with SIGTERM afterwards."""
    words = [sys.executable, "-m", f"psgpu.cli.{command}", *arguments]
    with (
        (directory / f"{command}.log").open("w") as log,
        subprocess.Popen(words, cwd=directory, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()


def http_url(server: subprocess.Popen[str]) -> str:
    for line in server.stdout or ():
        if line.startswith("http on "):
            return f"http://{line.split()[-1]}"
    sys.exit("psgpu-score has not started. See score.log")


def follow_shift(url: str, logs: Path, favourite: int, processes: list[subprocess.Popen[str]]) -> float:
    """Deliver a log with a new favourite, and return the seconds until that has the best score."""
    before, _ = scores(url)
    arrived = deliver_log(logs, favourite)
    wait_until(lambda: int(np.argmax(scores(url)[0])) == favourite, processes)
    seconds = time.monotonic() - arrived
    time.sleep(1)  # the server may still have been applying the publication's rows
    after, publication = scores(url)
    print(
        f"{ITEMS[favourite]} is first after {seconds:.2f} s: its score went from {before[favourite]:.2f} to "
        f"{after[favourite]:.2f} with publication {publication}",
        flush=True,
    )
    return seconds


def main(directory: Path, more_options: list[str]) -> None:
    logs = directory / "logs"
    logs.mkdir(parents=True)
    training = "--watch --train logs --output out --label clicked --sparse user,item --hidden 32 --sparse-lr 0.5"
    publishing = "--settle-seconds 0 --publish models --publish-interval 1 --metrics-window 50000"
    serving = "--follow models --listen 127.0.0.1:0 --http-listen 127.0.0.1:0"
    with (
        running("train", [*training.split(), *publishing.split(), *more_options], directory) as trainer,
        running("score", serving.split(), directory) as server,
    ):
        url = http_url(server)
        deliver_log(logs, favourite=0)
        wait_until(lambda: is_ready(url), [trainer, server])
        delays = [follow_shift(url, logs, favourite, [trainer, server]) for favourite in range(1, SHIFTS + 1)]
    print(f"from a file's arrival to its score: median {statistics.median(delays):.2f} s, most {max(delays):.2f} s")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or Path(sys.argv[1]).exists():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
