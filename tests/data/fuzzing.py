"""What the fuzz tests share: strategies for valid and for damaged text, and ways to run and compare a parser."""

import itertools

from hypothesis import strategies as st

from psgpu import JobConfig
from psgpu.data.columns import choose_columns
from psgpu.data.detect.roles import infer_schema
from tests.guard_page import guarded_allocations
from tests.making import EDGE_KEYS, table_config

_keys = st.sampled_from([0, *EDGE_KEYS]) | st.integers(1, 64).flatmap(lambda bits: st.integers(0, 2**bits - 1))
key_texts = (_keys | st.integers(-(2**63), -1)).map(lambda key: str(key).encode())

_spellings = st.sampled_from(["{!r}", "{:.3E}", "{:+f}", "{:.50f}"])
_floats = st.builds(lambda digits, power: digits * 10.0**power, st.floats(-1, 1), st.integers(-44, 38))
number_texts = (st.builds(str.format, _spellings, _floats) | st.sampled_from([".5", "7.", "-0", "00012"])).map(
    str.encode
)
label_texts = st.sampled_from([b"0", b"1", b"-1"])
words = st.text("abé01:#.-", min_size=1, max_size=40).map(str.encode)

# Texts that have a standard spelling, and their near misses.
_WHOLE_NUMBERS = [b"260", b"260.0", b"-260.00", b"260.", b"-.0", b".0", b"2a0.0", b"1.50", b"007", b"0.0", b"000"]
_BOOLEANS = [b"true", b"TRUE", b"False", b"fals", b"truee", b"falsy"]
_TIMES = st.tuples(
    st.sampled_from([b"2026-01-31 ", b"2026-01-31T", b"2026/01/31 "]),
    st.sampled_from([b"00:00:00", b"09:30:00", b"00:00:10", b"00:00"]),
    st.sampled_from([b"", b".", b".0", b".000", b".500", b".123456"]),
    st.sampled_from([b"", b"Z", b"+01:00", b"-10:00"]),
).map(b"".join)
categories = st.sampled_from(_WHOLE_NUMBERS + _BOOLEANS) | _TIMES | words

# Pieces that mean something to some parser, or lie just beyond a limit.
PIECES = [bytes([byte]) for byte in b'\0\n\r\t :,;"#019-+.e\xff']
PIECES += [b"", b"1 ", b"65536", b"1e39", b"nan", b"9" * 30, b"%d" % 2**64, b"%d" % (-(2**63) - 1)]
_pieces = st.sampled_from(PIECES) | st.binary(max_size=2)
noise = st.binary(max_size=100) | st.lists(_pieces, max_size=60).map(b"".join)


@st.composite
def damaged(draw, valid):
    """A valid text in which a few places are overwritten, widened or removed, and whose end may be cut off."""
    text = draw(valid)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.sampled_from([0, 1, 1, 2, 8]))
        text = text[:start] + draw(_pieces) + text[stop:]
    cut = draw(st.sampled_from([0, 0, 1, 2, 3, 9]))
    return text[: len(text) - cut]


def ending_in_newline(text):
    return text if text.endswith(b"\n") or not text else text + b"\n"


def guarded(function, *arguments):
    """Call the function with a guard page behind each array that it allocates. A first call compiles its kernels."""
    function(*arguments)
    with guarded_allocations():
        return function(*arguments)


def schema_of(format, **options):
    config = JobConfig(fleet_desc="f", train="t", output="o", **options)
    return infer_schema(config, format, [table_config()])


def columns_of(format, **options):
    return choose_columns(schema_of(format, **options), format.slots, options.get("ins_id"))


def rows(ragged):
    return [ragged.data[start:stop].tolist() for start, stop in itertools.pairwise(ragged.offsets)]


def by_line(samples):
    """Each sample under its line's number, in the shape that `plain_reading.finished` gives."""
    found = {}
    for i, keys in enumerate(rows(samples.keys)):
        ends = list(itertools.accumulate(samples.sizes[i].tolist(), initial=0))
        assert ends[-1] == len(keys)
        found[int(samples.origin[i])] = {
            "values": samples.values[i].tolist(),
            "keys": [keys[start:stop] for start, stop in itertools.pairwise(ends)],
            "id": None if samples.ids is None else samples.ids[i : i + 1].data.tobytes(),
            "content": None if samples.content is None else samples.content[i : i + 1].data.tobytes(),
        }
    assert list(found) == sorted(samples.origin.tolist())
    return found
