"""What a launcher makes of a machine's driver and compiler. The driver is a small library that gcc builds here."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from psgpu import InputError
from psgpu.system.gpus import Gpus, check_triton_can_build, probe_gpus
from tests.making import write_log
from tests.running import refusal, run

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

DRIVER = """
#include <stdlib.h>
#include <unistd.h>
int cuInit(unsigned flags) { return INIT; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SOME"; return 0; }
"""


# A dry run builds the model, after it has looked for GPUs. It then gets the real torch.
TORCH = """
import os, sys
assert "--dry-run" in sys.argv, "the launcher imports torch"
sys.path.remove(os.path.dirname(__path__[0]))
del sys.modules["torch"]
import torch
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives this process and its children a driver with two GPUs, and a torch that is only a version."""

    def install(torch_cuda="12.8", driver=12080, init="0"):
        site = tmp_path / "site"
        (site / "torch").mkdir(parents=True)
        (site / "torch/__init__.py").write_text(TORCH)
        (site / "torch/version.py").write_text(f"cuda = {torch_cuda!r}")
        build = ["gcc", "-shared", "-fPIC", f"-DINIT={init}", f"-DVERSION={driver}", "-o", site / "libcuda.so.1"]
        subprocess.run([*build, "-xc", "-"], input=DRIVER, text=True, check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(site), prepend=":")
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        monkeypatch.syspath_prepend(site)
        monkeypatch.delitem(sys.modules, "torch", raising=False)

    return install


@pytest.fixture
def job(tmp_path):
    return write_log(tmp_path, [20]).options | {"output": tmp_path / "out"}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, Gpus(count=2)),
        ({"torch_cuda": "12.9", "driver": 12020}, Gpus(count=2)),
        ({"torch_cuda": "12.6", "driver": 13000}, Gpus(count=2)),
        ({"torch_cuda": "13.0", "init": "100"}, Gpus()),
        ({"init": "34"}, Gpus()),
        ({"torch_cuda": None}, Gpus(unused=2)),
        ({"torch_cuda": None, "init": "999"}, Gpus()),
    ],
    ids=["same", "later minor", "newer driver", "hidden", "stub", "cpu build", "cpu build and broken driver"],
)
def test_machines_without_an_obstacle(install, machine, expected):
    install(**machine)
    assert probe_gpus() == expected


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"torch_cuda": "13.0", "driver": 12040}, ["built for CUDA 13.0", "only CUDA 12.4", "a torch for CUDA 12"]),
        ({"init": "999"}, ["failed to initialise", "999 CUDA_ERROR_SOME", "nvidia-smi"]),
        ({"init": "803"}, ["failed to initialise", "reboot"]),
        ({"init": "(_exit(3), 0)"}, ["driver crashed"]),
    ],
    ids=["old", "broken", "mismatched", "crashing"],
)
def test_a_driver_that_torch_cannot_use_is_refused(install, job, device, machine, words):
    install(**machine)
    message = refusal("train", **job, device=device)
    assert all(word in message for word in [*words, "--device cpu"]), message
    assert not job["output"].exists()


def test_a_driver_that_hangs_is_given_up(install, monkeypatch):
    install(init="pause()")
    monkeypatch.setattr("psgpu.system.gpus._DRIVER_SECONDS", 1)
    assert "did not answer in 1 s" in probe_gpus().obstacle


def test_a_job_for_the_cpu_needs_neither_driver_nor_compiler(install, job, tmp_path):
    install(init="999")
    done = run("train", **job, device="cpu", dry_run=True, env={"PATH": str(tmp_path)})
    assert "cpu workers 1" in done.stdout and "warning" not in done.stderr


def test_a_gpu_that_torchs_cpu_build_leaves_idle_is_pointed_out(install, job):
    install(torch_cuda=None)
    done = run("train", **job, dry_run=True)
    assert "cpu workers 1" in done.stdout
    assert "warning: the job runs on the CPU, as this build of torch has no CUDA" in done.stderr


def test_a_gpu_job_is_refused_only_without_a_compiler(install, job, tmp_path):
    install()
    assert "cuda workers 2" in run("train", **job, dry_run=True).stdout
    assert "PATH has neither gcc nor clang" in refusal("train", **job, env={"PATH": str(tmp_path)})
    assert not job["output"].exists()


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("gcc -O2", 'CC is "gcc -O2", which is not a program'),
        ("", 'CC is "", which is not a program'),
        ("false", "false cannot build a Python extension: it exited with status 1"),
    ],
)
def test_the_compiler_that_cc_names_counts_even_beside_gcc(monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(InputError, match=message):
        check_triton_can_build()


def test_a_compiler_without_the_c_librarys_headers_is_quoted(monkeypatch, tmp_path):
    compiler = tmp_path / "bare-gcc"
    compiler.write_text('#!/bin/sh\nexec gcc -nostdinc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with pytest.raises(InputError, match=r"bare-gcc cannot build a Python extension: .*error: .*\.h"):
        check_triton_can_build()


def test_pythons_headers_are_needed_wherever_the_compiler_finds_them(monkeypatch, tmp_path):
    headers = sysconfig.get_path("include")
    monkeypatch.setattr("psgpu.system.gpus._python_headers", lambda: str(tmp_path))
    with pytest.raises(InputError, match=rf"{tmp_path} has no Python.h. Install them .*python3\.\d+-dev"):
        check_triton_can_build()
    monkeypatch.setenv("CPATH", headers)
    check_triton_can_build()
