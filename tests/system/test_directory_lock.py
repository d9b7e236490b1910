"""One writer for each directory: on one machine, through two mounts, and by the lease of an object store."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from psgpu import InputError, JobError
from psgpu.system.locks.directory_lock import LOCK_NAME, lock_directory, lock_output
from psgpu.system.locks.holder import Holder
from psgpu.system.locks.store_lease import StoreLease
from psgpu.system.storage import locate
from tests.running import in_background, isolated, program, wait_until

_HOLD = """
import os, sys
from psgpu.system.locks.directory_lock import lock_directory
from psgpu.system.storage import locate
lock = lock_directory(locate(sys.argv[1]), "a test")
if os.fork() == 0:
    lock.release()
    print("held", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def held_elsewhere(directory):
    """Give a process that holds the lock, and has a forked child which lives to the end of the block."""
    read_end, write_end = os.pipe()
    with open(read_end) as stdin, open(write_end, "w"):
        arguments = [sys.executable, "-c", _HOLD, str(directory)]
        with in_background(arguments, stdin=stdin) as process:
            assert process.stdout.readline() == "held\n"
            yield process


def assert_held_until_killed(holders_path, rivals_path):
    with held_elsewhere(holders_path) as process:
        with pytest.raises(InputError) as refusal:
            lock_directory(locate(rivals_path), "a rival")
        assert (
            str(refusal.value) == f"{rivals_path} is in use by a test (process {process.pid} on {socket.gethostname()})"
        )
        with pytest.raises(JobError, match="in use by a test .*, still after"):
            lock_directory(locate(rivals_path), "a rival", wait_seconds=0.1)
        process.send_signal(signal.SIGKILL)
        lock_directory(locate(rivals_path), "a rival", wait_seconds=60).release()


def test_a_holder_is_named_and_its_death_frees_the_lock_although_its_fork_lives(tmp_path):
    assert_held_until_killed(tmp_path / "new", tmp_path / "new")
    assert os.listdir(tmp_path / "new") == []


@contextlib.contextmanager
def mounted(script):
    """Run a script in a mount namespace, and give the path under which that namespace is seen."""
    with in_background([*isolated("mount"), "sh", "-c", f"{script} && echo mounted && exec sleep 600"]) as shell:
        if shell.stdout.readline() != "mounted\n":
            pytest.skip("this machine does not allow that mount")
        yield f"/proc/{shell.pid}/root"


@contextlib.contextmanager
def other_machines_view(export, mount_point):
    """Like NFS, bindfs forwards the locks of files, and not those of directories."""
    mount_point.mkdir()
    options = ["-f", "--multithreaded", "--enable-lock-forwarding", "-o", "attr_timeout=0,entry_timeout=0"]
    with in_background([*isolated("mount"), program("bindfs"), *options, export, mount_point]) as bindfs:
        view = f"/proc/{bindfs.pid}/root{mount_point}"
        wait_until(lambda: bindfs.poll() is not None or os.path.exists(f"{view}/data"))
        if bindfs.poll() is not None:
            pytest.skip("this machine has no FUSE")
        yield view


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can reach a FUSE mount from another namespace")
def test_the_lock_crosses_a_network_file_system(tmp_path):
    (tmp_path / "export/data").mkdir(parents=True)
    with (
        other_machines_view(tmp_path / "export", tmp_path / "first") as first,
        other_machines_view(tmp_path / "export", tmp_path / "second") as second,
    ):
        assert_held_until_killed(f"{first}/data", f"{second}/data")


@pytest.mark.parametrize("servers", ["", "host:7000"])
def test_the_first_release_which_locks_the_directory_itself_excludes_and_is_excluded(tmp_path, servers):
    released = os.open(tmp_path, os.O_RDONLY)
    with lock_directory(locate(tmp_path), "a test", servers=servers), pytest.raises(BlockingIOError):
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with pytest.raises(InputError, match="in use by a running server or job on this machine"):
        lock_directory(locate(tmp_path), "a test", servers=servers)
    os.close(released)
    assert os.listdir(tmp_path) == []


def test_writers_that_come_and_go_never_overlap(tmp_path):
    def write(_):
        with lock_output_in_turn(locate(tmp_path / "output")):
            (tmp_path / "inside").touch(exist_ok=False)
            time.sleep(0.001)
            (tmp_path / "inside").unlink()

    def lock_output_in_turn(output):
        while True:
            with contextlib.suppress(InputError):
                return lock_output(output)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(200)))
    assert os.listdir(tmp_path) == []


def test_only_the_next_holder_of_the_same_servers_lease_replaces_a_writer(tmp_path):
    root = locate(tmp_path)
    hung = lock_directory(root, "the hung run", servers="a:1")
    for servers in ("", "b:1"):
        with pytest.raises(InputError, match="the hung run"):
            lock_directory(root, "a rival", servers=servers)
    with lock_directory(root, "the new run", servers="a:1") as new:
        with pytest.raises(JobError, match="has lost its lock"):
            hung.confirm()
        hung.release()
        new.confirm()
        with pytest.raises(InputError, match="the new run"):
            lock_directory(root, "a rival")


def test_a_lock_file_that_is_damaged_is_taken_and_one_that_is_a_link_is_not_followed(tmp_path):
    (tmp_path / LOCK_NAME).write_bytes(b"\xff" * 5000)
    lock_directory(locate(tmp_path), "a test").release()
    (tmp_path / "other").write_text("mine")
    (tmp_path / LOCK_NAME).symlink_to(tmp_path / "other")
    with pytest.raises(JobError, match="cannot write"):
        lock_directory(locate(tmp_path), "a test")
    assert (tmp_path / "other").read_text() == "mine"


def test_a_copy_by_hard_links_is_free_once_the_holder_of_the_original_has_left(tmp_path):
    with lock_directory(locate(tmp_path / "original"), "a test"):
        shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=os.link)
    lock_directory(locate(tmp_path / "copy"), "a test").release()


def test_a_path_that_goes_up_from_a_link_locks_the_directory_that_it_names(tmp_path):
    (tmp_path / "runs/day1").mkdir(parents=True)
    (tmp_path / "newest").symlink_to(tmp_path / "runs/day1")
    with lock_directory(locate(f"{tmp_path}/newest/../day2"), "a test"):
        assert os.listdir(tmp_path / "runs/day2") == [LOCK_NAME]


_LOCK_AS_NOBODY = """
import os, sys
from psgpu import InputError
from psgpu.system.locks.directory_lock import lock_directory
from psgpu.system.locks.holder import Holder
from psgpu.system.storage import locate
Holder.from_record(b"{}")  # it imports what the other user may be unable to read
os.setuid(65534)
try:
    lock_directory(locate(sys.argv[1]), "a test").release()
    print("taken")
except InputError as error:
    print(error)
"""


@pytest.fixture
def shared_directory():
    """pytest's own directories are closed to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o777)
        yield Path(directory)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_users_who_share_a_directory_exclude_each_other_and_take_over_after_a_kill(shared_directory):
    def other_users_answer():
        done = subprocess.run([sys.executable, "-c", _LOCK_AS_NOBODY, shared_directory], capture_output=True, text=True)
        return done.stdout + done.stderr

    with held_elsewhere(shared_directory) as process:
        process.kill()
        process.wait()
    assert other_users_answer() == "taken\n"
    with held_elsewhere(shared_directory) as process:
        (shared_directory / LOCK_NAME).chmod(0o644)
        assert "is in use by a test" in other_users_answer()
        process.kill()
        process.wait()
    assert f"{LOCK_NAME} is left from another user's process" in other_users_answer()


def test_a_disk_without_room_for_the_file_still_keeps_out_this_machines_writers(tmp_path, caplog):
    with mounted(f"mount -t tmpfs -o nr_inodes=1 tmpfs {tmp_path}") as view:
        root = locate(f"{view}{tmp_path}")
        with lock_directory(root, "a test"), pytest.raises(InputError, match="in use"):
            lock_directory(root, "a rival")
    assert "No space left on device, so nothing keeps other machines from writing" in caplog.text


def test_a_directory_that_can_only_be_read_is_locked_against_its_writer(tmp_path):
    with mounted(f"mount --bind -o ro {tmp_path} {tmp_path}") as view:
        read_only = locate(f"{view}{tmp_path}")
        lock_directory(read_only, "a reader").release()
        with lock_directory(locate(tmp_path), "the writer"), pytest.raises(InputError, match="the writer"):
            lock_directory(read_only, "a reader")


def lease(directory, role, seconds=30, servers=""):
    """A store's lease needs only whole files and listings, which a local directory has too."""
    return StoreLease(locate(directory), Holder.this_process(role, servers, seconds), locate(directory / LOCK_NAME))


def test_a_lease_that_is_renewed_is_known_to_be_alive_and_is_free_once_released(tmp_path):
    rival = lease(tmp_path, "a rival")
    with lease(tmp_path, "the first", seconds=6) as first:
        assert first.try_to_take() is None
        assert not rival.try_to_take().is_alive
        wait_until(lambda: rival.try_to_take().is_alive)
        assert rival.try_to_take().holder.role == "the first"
    with rival:
        assert rival.try_to_take() is None
    assert os.listdir(tmp_path) == []


def test_a_dead_writers_lease_runs_out(tmp_path):
    (tmp_path / f"{LOCK_NAME}-dead").write_bytes(Holder(lease_seconds=0.3).new_record())
    began = time.monotonic()
    with lease(tmp_path, "the next") as successor:
        wait_until(lambda: successor.try_to_take() is None)
    assert time.monotonic() - began > 0.3
    assert os.listdir(tmp_path) == []


def test_a_writer_whose_lease_was_taken_cannot_commit(tmp_path):
    def is_refused():
        try:
            replaced.confirm()
        except JobError:
            return True

    with lease(tmp_path, "hung", seconds=0.3, servers="a:1") as replaced, lease(tmp_path, "new", servers="a:1") as new:
        assert replaced.try_to_take() is None
        wait_until(lambda: new.try_to_take() is None)
        wait_until(is_refused)
        new.confirm()


def test_of_writers_that_begin_together_at_most_one_gets_the_lease(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            leases = [lease(tmp_path, "a test") for _ in range(4)]
            assert list(pool.map(StoreLease.try_to_take, leases)).count(None) <= 1
            for each in leases:
                each.release()
