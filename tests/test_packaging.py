"""What an installation gets: the wheel, the generated code and the versions of the dependencies."""

import importlib
import shutil
import subprocess
import sys
import zipfile

import pytest
from google.protobuf import descriptor_pb2

import psgpu
from tests.running import ROOT


def source_files(pattern):
    return {str(path.relative_to(ROOT)) for path in (ROOT / "psgpu").rglob(pattern)}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, because setuptools also packs what earlier builds left in the checkout."""
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "psgpu", copy / "psgpu", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-I", "-c", build], cwd=copy, check=True)
    (path,) = (copy / "dist").glob("*.whl")
    return path


@pytest.mark.parametrize("pattern", ["*.py", "*.pyi", "*.proto", "py.typed"])
def test_the_wheel_holds_the_source_tree(wheel, pattern):
    expected = source_files(pattern)
    with zipfile.ZipFile(wheel) as archive:
        missing = expected - set(archive.namelist())
    assert expected
    assert not missing


def test_the_wheel_has_the_packages_version(wheel):
    assert wheel.name == f"psgpu-{psgpu.__version__}-py3-none-any.whl"


def test_generated_code_is_current(tmp_path):
    sources = sorted(source_files("*.proto"))
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path}/set", *sources], cwd=ROOT, check=True
    )
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert len(files) == len(list(ROOT.glob("psgpu/protos/*_pb2.py")))
    for file in files:
        for field in (field for message in file.message_type for field in message.field):
            field.ClearField("json_name")
        module = importlib.import_module(file.name.replace(".proto", "_pb2").replace("/", "."))
        assert descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) == file, "run make protos"
