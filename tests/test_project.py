import ast
import subprocess
import sys

import pytest

from psgpu.system.machine import cpu_allowance
from tests.running import ROOT

LAYERS = ["cli", "job", "worker", "scoring", "models nn", "embedding", "distributed", "process", "analysis", "dump"]
LAYERS += ["server client", "rpc", "checkpoint", "data", "table", "schema", "config", "native system protos errors"]


def test_imports_point_down():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
    for path in (ROOT / "psgpu").rglob("*.py"):
        own = path.relative_to(ROOT / "psgpu").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else []:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in ((prefix + alias.name).split(".") for alias in node.names):
                    assert parts[0] != "psgpu" or depth[parts[1]] >= depth[own], f"{path} imports {parts}"
                    assert parts[0] != "torch" or own in (
                        "worker",
                        "scoring",
                        "models",
                        "nn",
                        "embedding",
                        "distributed",
                    ), path


def loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    return subprocess.run(
        [sys.executable, "-c", report + code], capture_output=True, text=True, check=True
    ).stderr.split()


@pytest.mark.parametrize("name", ["train", "serve", "predict", "table", "dump"])
def test_help_loads_nothing_heavy(name):
    modules = loaded_by(f"sys.argv.append('--help'); from psgpu.cli.{name} import main; main()")
    assert "argparse" in modules and not {"torch", "numba"} & set(modules)


def test_launcher_server_and_client_do_not_load_torch():
    assert "torch" not in loaded_by(
        "import psgpu.job.run, psgpu.job.launch, psgpu.server.server, psgpu.client.pull_push"
    )


def test_the_cpu_allowance_obeys_a_parent_cgroups_quota(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("50000 100000\n")
    (tmp_path / "own").write_text("0::/pod/job\n")
    assert cpu_allowance(tmp_path, tmp_path / "own") == 1
