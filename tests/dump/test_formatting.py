import numpy as np

from psgpu.dump.dump_writer import file_count
from psgpu.dump.lines import field_lines
from psgpu.dump.number_format import format_floats
from psgpu.native.ragged import Ragged


def test_floats_print_like_c():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    tens = np.float32([10.0**power * x for power in range(-44, 38) for x in (1, 0.9999995, 0.9999994, 1.000005)])
    ties = np.float32([0, -0.0, np.inf, -np.inf, 1234565, 1234575, 999999.5, 100000.5, 0.5, 12, 1e5])
    values = np.concatenate([bits, tens, ties, rng.random(20_000, np.float32)])
    printed = format_floats(b"", values[None]).data.tobytes().decode().split(",")
    assert printed == [f"{value:g}" for value in values.tolist()]


def test_lines_are_paddles():
    fields = {
        "label": np.float32([[1], [0]]),
        "s1": Ragged(np.uint64([5, 2**64 - 1]), np.array([0, 2, 2])),
        "x": np.float32([[0.123456789, 0], [1e-5, 1234567.5]]),
    }
    text = field_lines(Ragged.of_texts([b"id0", b"id1"]), Ragged.of_texts([b"c0", b"c1"]), fields).tobytes()
    assert text.decode().splitlines() == [
        "id0\tc0\tlabel:1:1\ts1:2:5,18446744073709551615\tx:2:0.123457,0",
        "id1\tc1\tlabel:1:0\ts1:1:0\tx:2:1e-05,1.23457e+06",
    ]


def test_file_counts_are_paddles():
    assert [file_count(16, machine, 3) for machine in range(3)] == [6, 5, 5]
    assert file_count(2, 2, 3) == 1
