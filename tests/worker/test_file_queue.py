"""Which file a watching job takes next. Here a file's lines stand for its samples, and training is to list them."""

import copy
import errno
import gzip
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pyarrow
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
FAR_AHEAD = 4_000_000_000


@pytest.fixture(autouse=True, scope="module")
def without_pauses():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_LOCAL_PAUSE_SECONDS", "_REMOTE_PAUSE_SECONDS", "_PAUSE_PER_LOOK"):
            patch.setattr(lookout, name, 0)
        patch.setattr(file_queue, "REMEMBERED_GONE_FILES", 2)
        yield


@pytest.fixture
def clock(monkeypatch):
    """The time by which files settle and reminders come stands still, unless the test moves it."""
    clock = SimpleNamespace(now=0, time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(lookout, "time", clock)
    return clock


class Job:
    def __init__(self, root, data=None, settle_seconds=0, quiet_seconds=1000):
        self.data = root / "data"
        self.data.mkdir()
        self.journal = root / "journal.json"
        self.events = []
        self.catches_up = False  # after the last turn
        self._writes = 0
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
                stored = pyarrow.BufferReader(locate(turn.file.path).read())
                lines = pyarrow.input_stream(stored, turn.file.compression).read().decode().split()
                self.trained += lines[turn.entry.samples :]
                entry = turn.entry._replace(samples=len(lines), finished=True)
                self._queue.note_pass(self._passes, entry)
                self.ledger.note(entry)
                self._passes += 1
                self.catches_up = turn.catches_up(self._passes, ends_file=True)
            else:
                self.catches_up = turn.catches_up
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

    def append(self, name, *lines):
        """Each write gets a time of its own, which a file system's coarse clock would not give it."""
        with (self.data / name).open("a") as file:
            print(*lines, sep="\n", file=file)
        self._writes += 1
        os.utime(self.data / name, (FAR_AHEAD + self._writes,) * 2)

    def rotate(self, how):
        """As logrotate does, with app.log and two older files."""
        suffix = ".gz" if "compress" in how else ""
        log, first = self.data / "app.log", self.data / "app.log.1"
        if (self.data / f"app.log.1{suffix}").exists():
            (self.data / f"app.log.1{suffix}").rename(self.data / f"app.log.2{suffix}")
        if "copytruncate" in how:
            shutil.copy2(log, first)
            os.truncate(log, 0)
        else:
            log.rename(first)
        if suffix:
            compress(first)

    def skipped(self):
        return [event.reason for event in self.events if isinstance(event, SkippedFile)]


def compress(path, keep=False):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, packed)
    if not keep:
        path.unlink()
    return packed


def test_hidden_and_temporary_names_wait_for_their_renaming(tmp_path, clock):
    job = Job(tmp_path, quiet_seconds=10)
    for name in (".a", "_SUCCESS", "b.tmp", "c._COPYING_", "day.partial/d", "part-10", "part-9"):
        job.write(name)
    assert job.turns() == ["part-9", "part-10"]
    clock.now += 10
    job.turns(1)
    assert isinstance(job.events[-1], Note) and "with a temporary name: " in job.events[-1].text
    assert "b.tmp" in job.events[-1].text
    (job.data / "day.partial").rename(job.data / "day")
    assert job.turns()[2:] == ["day.partial/d"]


def test_a_file_that_is_still_written_waits_and_holds_up_no_other(tmp_path, clock):
    job = Job(tmp_path, settle_seconds=2)
    job.write("b")
    for trained in ([], [], ["b"], ["b"]):
        job.append("a", "line")
        assert job.turns() == trained
        clock.now += 1
    assert job.turns() == ["b"]
    clock.now += 1
    assert job.turns() == ["b", *4 * ["line"]]


@pytest.mark.parametrize("fate", ["grows", "is rotated", "goes", "never settles"])
def test_a_resumed_job_catches_up_while_a_changed_file_settles(tmp_path, clock, fate):
    job = Job(tmp_path, settle_seconds=2)
    job.append("app.log", "old")
    job.write("b")
    job.turns()
    clock.now += 2
    assert job.turns() == ["old", "b"] and not job.catches_up
    job.append("app.log", "new")
    if fate == "is rotated":
        job.rotate("rename")
    job.crash()
    for _ in range(10):
        job.turns(1)
        assert job.catches_up
    assert job.trained == ["b"]

    if fate == "goes":
        (job.data / "app.log").unlink()
    if fate == "never settles":  # another file brings the job to its old number of passes
        job.write("c")
        job.turns()
        job.append("app.log", "newer")
    clock.now += 2
    assert job.turns() == {"goes": ["b"], "never settles": ["b", "c"]}.get(fate, ["b", "old", "new"])
    assert not job.catches_up


def test_reminders_come_at_doubling_intervals_of_up_to_an_hour(tmp_path, clock):
    job = Job(tmp_path, quiet_seconds=1000)
    for clock.now in range(0, 12_000, 200):
        job.turns(1)
    assert [event.text.split()[5] for event in job.events] == ["1,000", "2,000", "4,000", "7,600", "11,200"]


@pytest.mark.parametrize("how", ["move", "copytruncate", "compress", "copytruncate and compress"])
@pytest.mark.parametrize("days_between_looks", [1, 2, 3])
@pytest.mark.parametrize("is_down", [False, True])
def test_every_day_of_a_rotating_log_is_trained_once_and_in_order(tmp_path, how, days_between_looks, is_down):
    job = Job(tmp_path)
    lines = []
    for day in range(4 * days_between_looks + 1):
        if day and days_between_looks < 3:  # else the file is deleted before the job looks again
            lines.append(f"evening{day - 1}")
            job.append("app.log", lines[-1])
        if day:
            job.rotate(how)
        lines.append(f"morning{day}")
        job.append("app.log", lines[-1])
        if day % days_between_looks == 0:
            if is_down:
                job.save()
                job.crash()
            assert job.turns() == lines
    assert not job.skipped()


def test_an_edited_file_of_a_rotation_is_not_trained_again(tmp_path):
    job = Job(tmp_path)
    job.append("app.log.1", "a")
    job.append("app.log", "b", "c")
    job.turns()
    os.truncate(job.data / "app.log", 0)
    job.append("app.log", "c")
    assert job.turns() == ["a", "b", "c"] and "rewritten" in job.skipped()[0]


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_name_that_was_seen_vacant_may_be_used_again_also_across_a_crash(tmp_path, is_emptied):
    job = Job(tmp_path)
    job.append("5.csv", "first")
    job.turns()
    job.save()
    (job.data / "5.csv").rename(tmp_path / "archived")
    if is_emptied:
        (job.data / "5.csv").touch()
    job.turns()
    job.append("5.csv", "second")
    assert job.turns() == ["first", "second"]
    job.crash()
    assert job.turns() == ["first", "second"]
    (tmp_path / "archived").rename(job.data / "5.csv")
    assert job.turns() == ["first", "second"] and not job.skipped()


@pytest.mark.parametrize("count", [3, 20_000, 300_000])
def test_a_trained_file_is_recognised_however_it_is_compressed(tmp_path, count):
    job = Job(tmp_path)
    lines = list(map(str, range(count)))
    job.append("a", *lines)
    job.turns()
    packed = compress(job.data / "a", keep=True)
    assert job.turns() == lines and "a copy of" in job.skipped()[0]
    packed.unlink()
    job.append("a", "more")
    packed = compress(job.data / "a").rename(job.data / "other")
    assert job.turns() == [*lines, "more"]
    (job.data / "other.zst").write_bytes(pyarrow.compress(gzip.decompress(packed.read_bytes()), "zstd", asbytes=True))
    packed.unlink()
    assert job.turns() == [*lines, "more"] and len(job.skipped()) == 1


def test_a_compressed_file_that_only_begins_like_a_trained_one_is_new(tmp_path):
    job = Job(tmp_path)
    lines = list(map(str, range(20_000)))
    job.append("a", *lines, "one")
    job.turns()
    job.append("b", *lines, "two")
    compress(job.data / "b")
    assert job.turns() == [*lines, "one", *lines, "two"]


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


def test_a_directory_that_cannot_be_listed_is_named_once_and_costs_nothing(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    job = Job(tmp_path)
    job.write("a")
    job.turns()
    job.write("b")
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", fail)
        assert job.turns() == ["a"]
    (caution,) = job.events
    assert isinstance(caution, Caution) and "Input/output error" in caution.text
    assert job.turns() == ["a", "b"]


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_a_looping_link_is_named_once_and_holds_up_no_file(tmp_path, pattern):
    job = Job(tmp_path, data=tmp_path / "data" / pattern)
    (job.data / "loop").symlink_to("loop")
    job.write("a")
    assert job.turns() == ["a"]
    assert job.skipped() == [f"{job.data / 'loop'}: Too many levels of symbolic links"]


def test_deleted_files_leave_the_ledger_and_are_not_trained_if_they_come_back(tmp_path):
    job = Job(tmp_path)
    names = [f"part-{number}" for number in range(30)]
    for number, name in enumerate(names):
        path = job.write(name, modified=LONG_AGO + number)
        job.turns(3)
        path.unlink()
        assert len(job.ledger.files) + len(job.ledger.gone) <= 4
    job.save()
    job.crash()
    for number, name in enumerate(names):
        job.write(name, modified=LONG_AGO + number)
    assert job.turns(50) == names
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


HAPPENINGS = ["add", "append", "move", "move onto", "swap", "copytruncate", "compress", "turn", "save", "crash"]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(HAPPENINGS), st.integers(0, 5)), min_size=10))
def test_each_line_is_trained_once_whatever_happens(happenings):
    with tempfile.TemporaryDirectory() as root:
        job = Job(Path(root))
        lines = []
        for number, (what, which) in enumerate(happenings):
            files = sorted(path for path in job.data.iterdir() if path.suffix != ".gz")
            new = job.data / f"{which}-{number}"
            chosen = files[which % len(files)] if files else None
            other = files[(which + 1) % len(files)] if len(files) > 1 else None
            if what in ("add", "append"):
                job.append((chosen if chosen and what == "append" else new).name, number)
                lines.append(str(number))
            elif what == "move" and chosen:
                chosen.rename(new)
            elif what == "move onto" and other:  # it deletes that one, which is safe once a checkpoint has it
                job.turns(5 * len(happenings))
                job.save()
                chosen.rename(other)
            elif what == "swap" and other:
                chosen.rename(new)
                other.rename(chosen)
                new.rename(other)
            elif what == "copytruncate" and chosen:
                shutil.copy2(chosen, new)
                os.truncate(chosen, 0)
                job.append(chosen.name, number)
                lines.append(str(number))
            elif what == "compress" and chosen:
                compress(chosen.rename(new))
            elif what == "turn":
                job.turns(which)
            elif what == "save":
                job.save()
            elif what == "crash":
                job.crash()
        assert Counter(job.turns(5 * len(happenings))) == Counter(lines)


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


MANY_LINES = [f"line-{number}" for number in range(20_000)]  # more than a file's head holds


@pytest.mark.parametrize("lines", [MANY_LINES[:10], MANY_LINES], ids=["short", "long"])
def test_a_rotations_copy_that_stalls_halfway_is_not_trained(tmp_path, lines):
    job = Job(tmp_path)
    half = len(lines) // 2
    for name, own in (("app.log", lines), ("app.log.1", lines[:half]), ("app.log.1", lines[half:])):
        job.append(name, *own)
        job.turns()
    os.truncate(job.data / "app.log", 0)
    job.turns()
    assert job.trained == lines
    assert "app.log.1: a copy of the beginning of" in job.skipped()[0]


def test_a_copy_that_lacks_the_truncated_logs_end_is_not_trained(tmp_path):
    job = Job(tmp_path)
    job.append("app.log", *MANY_LINES)
    job.turns()
    os.truncate(job.data / "app.log", 0)
    job.append("app.log.1", *MANY_LINES[:-1])
    job.turns()
    assert job.trained == MANY_LINES


def test_a_copy_that_was_skipped_beside_its_log_gives_its_new_lines_later(tmp_path):
    job = Job(tmp_path)
    job.append("app.log", "a")
    job.turns()
    job.append("app.log.1", "a", "b")
    job.turns()
    os.truncate(job.data / "app.log", 0)
    job.turns()
    assert job.trained == ["a", "b"]


def test_a_file_that_is_compressed_anew_is_not_trained_again(tmp_path):
    job = Job(tmp_path)
    text = "".join(f"{line}\n" for line in MANY_LINES).encode()
    for level in (1, 9):
        (job.data / "1.gz").write_bytes(gzip.compress(text, level))
        job.turns()
        (job.data / "1.gz").unlink()
        job.turns()
    assert job.trained == MANY_LINES


def test_dated_files_go_before_their_log(tmp_path):
    job = Job(tmp_path)
    for name, line in (("app.log", "c"), ("app.log-20260131", "b"), ("app.log-20260130", "a")):
        job.append(name, line)
    job.turns()
    assert job.trained == ["a", "b", "c"]
