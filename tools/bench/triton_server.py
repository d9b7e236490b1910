"""Triton Inference Server on loopback, with an exported dense model.

The program is the one in the wheel of nvidia-pytriton, whose only backend is Python. It is quickest when it is run
directly, with onnxruntime inside that backend. pytriton's own way sends each request on to a further process.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tools.bench.peers import python_of
from tools.bench.probe import ALLOCATOR_ENVIRONMENT, WORK
from tools.bench.servers import Server

MODEL_NAME = "psgpu"
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"  # its environment is made from this Python
_START_SECONDS = 120
_ONLY_ON_LOOPBACK = [
    "--grpc-address=127.0.0.1",
    "--http-address=127.0.0.1",
    "--allow-metrics=false",
    "--allow-sagemaker=false",
    "--allow-vertex-ai=false",
]


@contextlib.contextmanager
def triton_server(export: Path, instances: int) -> Iterator[Server]:
    """Run it with no batching, so with no delay. Each instance of the model is a process with one thread."""
    programs = python_of("triton").parent
    packages = programs.parent / f"lib/python{_PYTHON_VERSION}/site-packages"
    home = packages / "pytriton/tritonserver"
    grpc_port, http_port = _free_ports(2)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        _write_model(Path(name, "models", MODEL_NAME), export, instances)
        _link_backend(Path(name, "backends/python"), home)
        command = [
            home / "bin/tritonserver",
            f"--model-repository={name}/models",
            f"--backend-directory={name}/backends",
            f"--grpc-port={grpc_port}",
            f"--http-port={http_port}",
            *_ONLY_ON_LOOPBACK,
            "--log-info=false",
            "--exit-timeout-secs=2",
        ]
        libraries = f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}"  # with libpython
        paths = {"PATH": f"{programs}:{os.environ['PATH']}", "LD_LIBRARY_PATH": libraries}  # PATH gives it its packages
        with subprocess.Popen(command, env=os.environ | ALLOCATOR_ENVIRONMENT | paths, stdout=sys.stderr) as process:
            try:
                _wait_until_ready(process, http_port)
                yield Server(f"127.0.0.1:{grpc_port}", process.pid, http_address=f"127.0.0.1:{http_port}")
            finally:
                process.terminate()  # a kill would leave its model's processes and their shared memory behind


@contextlib.contextmanager
def pytriton_server(export: Path) -> Iterator[Server]:
    """Run it as pytriton does, also with no batching."""
    python = python_of("triton")
    grpc_port, http_port = _free_ports(2)
    command = [python, "-P", Path(__file__).with_name("pytriton_binding.py"), export, MODEL_NAME, grpc_port, http_port]
    paths = {"PATH": f"{python.parent}:{os.environ['PATH']}", "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    environment = os.environ | ALLOCATOR_ENVIRONMENT | paths
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes) as process:
        assert process.stdin and process.stdout
        try:
            assert "ready\n" in process.stdout, "pytriton did not start"
            yield Server(f"127.0.0.1:{grpc_port}", process.pid)
        finally:
            process.communicate()  # this ends its input


def _link_backend(directory: Path, home: Path) -> None:
    """The wheel keeps the backend's program for each version of Python apart from the rest."""
    directory.mkdir(parents=True)
    for file in (*home.glob("backends/python/*.*"), *home.glob(f"python_backend_stubs/{_PYTHON_VERSION}/*")):
        (directory / file.name).symlink_to(file)


def _write_model(directory: Path, export: Path, instances: int) -> None:
    (directory / "1").mkdir(parents=True)
    (directory / "1/model.py").symlink_to(Path(__file__).with_name("triton_model.py"))
    (directory / "dense.onnx").symlink_to(export)

    description = json.loads(export.with_suffix(".json").read_text())
    tensors = [*(("input", described) for described in description["inputs"]), ("output", description["output"])]
    lines = [
        'backend: "python"',
        "max_batch_size: 0",
        f"instance_group {{ kind: KIND_CPU count: {instances} }}",
    ]
    for side, described in tensors:
        dimensions = [-1, *described["shape"][1:]]
        lines.append(f'{side} {{ name: "{described["name"]}" data_type: TYPE_FP32 dims: {dimensions} }}')
    (directory / "config.pbtxt").write_text("\n".join(lines))


def _free_ports(count: int) -> list[int]:
    """Triton does not say which port it has picked."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _wait_until_ready(process: subprocess.Popen[bytes], http_port: int) -> None:
    """It listens for HTTP last, when its model is loaded and gRPC is up."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        assert process.poll() is None and time.monotonic() < deadline, "Triton did not start"
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", http_port)):
            return
        time.sleep(0.1)
