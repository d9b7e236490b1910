"""A directory that click logs arrive in, and a job that watches it."""

import datetime
import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import psgpu
from tests.running import saved_lines, train_here, wait_until

HEADER = "clicked,user,item,price\n"


def click_rows(count, seed):
    rng = np.random.default_rng(seed)
    users = (400 * rng.random(count) ** 2).astype(int)
    items = rng.integers(0, 20, count)
    clicks = rng.random(count) < items / 20
    prices = rng.random(count)
    return [f"{c:d},u{u},i{i},{p:.3f}\n" for c, u, i, p in zip(clicks, users, items, prices, strict=True)]


def shows_in(rows):
    """Count each key's shows without psgpu's readers."""
    shows = Counter()
    for place, column in ((1, "user"), (2, "item")):
        shows.update(psgpu.hash_keys(column, [row.split(",")[place] for row in rows]).tolist())
    return dict(shows)


def time_of_day(moment):
    return datetime.datetime.fromtimestamp(moment, datetime.UTC).time().isoformat()


class Site:
    """The directories of one job."""

    def __init__(self, root):
        self.data = root / "data"
        self.output = root / "out"
        self.models = root / "models"
        self.data.mkdir(parents=True)
        self.options = {"train": self.data, "output": self.output, "watch": True, "resume": True, "settle_seconds": 0}
        self.options |= {"label": "clicked", "sparse": "user,item", "dense": "price", "hidden": "4"}
        self.options |= {"batch_size": 50, "pass_size": 200, "device": "cpu", "threads_per_worker": 1}
        self.publishing = {"publish": self.models, "publish_interval": 0, "base_threshold": 0, "delta_threshold": 0}
        self._has_ended = threading.Event()

    def put(self, name, content, modified=None):
        """Rename a file of rows or of bytes into place, and return the content."""
        hidden = self.data / ".arriving"
        hidden.write_bytes(content if isinstance(content, bytes) else "".join([HEADER, *content]).encode())
        if modified:
            os.utime(hidden, (modified, modified))
        hidden.rename(self.data / name)
        return content

    def events(self, kind):
        history = self.output / "metrics.jsonl"
        lines = history.read_text().splitlines() if history.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def trained_files(self):
        return [os.path.basename(event["file"]) for event in self.events("pass") if event["ends_file"]]

    def reasons(self):
        """Why files were skipped, by name."""
        return {os.path.basename(event["file"]): event["reason"] for event in self.events("skipped")}

    def wait(self, condition):
        wait_until(lambda: condition() or self._has_ended.is_set(), 25)

    def wait_for(self, *names):
        """Until each file is trained or skipped."""
        self.wait(lambda: {*self.trained_files(), *self.reasons()}.issuperset(names))

    def saved_shows(self):
        return {key: line[1] for key, line in saved_lines(self.output).items()}

    def run(self, script, run_job=train_here, **options):
        """Run the job in this process and the script beside it. Then stop the job, and return its summary."""

        def act():
            try:
                script()
            finally:
                while not self._has_ended.is_set():  # a signal before the job has begun is lost
                    os.kill(os.getpid(), signal.SIGTERM)
                    self._has_ended.wait(0.2)

        self._has_ended.clear()
        previous = signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            with ThreadPoolExecutor(1) as pool:
                acting = pool.submit(act)
                try:
                    summary = run_job(**self.options | options)
                finally:
                    self._has_ended.set()
                acting.result()
        finally:
            signal.signal(signal.SIGTERM, previous)
        return summary
