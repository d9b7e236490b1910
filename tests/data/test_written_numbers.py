"""Amounts and labels as people and spreadsheets write them."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, hash_keys
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.cell_kernels import DIGITS, EMPTY, FRACTION, PADDED_DIGITS, SYMBOLS, WORD, cell_forms
from psgpu.data.formats.cells.number_forms import read_number
from psgpu.native.ragged import Ragged
from tests.data.fuzzing import guarded
from tests.data.reading import read
from tests.guard_page import guarded_text


def prices(directory, *files, delimiter=",", **options):
    texts = [
        f"label{delimiter}city{delimiter}price\n" + "".join(f'1{delimiter}a{delimiter}"{cell}"\n' for cell in cells)
        for cells in files
    ]
    found = read(directory, *texts, dense_transform="none", **options)
    assert found.schema.dense == ("price",)
    return found.samples.values[:, 3].tolist()


@settings(max_examples=300)
@given(
    cents=st.integers(-(10**11), 10**11),
    marks=st.sampled_from([",.", ".,", " ,", "\u00a0,", "\u202f,", "'.", "_.", "_,"]),
    unit=st.sampled_from(["{}", "${}", "€ {}", "{} €", "£{}", "₹{}"]),
    negative=st.sampled_from(["-{}", "\u2212{}", "({})", "{}-"]),
)
def test_an_amount_with_cents_is_read_whatever_is_known_of_the_mark(cents, marks, unit, negative):
    digits = f"{abs(cents) / 100:,.2f}".translate(str.maketrans(",.", marks)).replace("_", "")
    text = (negative if cents < 0 else "{}").format(unit.format(digits))
    own, other = (Mark.POINT, Mark.COMMA) if marks[1] == "." else (Mark.COMMA, Mark.POINT)
    for mark in (own, Mark.UNKNOWN, Mark.LIKELY_COMMA):
        assert read_number(text, mark) == cents / 100
    assert read_number(text, other) is None


@pytest.mark.parametrize(
    "text", ["1,23,4", "12 34", "1.2.3", "2026-01-31", "--5", "(-5)", "$", "5 kg", "1,234.567,8", "1/2"]
)
def test_what_is_no_amount_is_not_made_one(text):
    assert [read_number(text, mark) for mark in Mark] == [None] * len(Mark)


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["$1,204", "$3.50", "12%"], ",", [1204, 3.5, 0.12]),
        (["1,204", "1,204,300"], ",", [1204, 1204300]),
        (["1.204", "3,5"], ";", [1204, 3.5]),
        (["1,204", "2,500"], ";", [1.204, 2.5]),
        (["1.204", "2.500"], "\t", [1.204, 2.5]),
        (["\uff11\uff12.\uff15", "12,34,567.5"], ",", [12.5, 1234567.5]),
    ],
)
def test_a_column_is_read_by_its_own_mark(tmp_path, cells, delimiter, expected):
    assert prices(tmp_path, cells, delimiter=delimiter) == pytest.approx(expected)


def test_each_file_has_its_own_mark_or_else_that_of_the_others(tmp_path):
    assert prices(tmp_path, ["1,204", "0,5"], ["1,204", "0.5"], delimiter="\t") == pytest.approx(
        [1.204, 0.5, 1204, 0.5]
    )
    assert prices(tmp_path, ["0.5"], ["1,5", "2,5"], delimiter="\t") == [0.5, 1.5, 2.5]
    assert prices(tmp_path, ["1,204"], ["0.5"]) == [1204, 0.5]


def test_a_number_that_could_be_two_is_never_guessed(tmp_path, caplog):
    cells = ["1,204", "7"]
    assert prices(tmp_path, cells) == [0, 7] and "'1,204', which is not one number until --decimal" in caplog.text
    with pytest.raises(InputError, match="f0:2: .* until --decimal"):
        prices(tmp_path, cells, dense="price")
    assert prices(tmp_path, cells, dense="price", decimal="point") == [1204, 7]
    assert prices(tmp_path, cells, dense="price", decimal="comma") == pytest.approx([1.204, 7])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("label;c;p;x\n1;a;12,34 €;1.200\n", "'1.200', which is not one number"),
        ('label,c,p,x\n1,a,"12,34",1.200\n', "'1.200', which is not one number"),
        ("label;c;x\n1;a;1.200\n", "may separate thousands: x ('1.200')"),
    ],
)
def test_a_point_that_may_separate_thousands_is_told(tmp_path, caplog, text, told):
    read(tmp_path, text)
    assert told in caplog.text


def test_a_neighbours_commas_do_not_make_thousands_of_a_column(tmp_path):
    with pytest.raises(InputError, match="'1.204', which is not one number"):
        read(tmp_path, "label\ttags\tprice\n1\t1,2\t1.204\n", dense="price", sparse="tags")
    for lists in ({"list_separator": ","}, {"lists": "tag*=,", "sparse": "tags"}):
        found = read(tmp_path, "label\ttags\tprice\n1\t1,2\t1.204\n", dense_transform="none", **lists)
        assert found.samples.values[0, 3] == np.float32(1.204) and found.keys == [hash_keys("tags", [1, 2]).tolist()]


@pytest.mark.parametrize(
    ("cells", "positive"),
    [
        (["yes", "No"], ()),
        (["t", "f"], ()),
        ([">50K.", "<=50K"], ">50k,>50K."),
        (["5.0", "1"], "4,5"),
        (["+", "-"], "+"),
        (["click", "none"], "click"),
        (["True", "False"], "1"),
    ],
)
def test_labels_may_be_text(tmp_path, cells, positive):
    found = read(tmp_path, "label,c\n" + "".join(f"{cell},a\n" for cell in cells), positive=positive)
    assert found.samples.values[:, 0].tolist() == [1, 0]


def test_doubtful_labels_are_named(tmp_path, caplog):
    with pytest.raises(InputError, match="f0:2: .*'>50K', which is not a number, .* --positive"):
        read(tmp_path, "label,c\n>50K,a\n")
    with pytest.raises(InputError, match="f0:3: .* is missing"):
        read(tmp_path, "label,c\n>50K,a\n?,b\n", positive=">50K")
    read(tmp_path, "label,c\n>50K,a\n>50K.,b\n<=50K,b\n", positive=">50K")
    assert "mean no click: <=50k, >50k." in caplog.text


@settings(max_examples=200)
@given(st.lists(st.text("01.-e ax$", max_size=5).map(str.encode), max_size=4))
def test_the_kernel_tells_the_forms_of_cells(cells):
    patterns = {
        EMPTY: rb"",
        PADDED_DIGITS: rb"0\d+(\.0+)?",
        DIGITS: rb"-?\d+(\.0+)?",
        FRACTION: rb"-?\d+\.\d+",
        WORD: rb"e.*|.*[ax].*",
        SYMBOLS: rb".*",
    }
    expected = [next(form for form in patterns if re.fullmatch(patterns[form], cell.strip())) for cell in cells]
    texts = Ragged(guarded_text(b"".join(cells)), Ragged.of_texts(cells).offsets)
    assert guarded(cell_forms, texts).tolist() == expected
