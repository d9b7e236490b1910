"""The readers and the writer against Python's `int` and `float`, with a guard page right behind the padding."""

import math
import re

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.native import number_text
from psgpu.native.jit import at, kernel
from tests.guard_page import guarded_text, guarded_zeros

DECIMAL = re.compile(rb"[-+]?(?P<digits>\d+\.?\d*|\.\d+)(?P<e>[eE][-+]?(?P<power>\d*))?")


@kernel
def read_unsigned(text):
    return number_text.read_unsigned(at(text, 0), 0)


@kernel
def read_key(text):
    return number_text.read_key(at(text, 0), 0)


@kernel
def read_double(text):
    return number_text.read_double(at(text, 0), 0)


@kernel
def read_float(text):
    return number_text.read_float(at(text, 0), 0)


@kernel
def first_token(text):
    start = number_text.skip_space(at(text, 0), 0)
    return start, number_text.skip_token(at(text, 0), start)


@kernel
def write_unsigned(text, value):
    return number_text.write_unsigned(at(text, 0), 0, value)


def line_of(text):
    """The padding holds digits, which a reader that ran past the newline would take in."""
    line = guarded_text(text + b"\n" + b"7" * number_text.PADDING)
    return line[: -number_text.PADDING]


@st.composite
def mutated(draw, texts):
    """One of the texts, with up to two bytes replaced by up to two others."""
    text = draw(texts)
    start = draw(st.integers(0, len(text)))
    stop = start + draw(st.integers(0, 2))
    # "/" and ":" are the digits' neighbours, and 0xB9 is "9" with the top bit set.
    replacement = draw(st.sampled_from([b".", b"-", b"+", b"e", b"/", b":", b"\xb9", b" 1"]) | st.binary(max_size=2))
    return text[:start] + replacement + text[stop:]


def fuzzed(texts):
    return st.one_of(texts, mutated(texts), st.binary(max_size=24))


def near(numbers):
    return st.builds(int.__add__, st.sampled_from(numbers), st.integers(-2, 2))


def digits(most):
    return st.text("0123456789", max_size=most)


signs = st.sampled_from(["", "-", "+"])
integers = near([2**63, 2**64, *(10**power for power in range(1, 26))]) | st.integers(0, 2**65)
integer_texts = st.builds("{}{}{}".format, signs, st.text("0", max_size=10), integers).map(str.encode)
exponents = st.builds("{}{}{}".format, st.sampled_from("eE"), signs, st.integers(0, 40) | st.integers(0, 700))
decimal_texts = st.one_of(
    st.builds("{}{}.{}{}".format, signs, digits(8), digits(8), st.just("") | exponents),
    st.builds("{}{}.{}{}".format, signs, digits(25), digits(30), st.just("") | exponents),
    st.floats(width=32).map(repr),
    st.floats().map(repr),
).map(str.encode)


def decimal_prefix(text):
    """The number that the text begins with, or None. An "e" needs a power that fits a uint64."""
    match = DECIMAL.match(text)
    if match and match["e"] and (not match["power"] or int(match["power"]) >= 2**64):
        return None
    return match


@settings(max_examples=400)
@given(fuzzed(integer_texts))
@example(b"18446744073709551615")
@example(b"18446744073709551616")
@example(b"-9223372036854775808")
@example(b"-9223372036854775809")
def test_integers_are_read_as_python_reads_them(text):
    for read, pattern in ((read_unsigned, rb"\d+"), (read_key, rb"-?\d+")):
        match = re.match(pattern, text)
        if match and -(2**63) <= int(match[0]) < 2**64:
            assert read(line_of(text)) == (int(match[0]) % 2**64, match.end())
        else:
            _, end = read(line_of(text))
            assert end == -1


@settings(max_examples=600)
@given(fuzzed(decimal_texts))
@example(b"-0")
@example(b"-.")
@example(b"1e")
@example(b"2.2250738585072014e-308")
@example(b"1e-400")
@example(b"1e400")
@example(b"0.001e310")
@example(b"3.4028235e38")
@example(b"3.4028236e38")
def test_decimals_are_read_as_python_reads_them(text):
    double, double_end = read_double(line_of(text))
    single, single_end = read_float(line_of(text))
    match = decimal_prefix(text)
    if match is None:
        assert (double_end, single_end) == (-1, -1)
        return
    expected = float(match[0])
    assert double_end == match.end()
    assert double == expected or abs(double - expected) <= 3 * math.ulp(expected)
    assert math.copysign(1, double) == math.copysign(1, expected)
    with np.errstate(over="ignore"):
        rounded = np.float32(double)
    if np.isfinite(rounded):
        assert (single, single_end) == (rounded, match.end())
    else:
        assert single_end == -1


@settings(max_examples=200)
@given(mantissa=st.integers(0, 10**15 - 1), decimals=st.integers(0, 15), power=st.integers(-22, 22))
def test_fifteen_digits_are_rounded_correctly(mantissa, decimals, power):
    padded = f"{mantissa:015d}"
    point = len(padded) - decimals
    text = f"{padded[:point]}.{padded[point:]}e{power + decimals}".encode()
    assert read_double(line_of(text)) == (float(text), len(text))


@given(st.binary(max_size=12))
def test_a_token_lies_between_spaces_or_control_characters(text):
    match = re.match(rb"[\x00-\x09\x0b-\x20]*([\x21-\xff]*)", text)
    assert first_token(line_of(text)) == match.span(1)


@settings(max_examples=300)
@given(near([10**power for power in range(1, 20)]) | st.integers(0, 2**64 - 1))
@example(0)
@example(2**64 - 1)
def test_integers_are_written_as_python_writes_them(value):
    expected = str(value).encode()
    text = guarded_zeros(len(expected) + 7, np.uint8)
    end = write_unsigned(text, np.uint64(value))
    assert text[:end].tobytes() == expected
