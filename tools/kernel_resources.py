"""What the Triton kernels take on a GPU, read from their compiled code. It needs Triton, but no GPU.

    python -m tools.kernel_resources

prints one JSON line: the most bytes that any kernel spills, and each kernel's registers for each table. Triton decides
at import whether it interprets, so the process must not have TRITON_INTERPRET set.
"""

import json
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from psgpu.config.table_config import Rule, TableConfig
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.cuda.device_plan import DeviceBatch, DevicePlanner
from psgpu.embedding.cuda.triton_kernels import LAUNCH_OPTIONS, TritonKernels
from psgpu.embedding.lookup import Lookup

HOPPER = 90
_RULES = ("adagrad", "adam", "ftrl")
_EMBEDX_DIMS = (8, 63, 1024)
_POINTER_TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}
_SAMPLES = 64  # enough for a level of chunks


class CompiledKernel(NamedTuple):
    registers: int  # of a thread
    spill_bytes: int  # of a thread's stack and local memory
    load_bits: int  # of the widest load from global memory
    store_bits: int  # of the widest store to it
    ptx: str


class _CompilingKernels(TritonKernels):
    """Compiles each kernel in place of launching it. Its tensors have shapes but no memory."""

    def __init__(self, table: TableConfig, architecture: int) -> None:
        super().__init__(table, seed=0, device=torch.device("meta"))
        self._target = GPUTarget("cuda", architecture, warp_size=32)
        self.compiled: dict[str, CompiledKernel] = {}

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        name = kernel.__name__
        if constants.get("MIN_COLUMN") is not None:
            name += "_of_counts"
        if constants.get("ONE_KEY_EACH"):
            name += "_one_key_each"
        if dict(zip(kernel.arg_names, arguments, strict=False)).get("factors") is not None:
            name += "_with_factors"
        if name not in self.compiled:
            self.compiled[name] = _compile(kernel, arguments, constants, self._target)


def compile_step(
    table: TableConfig, architecture: int = HOPPER, cvm: bool = False, weighted: bool = False
) -> dict[str, CompiledKernel]:
    """Compile what a lone worker launches to plan and take a step, with bags of one key and of any number."""
    kernels = _CompilingKernels(table, architecture)
    planner = DevicePlanner(kernels, slot_numbers=[1])
    lookup = Lookup(kernels, slots=1, group=Group(), cvm=cvm)
    with kernels.device:
        cache = Cache(keys=torch.empty(1, dtype=torch.int64), rows=torch.empty(1, kernels.layout.words))
        numbers = torch.empty(_SAMPLES, dtype=torch.int32)
        counts = torch.empty(_SAMPLES)
        weights = torch.empty(_SAMPLES) if weighted else None
        for offset_count in (0, _SAMPLES + 1):
            offsets = torch.empty(offset_count, dtype=torch.int32)
            plan = planner.plan_alone(DeviceBatch(numbers, offsets, shows=counts, clicks=counts, weights=weights))
            pooled = lookup.forward(cache, plan, _SAMPLES)
            lookup.backward(cache, plan, grads=pooled, global_samples=torch.empty(()), bad=torch.empty(()))
    return kernels.compiled


def _compile(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any], target: Any) -> CompiledKernel:
    """Specialise as a launch does: torch's tensors begin at multiples of 16 bytes, and no integer is specialised."""
    signature = {}
    attributes = {}
    for position, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[parameter.name] = _POINTER_TYPES[value.dtype]
            attributes[(position,)] = [["tt.divisibility", 16]]
        elif value is None:
            constants = constants | {parameter.name: None}
        else:
            assert parameter.do_not_specialize, f"{kernel.__name__} would be compiled again for some {parameter.name}"
            signature[parameter.name] = "i32"
    constexprs = {name: value for name, value in constants.items() if name in kernel.arg_names}
    options = {name: value for name, value in constants.items() if name not in constexprs}
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constexprs, attributes)
    built = triton.compile(source, target=target, options=LAUNCH_OPTIONS | options)

    usage = _resource_usage(built.asm["cubin"])
    ptx = built.asm["ptx"]
    return CompiledKernel(
        registers=usage["REG"],
        spill_bytes=usage["STACK"] + usage["LOCAL"],
        load_bits=_widest("ld", ptx),
        store_bits=_widest("st", ptx),
        ptx=ptx,
    )


def _resource_usage(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


def _widest(instruction: str, ptx: str) -> int:
    accesses = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return max(int(lanes or 1) * int(bits) for lanes, bits in accesses)


def _table(rule_name: str, embedx_dim: int) -> TableConfig:
    rule = Rule(rule_name, learning_rate=0.05, initial_range=0.01)
    return TableConfig(id=0, accessor="CtrCommonAccessor", embedx_dim=embedx_dim, embed=rule, embedx=rule)


def main() -> None:
    if triton.knobs.runtime.interpret:
        raise SystemExit("Triton compiles nothing while it interprets. Unset TRITON_INTERPRET.")
    steps = {f"{rule} {dim}": compile_step(_table(rule, dim)) for rule in _RULES for dim in _EMBEDX_DIMS}
    result: dict[str, Any] = {
        "spill_bytes": max(kernel.spill_bytes for step in steps.values() for kernel in step.values())
    }
    for figure in ("registers", "load_bits", "store_bits"):
        result[figure] = {
            table: {name: getattr(kernel, figure) for name, kernel in step.items()} for table, step in steps.items()
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
