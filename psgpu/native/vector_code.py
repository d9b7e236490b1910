"""LLVM's vector instructions, written with Python's operators, for the intrinsics that read text.

Nothing here runs inside a kernel: each operation emits code. That code names no instruction of any one machine, and
LLVM splits a vector that is too wide for the machine into several.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

LANES = 8  # tokens or cells that are read at once

BYTE = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def _instruction(name: str) -> Callable[["Vector", Any], "Vector"]:
    def emit(self: "Vector", other: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, name)(self.value, self.like(other).value))

    return emit


def _comparison(operator: str) -> Callable[["Vector", Any], "Vector"]:
    def emit(self: "Vector", other: Any) -> "Vector":
        return Vector(self.builder, self.builder.icmp_unsigned(operator, self.value, self.like(other).value))

    return emit


class Vector:
    """A vector in the code being generated. Integers are unsigned and wrap. A comparison gives a vector of truths.

    An operator's right side is another vector, or a constant for all lanes.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    __add__ = _instruction("add")
    __sub__ = _instruction("sub")
    __mul__ = _instruction("mul")
    __truediv__ = _instruction("fdiv")
    __and__ = _instruction("and_")
    __or__ = _instruction("or_")
    __xor__ = _instruction("xor")
    __lshift__ = _instruction("shl")
    __rshift__ = _instruction("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __invert__(self) -> "Vector":
        return Vector(self.builder, self.builder.not_(self.value))

    def __len__(self) -> int:
        return int(self.value.type.count)

    @classmethod
    def load(cls, builder: Any, pointer: Any, lane: Any, count: int) -> "Vector":
        """Load `count` values of the type `lane` from any address."""
        return cls(builder, builder.load(builder.bitcast(pointer, ir.VectorType(lane, count).as_pointer()), align=1))

    @classmethod
    def broadcast(cls, builder: Any, value: Any, count: int) -> "Vector":
        """Return a vector with an LLVM value in each of `count` lanes."""
        single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
        return cls(builder, single).take([0] * count)

    @classmethod
    def concatenate(cls, parts: Sequence["Vector"]) -> "Vector":
        """Join vectors of one length. Their number must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        first = cls.concatenate(parts[:half])
        return first.take(range(2 * len(first)), cls.concatenate(parts[half:]))

    def store(self, pointer: Any) -> None:
        self.builder.store(self.value, self.builder.bitcast(pointer, self.value.type.as_pointer()), align=1)

    def like(self, other: Any) -> "Vector":
        """Return `other` as a vector of this type. It is a vector, a constant, or a list with one for each lane."""
        if isinstance(other, Vector):
            return other
        constants = other if isinstance(other, list) else [other] * len(self)
        if isinstance(self.value.type.element, ir.IntType):
            constants = [int(constant) for constant in constants]
        return Vector(self.builder, self.value.type(constants))

    def take(self, lanes: Iterable[int], following: "Vector | None" = None) -> "Vector":
        """Return the lanes with these numbers. The lanes of `following` are numbered after this vector's."""
        numbers = list(lanes)
        second = self if following is None else following
        order = ir.VectorType(INT32, len(numbers))(numbers)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, second.value, order))

    def view(self, lane: Any) -> "Vector":
        """Return the same bits as integers of another width. The lowest byte comes first."""
        count = len(self) * self.value.type.element.width // lane.width
        return Vector(self.builder, self.builder.bitcast(self.value, ir.VectorType(lane, count)))

    def convert(self, instruction: str, lane: Any) -> "Vector":
        """Convert each lane with one of LLVM's casts, such as "zext"."""
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, ir.VectorType(lane, len(self))))

    def where(self, truths: "Vector", otherwise: Any) -> "Vector":
        """Return these lanes where `truths` holds, and elsewhere those of `otherwise`."""
        return Vector(self.builder, self.builder.select(truths.value, self.value, self.like(otherwise).value))

    def any_in_word(self) -> "Vector":
        """Given a truth for each byte, return for each eight of them whether any holds."""
        return self.convert("sext", BYTE).view(INT64).differs(0)

    def as_bits(self) -> Any:
        """Given up to 64 truths, return an LLVM int64 whose bit i is lane i."""
        return self.builder.zext(self.builder.bitcast(self.value, ir.IntType(len(self))), INT64)


def load_spans(builder: Any, text: Any, ends: Any, step: int, words: int) -> tuple[Vector, list[Vector]]:
    """Load the ends of LANES spans of text. Span k lies between `ends[k * step]` and `ends[k * step + 1]`.

    Return the spans' lengths, and `words` vectors of int64s, which hold in order the 8 * `words` bytes before each
    span's end. `step` is 1 or 2, and `words` a power of two.
    """
    if step == 1:
        befores = Vector.load(builder, ends, INT32, LANES)
        afters = Vector.load(builder, builder.gep(ends, [INT64(1)]), INT32, LANES)
        lengths = (afters - befores - 1).convert("zext", INT64)
    else:
        pairs = Vector.load(builder, ends, INT64, LANES)
        lengths = (pairs >> 32) - (pairs & 0xFFFFFFFF) - 1
    windows = []
    for lane in range(LANES):
        end = builder.sext(builder.load(builder.gep(ends, [INT64(lane * step + 1)])), INT64)
        window = builder.gep(text, [builder.sub(end, INT64(8 * words))])
        windows.append(Vector.load(builder, window, INT64, words))
    all_words = Vector.concatenate(windows)
    return lengths, [all_words.take(range(word, LANES * words, words)) for word in range(words)]
