"""A cached kernel is used until a file that it can depend on is edited, and a faulty cache only costs time."""

import ast
import importlib.util
import os
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import psgpu
from psgpu.native.source_digest import reachable_files

PACKAGE = Path(psgpu.__file__).parent

# The constant's file is two imports away from the kernels, and does not import the compiler.
SOURCES = {
    "constants.py": "FACTOR = 2\n",
    "inlined.py": """
from psgpu.native.jit import inline
from psgpu.trial import (
    constants as named_otherwise,
)

@inline
def scaled(value):
    return named_otherwise.FACTOR * value
""",
    "kernels.py": """
from psgpu.native.jit import kernel, specialised
from psgpu.trial.inlined import scaled

@kernel
def plain(value):
    return scaled(value)

@specialised
def adding(term):
    def run(value):
        return scaled(value) + term
    return run
""",
    "unrelated.py": "from psgpu.native.jit import kernel\n",
    "__init__.py": "",
}

RUN_KERNELS = """
from psgpu.trial.kernels import adding, plain
for compiled in (plain, adding(1)):
    print(compiled(10), "loaded" if compiled.stats.cache_hits else "compiled")
"""

LOAD_AND_COMPILE = """
import sys
from psgpu.trial.kernels import adding, plain
for compiled in (plain, adding(2)):
    print(compiled(10), "with" if "numba.np.arraymath" in sys.modules else "without", "the compiler")
"""


def copy_with_trial(directory):
    """Copy the package, add SOURCES to it, and return their folder."""
    shutil.copytree(PACKAGE, directory / "psgpu")
    trial = directory / "psgpu/trial"
    trial.mkdir()
    for name, source in SOURCES.items():
        (trial / name).write_text(source)
    return trial


def printed_by(code, directory):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache"), "PYTHONPATH": str(directory)}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True).splitlines()


def test_a_kernel_is_compiled_again_only_after_an_edit_to_what_it_imports(tmp_path):
    trial = copy_with_trial(tmp_path)
    assert printed_by(RUN_KERNELS, tmp_path) == ["20 compiled", "21 compiled"]
    (trial / "unrelated.py").write_text(SOURCES["unrelated.py"] + "EDITED = True\n")
    assert printed_by(RUN_KERNELS, tmp_path) == ["20 loaded", "21 loaded"]
    (trial / "constants.py").write_text("FACTOR = 3\n")
    assert printed_by(RUN_KERNELS, tmp_path) == ["30 compiled", "31 compiled"]


def test_a_cached_kernel_is_loaded_without_the_compiler_which_still_works_afterwards(tmp_path):
    copy_with_trial(tmp_path)
    printed_by(RUN_KERNELS, tmp_path)
    assert printed_by(LOAD_AND_COMPILE, tmp_path) == ["20 without the compiler", "22 with the compiler"]


@pytest.mark.parametrize("private_names", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_a_damaged_cache_is_mended(tmp_path, capfd, monkeypatch, private_names):
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", private_names)
    copy_with_trial(tmp_path)
    printed_by(RUN_KERNELS, tmp_path)
    (index,) = tmp_path.glob("cache/**/kernels.plain-*.nbi")
    index.write_bytes(b"")
    (code,) = tmp_path.glob("cache/**/kernels.adding_*.nbc")
    content = bytearray(code.read_bytes())
    content[200:1200] = bytes(1000)  # within the machine code, so it is still a sound pickle
    assert list(pickletools.genops(bytes(content)))
    code.write_bytes(content)

    assert printed_by(RUN_KERNELS, tmp_path) == ["20 compiled", "21 compiled"]
    assert capfd.readouterr().err.count("is damaged") == 1
    assert printed_by(RUN_KERNELS, tmp_path) == ["20 loaded", "21 loaded"]


def test_kernels_run_if_their_cache_can_be_neither_written_nor_read(tmp_path, capfd):
    copy_with_trial(tmp_path)
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert printed_by(no_room + RUN_KERNELS, tmp_path) == ["20 compiled", "21 compiled"]
    assert capfd.readouterr().err.count("File too large. Kernels cannot be cached") == 1

    (folder,) = tmp_path.glob("cache/psgpu/*/trial_*")
    (folder / "kernels.plain-5.py311.9.nbc").mkdir()
    assert printed_by(RUN_KERNELS, tmp_path) == ["20 compiled", "21 compiled"]
    assert "Is a directory" in capfd.readouterr().err


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imported_names(path):
    """All that a file imports, by Python's own parser. Some of the names are modules."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), module_name(path.parent))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_import_in_the_package_is_followed():
    files = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    assert "psgpu.native.jit" in files
    for path in files.values():
        imported = {str(files[name]) for name in imported_names(path) if name in files}
        assert imported <= reachable_files(str(path)), f"{path} has an import of an unusual form"
