"""The finders of separators and the quick readers of numbers, against regular expressions, `int` and `float`."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from psgpu.native import separators, short_numbers
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import PADDING
from psgpu.native.vector_code import LANES
from tests.guard_page import guarded_text, guarded_zeros

LEAD = b"\n" * 32  # the readers refuse all that is nearer to the text's start


@kernel
def find_ends(text, start, of_tokens, ends):
    if of_tokens:
        return separators.find_token_ends(at(text, 0), start, at(ends, 0))
    return separators.find_cell_ends(at(text, 0), start, at(ends, 0))


@kernel
def read_keys(text, ends, every_other, count, keys):
    return short_numbers.read_short_keys(at(text, 0), at(ends, 0), every_other, count, at(keys, 0))


@kernel
def read_floats(text, ends, count, values):
    return short_numbers.read_short_floats(at(text, 0), at(ends, 0), count, at(values, 0))


def indexed(line, items, of_tokens):
    """The line as a guarded text, and the ends of its items in an array with no more room than is promised."""
    text = guarded_text(LEAD + line + b"\n", PADDING)
    ends = guarded_zeros(items + separators.SPARE_ENDS, np.int32)
    assert find_ends(text, len(LEAD), of_tokens, ends) == (items, len(text) - 1)
    return text, ends


def bits(mask, count):
    assert mask < 2**count
    return [bool(mask >> k & 1) for k in range(count)]


def spoiled(rng, text):
    """Mostly the text itself. "/" and ":" are the digits' neighbours, and 0xB9 is "9" with the top bit set."""
    if rng.random() < 0.7:
        return text
    start = rng.randint(0, len(text))
    return text[:start] + bytes([rng.choice(b".-+e/:\xb9")]) + text[start + rng.randrange(2) :]


def test_the_ends_of_tokens_and_cells_are_found_however_dense():
    rng = random.Random(0)
    for length in range(300):
        line = bytes(rng.choices(b"\t \0!\xff", [rng.random() ** 4 for _ in range(5)], k=length))
        for of_tokens, pattern in ((True, rb"(?<=[^\0- ])[\0- ]"), (False, rb"[\t\n]")):
            expected = [len(LEAD) + match.start() for match in re.finditer(pattern, line + b"\n")]
            _, ends = indexed(line, len(expected), of_tokens)
            assert ends[: len(expected) + 1].tolist() == [len(LEAD) - 1, *expected]


def test_ends_are_found_on_a_machine_without_special_instructions():
    test = test_the_ends_of_tokens_and_cells_are_found_however_dense.__name__
    program = f"from tests.native.test_short_numbers import {test}; {test}()"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True)


def test_keys_of_plain_digits_are_read_and_all_others_refused():
    rng = random.Random(0)
    limit = 1844 * 10**16
    for _ in range(400):
        count = rng.randint(1, short_numbers.MOST_AT_ONCE)
        step = rng.choice([1, 2])
        edge = rng.choice([0, limit - 1, limit, 2**64, 10**24 + 5])
        values = [rng.choice([edge, rng.getrandbits(rng.randint(1, 66))]) for _ in range(count * step - step + 1)]
        tokens = [spoiled(rng, b"%0*d" % (rng.choice([1, 1, 24, 25, 257]), value)) for value in values]
        text, ends = indexed(b" ".join(tokens), len(tokens), of_tokens=True)
        keys = guarded_zeros(count + LANES - 1, np.uint64)
        refused, zeros = read_keys(text, ends, step == 2, count, keys)

        found = [None if refused else int(key) for key, refused in zip(keys, bits(refused, count), strict=False)]
        is_plain = [token.isdigit() and len(token) <= 24 and int(token) < limit for token in tokens]
        assert found == [int(token) if plain else None for token, plain in zip(tokens, is_plain, strict=True)][::step]
        assert bits(zeros, count) == [key == 0 for key in found]


def test_short_decimals_are_read_to_the_bit_and_all_others_refused():
    rng = random.Random(0)
    for _ in range(400):
        count = rng.randint(LANES, short_numbers.MOST_AT_ONCE)
        cells = []
        for _ in range(count):
            whole, fraction = (bytes(rng.choices(b"00123456789", k=rng.randint(0, most))) for most in (5, 4))
            cells.append(spoiled(rng, rng.choice([b"", b"-"]) + whole + rng.choice([b"", b"."]) + fraction))
        cells[rng.randrange(count)] = b"1" * 257  # its length's lowest byte is small
        text, ends = indexed(b"\t".join(cells), count, of_tokens=False)
        values = guarded_zeros(count, np.float32)
        refused = bits(read_floats(text, ends, count, values), count)

        for cell, value, is_refused in zip(cells, values, refused, strict=True):
            is_plain = len(cell) <= 8 and re.fullmatch(rb"(-?(\d+\.?\d*|\.\d+))?", cell)
            assert is_refused == (not is_plain), cell
            assert is_refused or value.tobytes() == np.float32(float(cell or "nan")).tobytes(), cell
