"""The reader of Paddle's saved tables, against the exporter and against a plain reading of each line."""

import codecs
import functools
import re
import tempfile

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.checkpoint.contents import rows_of, write_checkpoint
from psgpu.checkpoint.paddle.paddle_columns import field_views
from psgpu.checkpoint.paddle.paddle_reader import PaddleTableReader
from psgpu.checkpoint.paddle.paddle_tables import export_tables, import_tables
from psgpu.checkpoint.rows.row_files import to_arrow
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.data.paths import find_files
from psgpu.system.storage import locate
from psgpu.table.layout import Layout
from tests.checkpoint.inputs import FLOAT32, KEYS, mutated, stored_rows
from tests.guard_page import guarded_allocations
from tests.making import table_text

# What each column after the key holds, for Adagrad and an embedx of two numbers.
COMMON = "unseen_days delta_score show click embed_w embed_state"
LINE_FORMS = {
    "CtrCommonAccessor": [f"slot {COMMON}", f"slot {COMMON} embedx embedx embedx_state"],
    "DownpourFeatureValueAccessor": [COMMON, f"{COMMON} embedx_state embedx embedx"],
    "CtrDoubleAccessor": [
        f"{COMMON} slot",
        f"{COMMON} slot embedx_state embedx embedx",
        COMMON,
        f"{COMMON} embedx_state embedx embedx",
    ],
    "CtrDymfAccessor": [f"{COMMON} slot mf_dim", f"{COMMON} slot mf_dim embedx_state embedx embedx"],
    "DownpourSparseValueAccessor": ["embedx embedx", "embedx embedx embedx_state"],
}
NEVER_NEGATIVE = ("unseen_days", "show", "embed_state", "embedx_state")
ODD_TEXT = [b" ", b"\t", b"\r", b"\n", b"\n\n", b"-", b"+", b".", b"e", b"e39", b"0x", b"nan", b"inf", b"9" * 20]
ODD_TEXT += [b"9" * 5000, b"\x1c", "\N{NO-BREAK SPACE}".encode()]
accessors = st.sampled_from(list(LINE_FORMS))


@functools.cache
def descriptor_of(accessor):
    text = table_text(dim=2, accessor=accessor).replace("table_id: 0", "shard_num: 2")
    return parse_descriptor(text, accessor)


def by_key(table, batches):
    """The columns of a row file, as a list of numbers for each."""
    rows = [row for batch in batches for row in to_arrow(Layout.of(table), batch).to_pylist()]
    return {row.pop("key"): {name: np.ravel(values).tolist() for name, values in row.items()} for row in rows}


def read(path, accessor):
    (table,) = descriptor_of(accessor).tables
    return list(PaddleTableReader(table, skip_other_widths=False).read(find_files([str(path)])))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A file to read. Reading it once compiles the kernels, which must not happen with guarded allocations."""
    path = tmp_path_factory.mktemp("paddle") / "part"
    for accessor, forms in LINE_FORMS.items():
        path.write_text("7" + " 2" * len(forms[0].split()))
        read(path, accessor)
    return path


def plain_line(line, accessor):
    """The key and the fields of a line, or ValueError."""
    key, *tokens = line.encode().split()
    if not (key.isdigit() and int(key) < 2**64):
        raise ValueError("not a key")
    forms = {len(form.split()): form.split() for form in LINE_FORMS[accessor]}
    if len(tokens) not in forms:
        raise ValueError("wrong length")
    fields = {}
    for name, token in zip(forms[len(tokens)], tokens, strict=True):
        number = float(token)
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number))
        if b"_" in token or not np.isfinite(rounded):
            raise ValueError("not a float32")
        is_double = accessor == "CtrDoubleAccessor" and name in ("show", "click")
        fields.setdefault(name, []).append(number if is_double or name == "mf_dim" else rounded)
        if name in NEVER_NEGATIVE and fields[name][-1] < 0 and int(key) != 0:
            raise ValueError("impossible")
    if fields.pop("mf_dim", [2]) != [2] and "embedx" in fields:
        raise ValueError("another width")
    return int(key), {"embedx": []} | fields


def plain_reading(data, accessor):
    """The fields of each key, and the numbers of the bad lines."""
    rows = {}
    bad_lines = []
    if b"\n" not in data and b"\r" in data.rstrip(b"\r"):  # its lines end in a carriage return alone
        data = data.replace(b"\r", b"\n")
    for number, line in enumerate(data.decode(errors="replace").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            key, fields = plain_line(line.strip(), accessor)
        except ValueError:
            bad_lines.append(number)
            continue
        if key in rows:
            bad_lines.append(number)
        rows[key] = fields
    return rows, bad_lines


def assert_read_plainly(path, data, accessor):
    path.write_bytes(data)
    expected, bad_lines = plain_reading(data, accessor)
    if bad_lines:
        with pytest.raises(InputError, match=re.escape(str(path))) as caught, guarded_allocations():
            read(path, accessor)
        place = re.match(rf"{re.escape(str(path))}:(\d+): (.*)", str(caught.value))
        if not place:
            is_binary = b"\0" in data and "is binary" in str(caught.value)
            cannot_be_recoded = b"\n" not in data and not data.isascii() and "not valid text" in str(caught.value)
            assert is_binary or cannot_be_recoded
        elif "comes twice" not in place[2]:  # the first of the two lines may be bad in another way
            assert int(place[1]) in bad_lines
        return
    with guarded_allocations():
        batches = read(path, accessor)
    found = by_key(descriptor_of(accessor).tables[0], batches)
    assert list(found) == list(expected)
    for key, fields in expected.items():
        assert {name: found[key][name] for name in fields} == fields


@st.composite
def valid_text(draw, accessor):
    numbers = FLOAT32.map(repr) | st.integers(-9, 999).map(str)
    lines = []
    for key in draw(st.lists(KEYS, min_size=1, max_size=4, unique=True)):
        form = draw(st.sampled_from(LINE_FORMS[accessor]))
        tokens = ["2" if name == "mf_dim" else draw(numbers) for name in form.split()]
        pairs = zip(form.split(), tokens, strict=True)
        tokens = [token.removeprefix("-") if name in NEVER_NEGATIVE else token for name, token in pairs]
        separator = draw(st.sampled_from([" ", "  ", "\t"]))
        ending = draw(st.sampled_from(["\n", " \n", "\r\n", "\n\n"]))
        lines.append(separator.join([str(key), *tokens]) + ending)
    return "".join(lines).encode()


@settings(max_examples=40)
@given(accessors, st.data())
def test_valid_lines_give_their_numbers(path, accessor, data):
    text = data.draw(valid_text(accessor))
    assert plain_reading(text, accessor)[1] == []
    assert_read_plainly(path, text, accessor)


@settings(max_examples=200)
@given(accessors, st.data())
def test_mutated_lines_give_their_numbers_or_name_a_bad_line(path, accessor, data):
    text = data.draw(mutated(data.draw(valid_text(accessor)), ODD_TEXT))
    assume(text and not text.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)))
    assert_read_plainly(path, text, accessor)


@given(accessors, st.binary())
def test_arbitrary_bytes_give_their_numbers_or_name_a_bad_line(path, accessor, text):
    assert_read_plainly(path, b"\n" + text, accessor)  # the first bytes could announce a compression or an encoding


@pytest.mark.parametrize("accessor", LINE_FORMS)
@settings(max_examples=8)
@given(data=st.data())
def test_any_rows_come_back_from_an_export(accessor, data):
    descriptor = descriptor_of(accessor)
    (table,) = descriptor.tables
    rows = data.draw(stored_rows(Layout.of(table), min_size=1))
    views = field_views(Layout.of(table), rows)
    for name in NEVER_NEGATIVE:
        np.abs(views[name], out=views[name])
    with tempfile.TemporaryDirectory() as directory:
        root = locate(directory)
        export_tables(write_checkpoint(root / "a", descriptor, seeds={0: 0}, rows={0: [rows]}), root / "text")
        imported = import_tables(root / "text", descriptor, root / "b", skip_other_widths=False)
        found = by_key(table, rows_of(imported, table))
    expected = by_key(table, [rows])
    exported = set(LINE_FORMS[accessor][1 if table.embed else 0].split()) - {"mf_dim"}
    assert found.keys() == expected.keys()
    for key in expected:
        for name in exported:
            assert repr(found[key][name]) == repr(expected[key][name]), name  # repr tells -0.0 from 0.0


def test_the_largest_float32_is_read_and_the_next_number_refused(path):
    for number in (b"3.4028235e+38", b"-3.4028235e+38", b"3.4028236e+38"):
        assert_read_plainly(path, b"7 1 " + number, "DownpourSparseValueAccessor")
