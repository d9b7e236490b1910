"""Whether this machine's GPUs can be used, found without importing torch or Triton."""

import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from psgpu.errors import InputError

_DRIVER_SECONDS = 120

_ASK_DRIVER = """
import ctypes, json
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    print("null")
else:
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuGetErrorName(status, ctypes.byref(name))
    print(json.dumps(dict(status=status, name=(name.value or b"").decode(), version=version.value, count=count.value)))
"""

# Statuses of cuInit, from cuda.h. The toolkit has a stub of the driver, and CUDA_VISIBLE_DEVICES may hide every GPU.
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_DRIVER_MISMATCH = 803


@dataclass(frozen=True, kw_only=True)
class Gpus:
    count: int = 0  # that torch can use
    obstacle: str = ""  # why a CUDA build of torch cannot use the driver, and what to do
    unused: int = 0  # visible ones, if this build of torch has no CUDA


def probe_gpus() -> Gpus:
    """Ask the driver. That happens in a child, as a process that starts CUDA cannot fork."""
    torch_cuda = torch_cuda_version()
    try:
        count, driver_cuda = _ask_driver()
    except _DriverError as error:
        return Gpus(obstacle=str(error)) if torch_cuda else Gpus()
    if not torch_cuda:
        return Gpus(unused=count)
    # A driver also runs the later minor versions of its own major one.
    if count and _major(torch_cuda) > _major(driver_cuda):
        return Gpus(
            obstacle=f"torch is built for CUDA {torch_cuda}, and the NVIDIA driver supports only CUDA {driver_cuda}. "
            f"Update the driver, or install a torch for CUDA {_major(driver_cuda)} (see pytorch.org/get-started)."
        )
    return Gpus(count=count)


def torch_cuda_version() -> str | None:
    """Such as "13.0", or None for a build without CUDA. Only torch's version.py is run, as an import takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version: str | None = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return version


class _DriverError(Exception):
    pass


def _ask_driver() -> tuple[int, str]:
    """Return the number of visible GPUs and, if there are any, the newest CUDA version that their driver supports."""
    command = [sys.executable, "-IS", "-c", _ASK_DRIVER]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        raise _DriverError(f"the NVIDIA driver did not answer in {_DRIVER_SECONDS} s. Check nvidia-smi.") from None
    if child.returncode:
        raise _DriverError("the NVIDIA driver crashed when it was asked for its GPUs. Check nvidia-smi.")
    answer = json.loads(child.stdout.splitlines()[-1])  # libraries that share out GPUs print lines of their own
    if answer is None or answer["status"] in (_STUB_LIBRARY, _NO_DEVICE):
        return 0, ""
    if status := answer["status"]:
        remedy = "Check nvidia-smi."
        if status == _DRIVER_MISMATCH:
            remedy = "Its library and its kernel module differ in version: reboot, or check LD_LIBRARY_PATH."
        raise _DriverError(f"the NVIDIA driver failed to initialise, with error {status} {answer['name']}. {remedy}")
    major, rest = divmod(answer["version"], 1000)
    return answer["count"], f"{major}.{rest // 10}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def check_triton_can_build() -> None:
    """Raise unless Triton can build the Python extension through which it launches kernels on a GPU."""
    if os.getenv("TRITON_INTERPRET") == "1":
        return
    compiler = _tritons_compiler()
    headers = _python_headers()
    with tempfile.TemporaryDirectory() as directory:
        # Only a build tells: the compiler has search paths of its own, and may lack the C library's headers.
        Path(directory, "trial.c").write_text("#include <Python.h>\n")
        command = [compiler, f"{directory}/trial.c", "-shared", "-fPIC", f"-I{headers}", "-o", f"{directory}/trial.so"]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if built.returncode == 0:
        return
    if not Path(headers, "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise InputError(
            f"on a GPU, Triton needs Python's headers, and {headers} has no Python.h. "
            f"Install them (on Debian and Ubuntu, {package}), or use --device cpu."
        )
    errors = [line.strip() for line in built.stderr.splitlines() if "error" in line]
    reason = errors[0] if errors else f"it exited with status {built.returncode}"
    raise InputError(
        f"on a GPU, Triton needs a C compiler, and {compiler} cannot build a Python extension: {reason}. "
        "Install a whole one (on Debian and Ubuntu, build-essential), set CC to another, or use --device cpu."
    )


def _tritons_compiler() -> str:
    """Triton runs $CC as one word. Without that, it takes gcc or else clang, and never cc."""
    chosen = os.getenv("CC")
    if chosen is not None:
        if not shutil.which(chosen):
            raise InputError(
                f'on a GPU, Triton needs a C compiler, and CC is "{chosen}", which is not a program. '
                "Set it to a compiler without arguments, unset it, or use --device cpu."
            )
        return chosen
    found = shutil.which("gcc") or shutil.which("clang")
    if not found:
        raise InputError(
            "on a GPU, Triton needs a C compiler, and PATH has neither gcc nor clang. "
            "Install one (on Debian and Ubuntu, build-essential), set CC, or use --device cpu."
        )
    return found


def _python_headers() -> str:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, which points into /usr/local
        scheme = "posix_prefix"
    return sysconfig.get_path("include", scheme)
