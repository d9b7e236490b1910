"""What the check needs of a machine. Importing this needs only the standard library."""

import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
import tomllib

from tools.bench.probe import ROOT

_ONLY_FOR_SERVERS = {"cryptography", "grpcio-health-checking", "grpcio-reflection", "prometheus-client"}
_MODULES = {
    "beautifulsoup4": "bs4",
    "grpcio": "grpc",
    "grpcio-health-checking": "grpc_health",
    "grpcio-reflection": "grpc_reflection",
    "protobuf": "google.protobuf",
}  # where the name differs from the package's
_TRY_GPU = "import torch; torch.zeros(1, device='cuda').item(); print(torch.cuda.get_device_name())"
_TRY_SECONDS = 120


class UnfitMachineError(Exception):
    pass


def check_packages(for_tests: bool, for_servers: bool) -> None:
    """Raise with all that is missing, so that it can be brought in one go."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(dependency.split(">=") for dependency in dependencies)
    names = [name for name in floors if for_servers or name not in _ONLY_FOR_SERVERS]
    for name in names:
        version = installed_version(name)
        if version and _numbers(version) < _numbers(floors[name]):
            print(f"gpu-check: warning: {name} is {version}, and psgpu asks for {floors[name]}", file=sys.stderr)
    names += ["triton", "pytest", "hypothesis"] if for_tests else ["triton"]
    if for_servers:
        names += ["aiohttp", "tritonclient"]
    missing = " ".join(name for name in names if not _is_installed(name))
    if missing:
        python = ".".join(platform.python_version_tuple()[:2])
        raise UnfitMachineError(
            f"these packages are missing: {missing}. Without a network here, get them elsewhere with\n"
            f"    pip install --target site --python-version {python} --only-binary :all: {missing}\n"
            "and name that folder in PYTHONPATH."
        )


def check_gpu() -> str:
    """Return the GPU's name. This process does not start CUDA, which would take memory from the checks."""
    from psgpu.errors import InputError
    from psgpu.system.gpus import check_triton_can_build, probe_gpus

    gpus = probe_gpus()
    if not gpus.count:
        raise UnfitMachineError(gpus.obstacle or "torch sees no GPU. Only `budget` runs without one.")
    try:
        check_triton_can_build()
        tried = subprocess.run([sys.executable, "-c", _TRY_GPU], capture_output=True, text=True, timeout=_TRY_SECONDS)
    except (InputError, subprocess.TimeoutExpired) as error:
        raise UnfitMachineError(str(error)) from None
    if tried.returncode:
        raise UnfitMachineError(f"torch cannot compute on the GPU:\n{tried.stderr}")
    return tried.stdout.splitlines()[-1]


def installed_version(package: str) -> str | None:
    """It is unknown if the package has come under another name, as Triton does with some builds of torch."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(_MODULES.get(package, package.replace("-", "_"))) is not None
    except ModuleNotFoundError:  # its parent is missing too
        return False
