"""Which file a watching job takes next. Here a file's lines stand for its samples, and training is to list them."""

import copy
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import JobConfig
from psgpu.config.watching import day_offset
from psgpu.data import lookout
from psgpu.data.detect.later_files import LaterFiles
from psgpu.system.storage import locate
from psgpu.worker.feed.watching import file_queue
from psgpu.worker.feed.watching.file_queue import FileQueue
from psgpu.worker.feed.watching.journal import Journal
from psgpu.worker.feed.watching.turns import FileTurn
from psgpu.worker.job_plan import WatchPlan
from psgpu.worker.ledger import Ledger
from psgpu.worker.messages import Caution, Note, SkippedFile
from tests.faulty_s3 import faulty_s3

LINES = LaterFiles(options=JobConfig(train="t", output="o"), format_name="libsvm", header_names=(), command=None)
LONG_AGO = 1_000_000


@pytest.fixture(autouse=True, scope="module")
def without_pauses():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_LOCAL_PAUSE_SECONDS", "_REMOTE_PAUSE_SECONDS", "_PAUSE_PER_LOOK"):
            patch.setattr(lookout, name, 0)
        patch.setattr(file_queue, "REMEMBERED_GONE_FILES", 2)
        yield


class Job:
    def __init__(self, root, data=None, settle_seconds=0, quiet_seconds=1000):
        self.data = root / "data"
        self.data.mkdir()
        self.journal = root / "journal.json"
        self.events = []
        self._quiet_seconds = quiet_seconds
        self._watch = WatchPlan(
            paths=(str(data or self.data),),
            not_data=frozenset(),
            later_files=LINES,
            settle_seconds=settle_seconds,
            day_offset=None,
            publish_seconds=None,
            base_every=1,
            kept_bases=0,
            metrics_window=1,
        )
        self._saved = (Ledger(day_began=0), [], 0)
        self.crash()

    def crash(self):
        self.ledger, self.trained, self._passes = copy.deepcopy(self._saved)
        self._journal = Journal(locate(self.journal), self._passes)
        self._queue = FileQueue(self._watch, self.ledger, self._journal, self._quiet_seconds)

    def save(self):
        self._saved = (Ledger.from_record(self.ledger.to_record()), list(self.trained), self._passes)
        self._journal.saved_passes = self._passes

    def turns(self, count=30):
        for _ in range(count):
            turn = self._queue.next()
            if isinstance(turn, FileTurn):
                lines = locate(turn.file.path).read().decode().split()
                self.trained += lines[turn.entry.samples :]
                entry = turn.entry._replace(samples=len(lines), finished=True)
                self._queue.note_pass(self._passes, entry)
                self.ledger.note(entry)
                self._passes += 1
            else:
                self.ledger.amend(turn.amendment)
                self.events += filter(None, [turn.event])
        return self.trained

    def write(self, name, modified=None):
        path = self.data / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{name}\n")
        if modified:
            os.utime(path, (modified, modified))
        return path


def test_hidden_and_temporary_names_wait_for_their_renaming(tmp_path):
    job = Job(tmp_path, quiet_seconds=0.01)
    for name in (".a", "_SUCCESS", "b.tmp", "c._COPYING_", "day.partial/d", "part-10", "part-9"):
        job.write(name)
    assert job.turns() == ["part-9", "part-10"]
    time.sleep(0.02)
    job.turns(1)
    assert isinstance(job.events[-1], Note) and "with a temporary name: " in job.events[-1].text
    assert "b.tmp" in job.events[-1].text
    (job.data / "day.partial").rename(job.data / "day")
    assert job.turns()[2:] == ["day.partial/d"]


def test_a_file_that_is_still_written_waits_and_holds_up_no_other(tmp_path):
    job = Job(tmp_path, settle_seconds=0.2)
    job.write("b")
    with open(job.data / "a", "w") as growing:
        count = 0
        while not job.trained:
            count += 1
            print("line", file=growing, flush=True)
            job.turns(1)
    assert job.turns(1) == ["b"]
    time.sleep(0.25)
    assert job.turns() == ["b", *count * ["line"]]


def test_a_rotated_log_is_trained_to_its_end_and_its_successor_from_the_start(tmp_path):
    job = Job(tmp_path)
    log = job.write("log")
    job.turns()
    with log.open("a") as file:
        print("end", file=file)
    log.rename(job.data / "log-monday")
    log.write_text("tuesday")
    assert job.turns() == ["log", "end", "tuesday"]
    assert not any(isinstance(event, SkippedFile) for event in job.events)
    (job.data / "link").hardlink_to(log)
    assert job.turns() == ["log", "end", "tuesday"] and "a hard link to" in job.events[-1].reason


def test_a_new_file_with_the_content_of_a_deleted_one_is_trained(tmp_path):
    job = Job(tmp_path)
    first = job.write("a", modified=LONG_AGO)
    job.turns()
    first.unlink()
    (job.data / "b").write_text("a\n")
    assert job.turns() == ["a", "a"]


def test_objects_in_a_store_are_complete_at_once(tmp_path, monkeypatch):
    with faulty_s3(monkeypatch) as store:
        job = Job(tmp_path, data=store.root / "data", settle_seconds=1000)
        assert job.turns(2) == []
        store.objects["data/one"] = b"one\n"
        assert job.turns(3) == ["one"]
        store.objects["data/done/two"] = store.objects.pop("data/one")
        assert job.turns(3) == ["one"] and "is taken for" in job.events[-1].text


def test_a_directory_that_cannot_be_listed_is_named_once_and_costs_nothing(tmp_path):
    job = Job(tmp_path)
    job.write("a")
    job.turns()
    (job.data / "loop").symlink_to("loop")
    job.write("b")
    assert job.turns() == ["a"]
    (caution,) = job.events
    assert isinstance(caution, Caution) and "symbolic links" in caution.text
    (job.data / "loop").unlink()
    assert job.turns() == ["a", "b"]


def test_deleted_files_leave_the_ledger_and_are_not_trained_if_they_come_back(tmp_path):
    job = Job(tmp_path)
    names = [f"part-{number}" for number in range(30)]
    for number, name in enumerate(names):
        path = job.write(name, modified=LONG_AGO + number)
        job.turns(3)
        path.unlink()
        assert len(job.ledger.files) <= 4
    job.save()
    job.crash()
    for number, name in enumerate(names):
        job.write(name, modified=LONG_AGO + number)
    assert job.turns(40) == names
    assert isinstance(job.events[0], SkippedFile) and "If it is not, touch it" in job.events[0].reason
    (job.data / "part-0").touch()
    assert job.turns()[30:] == ["part-0"]


def test_an_old_file_that_waits_is_not_taken_for_a_forgotten_one(tmp_path):
    job = Job(tmp_path)
    paths = [job.write(f"part-{number}", modified=LONG_AGO - number) for number in range(12)]
    for path in paths:
        while path.name not in job.turns(1):
            assert not job.events
        path.unlink()


def test_the_journal_holds_only_what_came_after_the_checkpoint(tmp_path):
    job = Job(tmp_path)
    for name in "abcd":
        job.write(name)
        job.turns(2)
        if name == "b":
            job.save()
    assert [Path(file[0]).name for file in json.loads(job.journal.read_text())["files"]] == ["c", "d"]


def test_a_damaged_journal_costs_only_the_order(tmp_path, caplog):
    job = Job(tmp_path)
    for name in "cba":
        job.write(name)
        job.turns(2)
    job.journal.write_text("{")
    job.crash()
    assert job.turns() == ["a", "b", "c"] and "journal.json: damaged" in caplog.text


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["add", "append", "move", "turn", "save", "crash"]), st.integers(0, 5))))
def test_each_line_is_trained_once_whatever_happens(happenings):
    with tempfile.TemporaryDirectory() as root:
        job = Job(Path(root))
        lines = []
        for number, (what, which) in enumerate(happenings):
            files = sorted(job.data.iterdir())
            if what in ("add", "append"):
                path = files[which % len(files)] if files and what == "append" else job.data / f"{which}-{number}"
                with path.open("a") as file:
                    print(number, file=file)
                lines.append(str(number))
            elif what == "move" and files:
                files[which % len(files)].rename(job.data / f"{which}-{number}")
            elif what == "turn":
                job.turns(which)
            elif what == "save":
                job.save()
            elif what == "crash":
                job.crash()
        assert Counter(job.turns(3 * len(happenings))) == Counter(lines)


@given(st.permutations("abcde"), st.integers(0, 5), st.integers(0, 5))
@settings(max_examples=20)
def test_the_order_survives_two_crashes(names, saved_after, turns_between):
    with tempfile.TemporaryDirectory() as root:
        job = Job(Path(root))
        for number, name in enumerate(names):
            if number == saved_after:
                job.save()
            job.write(name)
            job.turns(2)
        job.crash()
        job.turns(turns_between)
        job.crash()
        assert job.turns() == names


@pytest.mark.parametrize(("text", "seconds"), [("04:00", 4 * 3600), ("04:00+08", 20 * 3600), ("23:30:10-01:00", 1810)])
def test_a_day_ends_at_a_time_in_utc_or_with_an_offset(text, seconds):
    assert day_offset(text) == seconds
