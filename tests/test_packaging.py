"""What an installation gets: the wheel, the generated code and the versions of the dependencies."""

import importlib
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import psgpu
from tests.running import ROOT


def source_files(pattern):
    return {str(path.relative_to(ROOT)) for path in (ROOT / "psgpu").rglob(pattern)}


def versions(requirements, operator):
    """For each package, the version that follows the operator in its requirement, if it has one."""
    found = {}
    for requirement in map(Requirement, requirements):
        for specifier in requirement.specifier:
            if specifier.operator == operator:
                found[canonicalize_name(requirement.name)] = Version(specifier.version)
    return found


def pins(file_name):
    lines = [line.partition("#")[0].strip() for line in (ROOT / file_name).read_text().splitlines()]
    return versions(filter(None, lines), "==")


def declared_requirements():
    """Those of pyproject.toml, in two lists: what users install or build with, and the development tools."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    for_developers = extras.pop("dev")
    for_users = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for requirements in extras.values():
        for_users += requirements
    return for_users, for_developers


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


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
        map_entries = [entry for message in file.message_type for entry in message.nested_type]
        for field in (field for message in (*file.message_type, *map_entries) for field in message.field):
            field.ClearField("json_name")
        module = importlib.import_module(file.name.replace(".proto", "_pb2").replace("/", "."))
        # Load both the same way: protobuf 5 respells a default of 0.05 as 0.050000000000000003 when it loads a file.
        current = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
        parse = descriptor_pb2.FileDescriptorProto.FromString
        assert parse(module.DESCRIPTOR.serialized_pb) == parse(current.serialized_pb), "run make protos"


def test_every_dependency_is_pinned():
    for_users, for_developers = declared_requirements()
    unpinned = names(for_users + for_developers) - set(pins("constraints.txt"))
    assert not unpinned


def test_every_dependency_of_users_has_a_floor():
    for_users, _ = declared_requirements()
    assert set(versions(for_users, ">=")) == names(for_users)


def test_the_floors_that_are_tested_are_those_that_are_declared():
    for_users, for_developers = declared_requirements()
    declared = versions(for_users + for_developers, ">=")
    tested = pins("constraints-floors.txt")
    assert {name: tested.get(name) for name in declared} == declared
