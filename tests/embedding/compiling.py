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

TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64", int: "i32"}


class Compiling(TritonKernels):
    def launch(self, kernel, programs, *arguments, **constants):
        types = [TYPES.get(getattr(value, "dtype", type(value)), "fp32") for value in arguments]
        signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        for sm in (80, 90):
            source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", sm, 32)
            built = triton.compile(source, target=target, options={"enable_fp_fusion": False})
            assert built.asm["cubin"] and not re.search(r"fma\.\w+\.f32|\b(atom|red)\.", built.asm["ptx"])
            print(kernel.__name__, sm)

    def buffer(self, name, *shape):
        return torch.zeros(shape)


configs = [table_config(rule, dim) for rule, dim in zip(RULES, [1, 8, 63, 8, 128, 8], strict=True)]
configs += [table_config(dim=0, accessor="CtrDoubleAccessor"), table_config(accessor="DownpourSparseValueAccessor")]
for number, config in enumerate(configs):
    stepper = Stepper(lambda *table: Compiling(*table, torch.device("cpu")), config, [1], cvm=number == 6)
    stepper.step([[[5] * (1 + 40 * (number % 2))]], [1], [1], np.ones((1, 1, config.width + 2 * (number == 6))))
