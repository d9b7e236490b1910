"""How CPU kernels are compiled and cached, and the machine operations that numba lacks.

Kernels are serial, release the GIL and allocate nothing. They walk raw pointers, because numba's
array indexing tests every index for a negative value. Nothing checks bounds: callers size the arrays,
which must be C-contiguous. A kernel is called with one set of dtypes only, since processes that cache
different signatures of one function at the same moment can mix up numba's index.
"""

import contextlib
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from psgpu.native.kernel_cache import guard_cache, warn_once
from psgpu.native.source_digest import source_digest
from psgpu.system.private_apis import numba_options_without_reference_counts

Pointer = Any  # what `at` returns: `pointer[i]` reads or writes an element, also for a negative i
Function = TypeVar("Function", bound=Callable[..., Any])

signed = cast(Callable[[Any], int], np.int64)  # numba's int() keeps an unsigned value unsigned

_PRIVATE_OPTIONS = numba_options_without_reference_counts()
# With NumPy's error model, no division is tested for zero.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **_PRIVATE_OPTIONS}


def _cache_directory(function: Callable[..., Any]) -> str:
    """The folder for the compiled forms of a function. Raises OSError if its source cannot be read."""
    # numba notices an edit only in a kernel's own file, not in the files whose functions and constants it inlines.
    name = source_digest(inspect.getfile(function))
    if not _PRIVATE_OPTIONS:  # nor does it notice other options
        name += "-public"
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.environ.get("NUMBA_CACHE_DIR") or user_cache, "psgpu", name)


class _ContextForLoading:
    """numba's target context, as a kernel's cache gets to see it.

    Before it loads a cached kernel, numba "refreshes" the context: it imports and registers all that it can compile,
    which takes longer than importing numba. Machine code that works on numbers needs none of that, only numba's
    runtime. If the kernel has to be compiled after all, the compiler refreshes the real context itself.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        rtsys.initialize(self._context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk if any place is writable."""

    def without_cache() -> Function:
        return cast(Function, numba.njit(**_OPTIONS)(function))

    previous_directory = numba.config.CACHE_DIR
    try:
        numba.config.CACHE_DIR = _cache_directory(function)  # numba reads it while it decorates
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
        # numba does not document this attribute, so it is left alone whenever its private names are.
        if _PRIVATE_OPTIONS and hasattr(dispatcher, "targetctx"):
            dispatcher.targetctx = _ContextForLoading(dispatcher.targetctx)
        if not numba.config.DISABLE_JIT:
            guard_cache(dispatcher, without_cache)
        return cast(Function, dispatcher)
    except OSError:  # there is no source file
        return without_cache()
    except RuntimeError:  # numba has also tried the package's own folder
        warn_once(f"{numba.config.CACHE_DIR} cannot be written. Kernels cannot be cached")
        return without_cache()
    finally:
        numba.config.CACHE_DIR = previous_directory


def specialised(make: Callable[..., Function]) -> Callable[..., Function]:
    """Compile the function that `make` returns as a kernel, once for each set of arguments to `make`.

    The arguments, such as a row's width, are constants to the compiler, so loops over them unroll into vector code.
    They must be hashable, and their `repr` must tell them apart.
    """
    with contextlib.suppress(OSError):
        _cache_directory(make)  # read the sources as they are imported: by the first call they may have been replaced

    @functools.cache
    def compiled(*constants: Hashable) -> Function:
        function = make(*constants)
        # numba names the cache files after the function, and each variant needs files of its own.
        variant = hashlib.sha256(repr(constants).encode()).hexdigest()[:12]
        function.__qualname__ = f"{make.__name__}_{variant}"
        return kernel(function)

    return compiled


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


# numba calls an intrinsic with its arguments' types. It returns a signature and a function that generates the LLVM
# code, or None to refuse those types.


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
def recast(_: Any, pointer: Any, kind: Any) -> Any:
    """The same address, as a pointer to elements of a NumPy scalar type."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, kind), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start loading a cache line. Any address is allowed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        for_reading = int32(0)
        into_all_levels = int32(3)
        as_data = int32(1)
        builder.call(function, [address, for_reading, into_all_levels, as_data])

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
        total_pointer = builder.bitcast(args[0], vector)
        term_pointer = builder.bitcast(args[1], vector)
        total = builder.fadd(builder.load(total_pointer, align=4), builder.load(term_pointer, align=4))
        builder.store(total, total_pointer, align=4)

    if not isinstance(count, types.IntegerLiteral):
        return None
    return types.void(target, source, count), generate


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The number of zero bits below a uint64's lowest set bit; 64 for 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero_is_undefined = ir.IntType(1)(0)
        return builder.cttz(args[0], zero_is_undefined)

    return types.int64(types.uint64), generate
