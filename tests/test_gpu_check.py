"""What of tools/gpu_check.py can be tried without a GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.running import ROOT, is_running, wait_until
from tools.gpu.stages import TESTS
from tools.gpu.tasks import StageRun


def check(*arguments, python=(), cwd=ROOT, **environment):
    command = [sys.executable, *python, ROOT / "tools/gpu_check.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=600)


def test_it_names_all_missing_packages_and_finds_those_in_pythonpath(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/tomli_w.py").touch()
    done = check("kernels", python=["-S"], cwd=tmp_path, PYTHONPATH="site")  # -S hides all that is installed
    assert done.returncode == 1 and "Traceback" not in done.stderr
    missing = done.stderr.partition("missing: ")[2].partition(".")[0].split()
    assert {"msgspec", "torch", "triton", "protobuf", "pytest"} <= set(missing)
    assert set(missing).isdisjoint({"tomli-w", "grpcio-health-checking", "grpcio-reflection"})


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    pytest.importorskip("triton")
    done = check("job", "--output", tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "no GPU" in done.stderr and "Traceback" not in done.stderr


def test_a_stage_goes_on_after_a_failure_and_ends_what_runs_too_long(tmp_path):
    stage = StageRun("trial", tmp_path, seconds=4, facts={"gpu": "none"})
    assert stage.run("fails", ["sh", "-c", "echo the cause; exit 3"]) is None
    assert stage.run("works", ["echo", "fine"]) == "fine\n"
    stage.note("rate", 1.5)
    assert stage.run("hangs", ["sh", "-c", f"echo begun; sleep 600 & echo $! > {tmp_path}/pid; wait"]) is None
    assert stage.run("late", ["true"]) is None

    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), seconds=10)
    assert stage.failed == ["trial/fails", "trial/hangs", "trial/late"]
    report = json.loads((tmp_path / "trial.json").read_text())
    assert report["gpu"] == "none" and report["figures"] == {"rate": 1.5}
    assert [task["result"].split()[0] for task in report["tasks"].values()] == ["failed", "passed", "stopped", "not"]
    log = (tmp_path / "trial.log").read_text()
    assert "the cause" in log and "begun" in log


@pytest.mark.slow
def test_the_stages_run_every_gpu_test_once():
    pytest.importorskip("triton")

    def collected(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *arguments]
        return [line for line in subprocess.check_output(command, text=True, cwd=ROOT).splitlines() if "::" in line]

    by_task = [collected(*arguments) for tasks in TESTS.values() for arguments in tasks.values()]
    assert all(by_task)
    assert sorted(test for tests in by_task for test in tests) == sorted(collected())


@pytest.mark.slow
def test_the_budgets_that_do_not_depend_on_the_machine_hold():
    pytest.importorskip("triton")
    done = check("budget", "--files", "2")
    assert done.returncode == 0, done.stderr
    budget = json.loads(done.stdout)
    assert budget.pop("serial_ns_per_sample") > 0
    assert 26 * 8 < budget.pop("bytes_per_sample") <= 300
    assert budget == {"host_syncs_per_step": 0, "distinct_step_traces": 1, "spill_bytes": 0}
