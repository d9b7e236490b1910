"""Compiles the Triton kernels as a step would launch them. It needs a process without the interpreter."""

import re

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from psgpu.config.table_config import RULES
from psgpu.embedding.cuda.triton_kernels import TritonKernels
from tests.embedding.steps import Stepper
from tests.making import table_config

POINTER_TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}
SCALAR_TYPES = {int: "i32", float: "fp32"}


def triton_type(value):
    return POINTER_TYPES[value.dtype] if isinstance(value, torch.Tensor) else SCALAR_TYPES[type(value)]


class CompilingKernels(TritonKernels):
    """In place of a launch, it compiles the kernel and prints its name and the architecture."""

    def __init__(self, config, seed):
        super().__init__(config, seed, torch.device("cpu"))

    def launch(self, kernel, programs, *arguments, **constants):
        signature = dict(zip(kernel.arg_names, map(triton_type, arguments), strict=False))
        signature |= dict.fromkeys(constants, "constexpr")
        for architecture in (80, 90):
            built = triton.compile(
                ASTSource(kernel, signature, constants),
                target=GPUTarget("cuda", architecture, warp_size=32),
                options={"enable_fp_fusion": False},
            )
            assert built.asm["cubin"]
            assert not re.search(r"fma\.\w+\.f32", built.asm["ptx"]), "it would round otherwise than the CPU"
            assert not re.search(r"\b(atom|red)\.", built.asm["ptx"]), "atomics would add in no fixed order"
            print(kernel.__name__, architecture)

    def buffer(self, name, *shape):
        return torch.zeros(shape)  # no kernel runs to fill it


def compile_step(config, keys_in_bag, cvm=False):
    columns = 2 + config.width if cvm else config.width
    stepper = Stepper(CompilingKernels, config, slots=[1], cvm=cvm)
    stepper.step(bags=[[[5] * keys_in_bag]], shows=[1], clicks=[1], grads=np.ones((1, 1, columns)))


# A bag of one key takes the path without offsets, and one of 41 needs partial sums.
for rule, dim, keys_in_bag in zip(RULES, [1, 8, 63, 8, 128, 8], [1, 41, 1, 41, 1, 41], strict=True):
    compile_step(table_config(rule, dim), keys_in_bag)
compile_step(table_config(dim=0, accessor="CtrDoubleAccessor"), keys_in_bag=1, cvm=True)
compile_step(table_config(accessor="DownpourSparseValueAccessor"), keys_in_bag=41)
