"""Private names of other libraries: where they may stand, and that psgpu works without them."""

import ast
import os
import subprocess
import sys

import pytest
import torch

from psgpu.system import private_apis
from tests.making import write_log
from tests.running import MODELS, ROOT, assert_same_model, train_here

# Documented names that begin with an underscore: of named tuples, and os._exit.
PUBLIC = {"_asdict", "_replace", "_make", "_fields", "_exit"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in PUBLIC


def private_names(tree):
    """Yield the private names that are imported, and the private attributes that the file does not define."""
    own_methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own_methods:
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from (name for name in dotted if any(map(is_private, name.split("."))))


def test_no_other_file_uses_a_private_name():
    sources = [path for path in (ROOT / "psgpu").rglob("*.py") if not path.name.endswith("_pb2.py")]
    found = {path.name: list(private_names(ast.parse(path.read_text()))) for path in sources}
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(("setting", "found"), [("1", True), ("0", False)])
def test_each_is_found_unless_they_are_switched_off(setting, found, monkeypatch):
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", setting)
    results = [
        bool(private_apis.numba_options_without_reference_counts()),
        private_apis.for_each_tensor("mul").__name__ != "loop",
        private_apis.onednn_linear() is not None,
        private_apis.let_compiler_trace_autograd(),
        private_apis.compiler_error() is not RuntimeError,
        bool(private_apis.profiler_options_for_all_threads()),
    ]
    assert results == [found] * len(results)


def test_an_assertion_on_the_device_goes_unchecked_if_they_are_switched_off(monkeypatch):
    with pytest.raises(RuntimeError, match="it is false"):
        private_apis.assert_on_device(torch.tensor(False), "it is false")
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", "0")
    private_apis.assert_on_device(torch.tensor(False), "it is false")


def test_a_compiled_and_profiled_job_gives_the_same_model_without_torchs(fleet_desc, tmp_path, monkeypatch):
    options = write_log(tmp_path, [150]).options | {"fleet_desc": fleet_desc, "model": f"{MODELS}:Smooth"}
    options |= {"batch_size": 32, "dense_optimizer": "sgd", "dense_lr": 0.1}
    train_here(**options, output=tmp_path / "with")
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", "0")
    monkeypatch.setattr("torch._dynamo.config.trace_autograd_ops", False)  # another test may have switched it on
    step = {"compile": "complete-update", "compile_backend": "aot_eager"}
    train_here(**options, **step, profile=True, output=tmp_path / "without")
    assert_same_model(tmp_path / "without", tmp_path / "with")
    assert '"gather"' in (tmp_path / "without/profile/worker-0.json").read_text()


_WITHOUT_ANY = """
import numpy as np, torch
from psgpu.models.linear import Linear
from psgpu.native.key_index import KeyIndex

assert KeyIndex().insert(np.array([7, 2**63, 7], np.uint64)).tolist() == [0, 1, 0]
layer, inputs = Linear(200, 64), torch.randn(2048, 200)
assert torch.equal(layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias))
"""


def test_kernels_and_large_layers_work_without_numbas_and_onednns():
    subprocess.run([sys.executable, "-c", _WITHOUT_ANY], env=os.environ | {"PSGPU_PRIVATE_APIS": "0"}, check=True)
