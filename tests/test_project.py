"""The shape of the package: its floors, its names, and what its commands import."""

import ast
import graphlib
import importlib
import importlib.metadata
import re
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

import psgpu
from psgpu.job import programs
from tests.running import ROOT, run

COMMANDS = ["train", "serve", "score", "predict", "table", "dump"]
SOURCES = [path for path in (ROOT / "psgpu").rglob("*.py") if path != ROOT / "psgpu/__init__.py"]


def documented_floors():
    """Return the rows of the table of packages, top floor first: their names, and whether they may import torch."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("## Packages")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| `")]
    return [(re.findall(r"`(\w+)", row[1]), row[-2].strip() == "yes") for row in rows]


def module_of(path):
    return path.relative_to(ROOT).with_suffix("").parts


def imports_of(path):
    """Yield the dotted name, in parts, of everything that the file imports anywhere."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def test_imports_point_down_the_documented_floors():
    floors = documented_floors()
    depth = {name: number for number, (names, _) in enumerate(floors) for name in names}
    with_torch = {name for names, has_torch in floors if has_torch for name in names}
    assert depth.keys() == {module_of(path)[1] for path in SOURCES}
    for path in SOURCES:
        package = module_of(path)[1]
        for imported in imports_of(path):
            if imported[0] == "psgpu" and len(imported) > 1 and imported[1] != package:
                assert depth[imported[1]] > depth[package], f"{path} imports {'.'.join(imported)}"
            if imported[0] == "torch":
                assert package in with_torch, f"{path} imports torch"


def test_the_files_and_folders_of_each_folder_import_each_other_in_no_circle():
    needs = defaultdict(set)
    for path in SOURCES:
        own = module_of(path)
        for imported in imports_of(path):
            differing = [i for i, (ours, theirs) in enumerate(zip(own, imported, strict=False)) if ours != theirs]
            if imported[0] == "psgpu" and differing:
                siblings = differing[0] + 1  # the length of the two names that lie in one folder
                needs[".".join(own[:siblings])].add(".".join(imported[:siblings]))
    assert len(needs) > len(SOURCES) / 2
    graphlib.TopologicalSorter(needs).prepare()  # raises at a circle, and names it


def test_no_two_files_have_one_name():
    names = Counter(path.name for path in SOURCES if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("module", [programs.WORKER, programs.SERVER])
def test_the_programs_that_a_launcher_names_exist(module):
    assert callable(importlib.import_module(module).main)


def test_the_files_that_the_docs_name_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+(?:\.py|\.proto|/))`", page)
    assert len(named) > 20
    assert [name for name in named if not ((ROOT / "psgpu" / name).exists() or (ROOT / name).exists())] == []


def modules_loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    done = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_loads_nothing_heavy(name):
    modules = modules_loaded_by(f"sys.argv.append('--help'); from psgpu.cli.{name} import main; main()")
    assert "argparse" in modules
    assert modules.isdisjoint({"torch", "numba"})


def test_launcher_server_and_client_do_not_load_torch():
    code = "import psgpu.job.run, psgpu.job.launch, psgpu.server.server, psgpu.client.pull_push"
    assert "torch" not in modules_loaded_by(code)


def test_a_launcher_starts_its_children_before_any_slow_import():
    assert modules_loaded_by("import psgpu.job.launch").isdisjoint({"numba", "numpy", "grpc", "pyarrow"})


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_gives_the_installed_version(name):
    assert psgpu.__version__ == importlib.metadata.version("psgpu")
    assert run(name, "--version").stdout == f"psgpu {psgpu.__version__}\n"
