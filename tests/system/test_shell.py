"""Shell commands on streams: their deadlines, and that none of their processes stays."""

import io
import sys
import threading
import time

import pytest

from psgpu.errors import JobError
from psgpu.system.shell import ending_commands, filtered, piped
from tests.running import in_background, is_running, wait_until

MUCH = b"a line\n" * 200_000  # more than a pipe holds


class Background:
    """A process that a command starts, and does not wait for."""

    def __init__(self, path):
        self._path = path

    def start(self, redirection=">/dev/null"):
        return f"sleep 60 {redirection} & echo $! > {self._path};"

    def wait_for_start(self):
        wait_until(lambda: self._path.exists() and self._path.read_text().endswith("\n"), 30)

    def assert_ends(self):
        wait_until(lambda: not is_running(int(self._path.read_text())), 5)


@pytest.fixture
def background(tmp_path):
    return Background(tmp_path / "pid")


def read_through(command, timeout=30):
    with piped(io.BytesIO(MUCH), command, "data", timeout) as output:
        return output.read()


def write_through(command, timeout=30):
    sink = io.BytesIO()
    with filtered(sink, command, "data", timeout) as write:
        write(MUCH)
    return sink.getvalue()


both_ways = pytest.mark.parametrize("through", [read_through, write_through])


@both_ways
def test_no_process_outlives_a_command_that_succeeds_or_fails(through, background):
    assert through(f"{background.start()} tr a b") == MUCH.replace(b"a", b"b")
    background.assert_ends()
    with pytest.raises(JobError, match="exited with status 3: broken"):
        through(f"{background.start()} echo broken >&2; exit 3")
    background.assert_ends()


@both_ways
@pytest.mark.parametrize("slow", ["sleep 60", "cat; sleep 60", "while sleep 0.05; do echo; done"])
def test_a_slow_command_fails_at_the_deadline(through, slow, background):
    began = time.monotonic()
    with pytest.raises(JobError, match=r"data: `.*` did not .* in 0\.3 s"):
        through(f"{background.start()} {slow}", timeout=0.3)
    assert time.monotonic() - began < 10
    background.assert_ends()


@both_ways
def test_a_process_that_keeps_the_output_open_is_blamed_at_the_deadline(through, background):
    with pytest.raises(JobError, match=r"output was still open after 0\.5 s. A background process"):
        through(f"{background.start(redirection='')} cat", timeout=0.5)
    background.assert_ends()
    with pytest.raises(JobError, match="exited with status 3"):
        through(f"{background.start(redirection='')} exit 3")


@both_ways
def test_output_that_comes_long_after_the_end_of_bash_is_kept(through):
    assert through("cat > >(cat; sleep 1.3; echo late)") == MUCH + b"late\n"


def test_a_process_that_holds_only_the_unread_input_is_not_waited_for(background):
    assert read_through(f"{background.start(redirection='<&0 >/dev/null')} echo done", timeout=5) == b"done\n"
    background.assert_ends()


def test_a_command_may_wait_for_its_caller_for_longer_than_the_deadline():
    sink = io.BytesIO()
    with piped(io.BytesIO(MUCH), "cat", "data", 0.5) as output, filtered(sink, "cat", "dump", 0.5) as write:
        time.sleep(0.8)
        write(output.read())
    assert sink.getvalue() == MUCH


def test_a_command_ends_when_its_process_is_killed(background):
    code = "import io, sys; from psgpu.system.shell import piped\n"
    code += "with piped(io.BytesIO(), sys.argv[1], 'data', 60) as output: output.read()"
    with in_background([sys.executable, "-c", code, f"{background.start()} wait"]):
        background.wait_for_start()
    background.assert_ends()


def test_a_command_ends_with_the_job_although_a_thread_still_reads_it(background):
    def read():
        with pytest.raises(JobError):
            read_through(f"{background.start()} wait")

    reader = threading.Thread(target=read)
    with ending_commands():
        reader.start()
        background.wait_for_start()
    background.assert_ends()
    reader.join()
