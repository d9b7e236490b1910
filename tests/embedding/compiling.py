"""Compiles the Triton kernels for every rule and kind of row. It needs a process without the interpreter."""

import re

from psgpu.config.table_config import RULES
from tests.making import table_config
from tools.kernel_resources import HOPPER, compile_step

AMPERE = 80


def check(config, architecture, cvm=False, weighted=False):
    for name, kernel in compile_step(config, architecture, cvm, weighted).items():
        assert kernel.spill_bytes == 0, name
        assert not re.search(r"fma\.\w+\.f32", kernel.ptx), f"{name} would round otherwise than the CPU"
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), f"{name} would add in no fixed order"


for rule in RULES:
    check(table_config(rule, dim=1024), HOPPER)
check(table_config("adam", dim=63), AMPERE)
check(table_config(dim=0, accessor="CtrDoubleAccessor"), HOPPER, cvm=True)
check(table_config(dim=64, accessor="DownpourSparseValueAccessor"), HOPPER)
check(table_config(dim=15), HOPPER, cvm=True, weighted=True)
