"""Where the tokens or the cells of a line end, found 64 bytes at a time.

A parser that scans for a token's end cannot begin the next token before that. With all ends known beforehand, the
processor works on several tokens at once, and has no loop whose length it must guess.

The finders list the positions as int32 in `ends`, after `ends[0]`, which is the position before the line. So item
k of the line lies between `ends[k]` and `ends[k + 1]`. They return the number of items first. PADDING readable bytes
must follow the line's newline, and `ends` needs room for SPARE_ENDS more than the items.
"""

import contextlib
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from psgpu.native.jit import Pointer, at, inline, prefetch, trailing_zeros
from psgpu.native.number_text import NEWLINE, SPACE, TAB
from psgpu.native.vector_code import BYTE, INT32, INT64, LANES, Vector

_STEP = 64
_AHEAD = 2048  # bytes. Scans come in short bursts, which the processor's own prefetching does not keep up with.
_FIRST_LISTED = 8
_THEN_LISTED = 4
_COMPRESSED_AT_ONCE = 16
_FILLED_ENDS = 2 * LANES  # after a line's tokens, so that a reader of several at once may go beyond the last
SPARE_ENDS = 1 + max(_FILLED_ENDS, _COMPRESSED_AT_ONCE)

_ONE = np.uint64(1)
_COMMA, _QUOTE = b',"'


@intrinsic
def _separators(_: Any, text: Any) -> Any:
    """Masks of the newlines, the tabs, and the bytes up to the space, among the next 64. Bit i stands for `text[i]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = Vector.load(builder, args[0], BYTE, _STEP)
        kinds = (text.equals(NEWLINE), text.equals(TAB), text <= SPACE)
        return context.make_tuple(builder, signature.return_type, [kind.as_bits() for kind in kinds])

    return types.UniTuple(types.uint64, 3)(text), generate


@intrinsic
def _commas_and_quotes(_: Any, text: Any) -> Any:
    """The same for the commas and the double quotes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = Vector.load(builder, args[0], BYTE, _STEP)
        kinds = (text.equals(_COMMA), text.equals(_QUOTE))
        return context.make_tuple(builder, signature.return_type, [kind.as_bits() for kind in kinds])

    return types.UniTuple(types.uint64, 2)(text), generate


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@inline
def find_token_ends(text: Pointer, i: int, ends: Pointer) -> tuple[int, int]:
    """List the ends of the runs of bytes above the space, in the line that begins at i. Return its newline too."""
    ends[0] = i - 1
    count = 0
    follows_space = _ONE  # as bit 0, for the first byte of a step
    while True:
        prefetch(at(text, i + _AHEAD))
        newlines, _, spaces = _separators(at(text, i))
        token_ends = spaces & ~(spaces << _ONE | follows_space)
        count += _list_bits(token_ends & _up_to_first(newlines), i, at(ends, count + 1))
        if newlines:
            newline = i + trailing_zeros(newlines)
            for k in range(_FILLED_ENDS):
                ends[count + 1 + k] = newline
            return count, newline
        follows_space = spaces >> np.uint64(_STEP - 1)
        i += _STEP


@inline
def find_cell_ends(text: Pointer, i: int, ends: Pointer) -> tuple[int, int]:
    """List the tabs and the newline of the line that begins at i. Return its newline too."""
    ends[0] = i - 1
    count = 0
    while True:
        prefetch(at(text, i + _AHEAD))
        newlines, tabs, _ = _separators(at(text, i))
        count += _list_bits((tabs | newlines) & _up_to_first(newlines), i, at(ends, count + 1))
        if newlines:
            return count, i + trailing_zeros(newlines)
        i += _STEP


@inline
def find_comma_ends(text: Pointer, i: int, ends: Pointer) -> tuple[int, bool]:
    """List the commas and the newline of the line that begins at i. Return too whether it has a double quote."""
    ends[0] = i - 1
    count = 0
    all_quotes = np.uint64(0)
    while True:
        newlines, _, _ = _separators(at(text, i))
        commas, quotes = _commas_and_quotes(at(text, i))
        in_line = _up_to_first(newlines)
        count += _list_bits((commas | newlines) & in_line, i, at(ends, count + 1))
        all_quotes |= quotes & in_line
        if newlines:
            return count, bool(all_quotes)
        i += _STEP


@inline
def count_newlines(text: Pointer, length: int) -> int:
    """Return the number of newlines among `length` bytes, which need no padding."""
    count = 0
    for step in range(length // _STEP):
        newlines, _, _ = _separators(at(text, step * _STEP))
        count += _count_ones(newlines)
    for i in range(length - length % _STEP, length):
        count += text[i] == NEWLINE
    return count


@inline
def _up_to_first(bits: np.uint64) -> np.uint64:
    """A mask of the lowest set bit and all below it, or of all bits if none is set."""
    return bits ^ (bits - _ONE)


@inline
def _list_bits(bits: np.uint64, first: int, out: Pointer) -> int:
    """Write `first` plus the place of each set bit, and return their number.

    Places are written several at a time, whether or not that many are left, so that there are few branches to guess.
    """
    count = _count_ones(bits)
    if _list_by_compressing(bits, count, first, out):
        return count
    for k in range(_FIRST_LISTED):
        out[k] = first + trailing_zeros(bits)
        bits &= bits - _ONE
    written = _FIRST_LISTED
    while bits:
        for k in range(_THEN_LISTED):
            out[written + k] = first + trailing_zeros(bits)
            bits &= bits - _ONE
        written += _THEN_LISTED
    return count


@intrinsic
def _list_by_compressing(_: Any, bits: Any, count: Any, first: Any, out: Any) -> Any:
    """Do the same with an instruction of AVX-512 that moves chosen bytes together. Return False if there is none.

    LLVM has no portable form of it that is fast elsewhere.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, count, first, out = args
        _triple, _cpu, features = context.codegen().magic_tuple()
        if "+avx512vbmi2" not in features.split(","):
            return cgutils.false_bit
        places = ir.VectorType(BYTE, _STEP)(list(range(_STEP)))
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), _STEP))
        function_type = ir.FunctionType(places.type, [places.type, places.type, chosen.type])
        compress = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512.mask.compress.v64i8")
        packed = Vector(builder, builder.call(compress, [places, places, chosen]))
        firsts = Vector.broadcast(builder, builder.trunc(first, INT32), _COMPRESSED_AT_ONCE)
        with contextlib.ExitStack() as nested:
            for start in range(0, _STEP, _COMPRESSED_AT_ONCE):
                if start:
                    nested.enter_context(builder.if_then(builder.icmp_signed(">", count, INT64(start))))
                part = packed.take(range(start, start + _COMPRESSED_AT_ONCE))
                (part.convert("zext", INT32) + firsts).store(builder.gep(out, [INT64(start)]))
        return cgutils.true_bit

    return types.boolean(types.uint64, types.int64, types.int64, types.CPointer(types.int32)), generate
