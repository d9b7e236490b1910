"""Commands end with one line, and with a traceback only for a bug."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from psgpu import InputError, JobError
from psgpu.process.failures import explained, reportable
from tests.running import command, in_background, refusal, run, train_here, wait_until

COMMANDS = ["train", "serve", "predict", "table", "dump"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /dev/full")

# Stand-ins for a library that psgpu imports early. Each waits for the Ctrl-C, in a place of another kind.
WAIT = "import pathlib, time\ndef wait(*_):\n    pathlib.Path(__file__).with_name('waiting').touch(); time.sleep(300)\n"
SLOW_IMPORTS = {
    "plain": "wait()",
    "converted": "try:\n    wait()\nexcept BaseException:\n    pass\nraise ImportError('as compiled modules do')",
    "dropped": "type('Destructed', (), {'__del__': wait})()\nwait()",
}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data.csv").write_text("label,city\n" + "1,a\n0,b\n" * 20)
    return {"train": tmp_path / "data.csv", "device": "cpu", "output": tmp_path / "out"}


def last_words(arguments, shell=""):
    """Run a command after some shell code, and return its exit status and its standard error."""
    done = subprocess.run(["bash", "-c", f'{shell}\nexec "$@"', "bash", *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("name", "place"), [*((name, "plain") for name in COMMANDS), ("train", "converted"), ("train", "dropped")]
)
def test_ctrl_c_during_the_imports_gives_one_line(tmp_path, name, place):
    (tmp_path / "difflib.py").write_text(WAIT + SLOW_IMPORTS[place])
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    with in_background(command(name, "--help"), env=environment) as process:
        wait_until((tmp_path / "waiting").exists)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (130, f"{name}.py: interrupted by Ctrl-C\n")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("a = " + "[" * 9999 + "]" * 9999, "nested too deeply"),
        ("model_arg" + ".a" * 2000 + " = 1", "--model-arg is nested more than"),
        ("epochs = " + "9" * 9999, "too many digits"),
        ("dense_lr = 0x" + "f" * 9999, "too many digits"),
        ('eval = "a\\u0000"', "without a zero byte"),
    ],
    ids=["lists", "tables", "decimal", "hexadecimal", "path"],
)
def test_absurd_settings_are_refused(job, tmp_path, setting, reason):
    (tmp_path / "job.toml").write_text(setting)
    assert reason in refusal("train", **job, config=tmp_path / "job.toml")


def test_bytes_that_are_no_text_are_refused(job):
    assert "valid UTF-8" in refusal("train", **job, label="\udcff")
    with pytest.raises(InputError, match="a path is not valid UTF-8: 'cache_dir"):
        train_here(**job, cache_dir=job["output"].with_name("\udcff"))


@linux
def test_what_the_system_refuses_unexpectedly_is_one_line(job, tmp_path):
    status, errors = last_words(command("train", **job | {"output": "out"}), f"cd $(mktemp -dp {tmp_path}); rmdir $PWD")
    assert (status, errors) == (2, "train.py: error: the working directory has been removed\n")
    (tmp_path / "loop").symlink_to("loop")
    assert "loop: Too many levels" in refusal("table", "reshard", tmp_path / "loop", output=tmp_path / "new", status=1)


@linux
def test_a_thread_that_runs_out_of_memory_ends_the_command(tmp_path):
    (tmp_path / "body.py").write_text(
        "import threading\ndef run():\n"
        "    threading.Thread(target=bytearray, args=[1 << 60]).start()\n"
        "    threading.Event().wait(200)\n"
    )
    code = "from psgpu.cli.entry import run_command; run_command('body')"
    assert last_words([sys.executable, "-c", code], f"cd {tmp_path}") == (1, "-c: error: out of memory.\n")


def test_an_absurd_model_argument_is_refused(job):
    assert "nested too deeply" in refusal("train", **job, model_arg="a=" + "[" * 9999)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(1 << 55),
        lambda: torch.empty(1 << 40, 1 << 40),
        lambda: np.empty(1 << 55),
        lambda: np.empty((1 << 40, 1 << 40)),
        lambda: bytearray(1 << 60),
    ],
)
def test_a_failed_allocation_is_one_line_also_within_another_error(allocate):
    with pytest.raises(RuntimeError) as wrapped:
        try:
            allocate()
        except Exception as error:
            raise RuntimeError("a stage of the pipeline has failed") from error
    message = str(reportable(wrapped.value))
    assert message.startswith("out of memory") and "--batch-size" in message and "\n" not in message


def test_a_models_own_error_is_not_explained_away():
    with pytest.raises(OSError) as raised:
        open("absent vocabulary")  # noqa: SIM115
    assert explained(raised.value) is None
    assert "Traceback" in str(reportable(raised.value))
    assert isinstance(explained(InputError('no column "out of memory"')), InputError)


def test_a_model_too_large_for_the_callers_process_is_a_job_error(job):
    with pytest.raises(JobError, match="^out of memory: .*tried to allocate"):
        train_here(**job, model="dnn", hidden=[1 << 50])


@linux
def test_a_lack_of_open_files_is_named(job):
    status, errors = last_words(command("train", **job, workers=8), "ulimit -n 12")
    assert status == 1 and "error: too many open files" in errors and errors.count("\n") == 1, errors


@linux
def test_a_lack_of_threads_is_named(job):
    no_room_for_a_stack = "ulimit -s 8000000 -v 6000000"
    status, errors = last_words(command("train", **job), no_room_for_a_stack)
    assert status == 1 and "cannot start a thread" in errors and "Traceback" not in errors, errors


@linux
def test_a_result_that_cannot_be_printed_is_a_failure(tmp_path):
    (tmp_path / "part-0").write_text("a\tb\tlabel:1:1\tprediction:1:0.5\nc\td\tlabel:1:0\tprediction:1:0.4\n")
    assert "auc" in run("dump", "metrics", tmp_path).stdout
    for words in (["metrics", tmp_path], ["--help"]):
        status, errors = last_words(command("dump", *words), "exec >/dev/full")
        assert (status, errors) == (1, "dump.py: error: standard output: cannot write: No space left on device\n")
