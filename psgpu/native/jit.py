"""How CPU kernels are compiled and cached, and the machine operations that numba lacks.

Kernels are serial, release the GIL and allocate nothing. They walk raw pointers, because numba's
array indexing tests every index for a negative value. Nothing checks bounds: callers size the arrays,
which must be C-contiguous. A kernel is called with one set of dtypes only, since processes that cache
different signatures of one function at the same moment can mix up numba's index.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Pointer = Any
Function = TypeVar("Function", bound=Callable[..., Any])
Constant = TypeVar("Constant", bound=Hashable)

signed = cast(Callable[[Any], int], np.int64)  # numba's int() keeps an unsigned value unsigned

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@functools.cache
def _cache_directory() -> str:
    # numba notices an edit only in a kernel's own file, not in the files whose functions it inlines.
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if b"psgpu.native.jit" in source or path.name == "layout.py":
            digest.update(source)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.environ.get("NUMBA_CACHE_DIR") or home, "psgpu", digest.hexdigest()[:16])


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk if any place is writable."""
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_directory()
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = previous


def specialised(make: Callable[[Constant], Function]) -> Callable[[Constant], Function]:
    """One kernel per value of a constant, such as a row width, so that its loops unroll into vector code."""

    @functools.cache
    def compiled(constant: Constant) -> Function:
        function = make(constant)
        function.__qualname__ = f"{make.__name__}_{hashlib.sha256(repr(constant).encode()).hexdigest()[:12]}"
        return kernel(function)

    return compiled


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Pointer to the element that lies `offset` elements after a pointer or an array's start."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [context.cast(builder, args[1], offset, types.int64)], inbounds=True)

    if isinstance(base, types.Array) and base.layout != "C":
        return None
    return types.CPointer(base.dtype)(base, offset), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start loading a cache line. Any address is allowed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(args[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(pointer), generate


@intrinsic
def load(_: Any, pointer: Any, kind: Any) -> Any:
    """The value of a NumPy scalar type at any address, aligned or not."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_data_type(kind.instance_type).as_pointer()
        return builder.load(builder.bitcast(args[0], target), align=1)

    return kind.instance_type(pointer, kind), generate


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    """Write a value, in its own type, to any address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return types.void(pointer, value), generate


@intrinsic
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` elements between ranges that do not overlap. A constant count becomes vector moves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        elements = context.cast(builder, args[2], count, types.int64)
        cgutils.raw_memcpy(builder, args[0], args[1], elements, target.dtype.bitwidth // 8)

    return types.void(target, source, count), generate


@intrinsic(prefer_literal=True)
def add(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Add a constant number of floats to those at `target`, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), count.literal_value).as_pointer()
        total, term = builder.bitcast(args[0], vector), builder.bitcast(args[1], vector)
        builder.store(builder.fadd(builder.load(total, align=4), builder.load(term, align=4)), total, align=4)

    return (types.void(target, source, count), generate) if isinstance(count, types.IntegerLiteral) else None


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The number of zero bits below a uint64's lowest set bit; 64 for 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate
