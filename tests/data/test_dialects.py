"""Delimiters, quotes, escapes and headers: detected, given, and named where they are in doubt."""

import csv
import gzip
import io

import pandas as pd
import pytest

from psgpu import InputError, JobConfig, hash_keys
from psgpu.data.reader import units
from psgpu.data.text_blocks import BadLine
from psgpu.worker.job_state import Phase
from tests.data.reading import data_source, read

STRAY_QUOTES = '1\t"Best of\ta\n0\tplain\tb\n1\tscreen 15"\tc\n'
SPARK = '1,a,"tv 32\\""\n0,b,plain\n0,b,"say \\"hi\\", C:\\\\tmp"\n1,\\N,C:\\tmp\n'


def titles(found):
    slot = found.schema.sparse.index("title")
    return found.samples.with_slots([slot]).keys.data.tolist()


def keys(*texts):
    return hash_keys("title", list(texts)).tolist()


def test_stray_quotes_join_no_rows_and_the_choice_is_told(tmp_path, caplog):
    text = "label\ttitle\tcity\n" + STRAY_QUOTES
    assert titles(read(tmp_path, text)) == keys('"Best of', "plain", 'screen 15"')
    assert "one row of lines 2 to 4" in caplog.text and "--quote none" in caplog.text
    assert titles(read(tmp_path, text, quote='"')) == keys("Best of\ta\n0\tplain\tb\n1\tscreen 15")


def test_sparks_backslashes_are_escapes_only_where_they_can_be(tmp_path):
    found = read(tmp_path, "label,city,title\n" + SPARK)
    assert titles(found) == keys('tv 32"', "plain", 'say "hi", C:\\tmp', "C:\\tmp")
    assert found.keys[3][0] == hash_keys("city", ["\\N"])[0]
    without_a_join = 'label,title\n1,"say \\"hi\\" now"\n'
    assert titles(read(tmp_path, without_a_join)) == keys('say "hi" now')


def test_a_file_that_begins_without_quotes_is_read_like_the_others(tmp_path):
    header = "label\ttitle\tcity\n"
    found = read(tmp_path, header + "1\tx\ty\n" * 30_000 + STRAY_QUOTES, header + STRAY_QUOTES)
    assert titles(found)[30_000:] == keys('"Best of', "plain", 'screen 15"') * 2


@pytest.mark.parametrize(
    ("delimiter", "late", "advice"),
    [
        ("\t", STRAY_QUOTES, "--quote none"),
        (",", SPARK, r"--quote '\"' --escape '\\'"),
        ("\t", '1\t"a\tb\n0\tc\td\n', "none"),
    ],
)
def test_a_join_after_the_sampled_rows_is_refused_even_if_lines_may_be_skipped(tmp_path, delimiter, late, advice):
    text = ("label,title,city\n" + "1,x,y\n" * 800_000).replace(",", delimiter) + late
    source = data_source(tmp_path, text, max_bad_lines=100)
    parser = source.format.parser(source.columns, 100)
    with pytest.raises(BadLine, match=f"look like rows. Give .*{advice}"):
        list(parser.read(source.files[Phase.TRAIN][0], 0, None))


def test_a_join_is_refused_within_a_byte_range_too(tmp_path):
    source = data_source(tmp_path, "label\ttitle\tcity\n" + "1\tx\ty\n" * 400_100 + STRAY_QUOTES)
    [file] = source.files[Phase.TRAIN]
    parser = source.format.parser(source.columns)
    with pytest.raises(BadLine, match="look like rows"):
        for unit in units([file], source.format, threads=1):
            list(parser.read(file, unit.start, unit.stop))


def test_cells_of_several_lines_are_in_no_doubt(tmp_path, caplog):
    texts = ["Dear Ann,\nthanks, and bye", "one, two\nthree, four\nfive, six"]
    found = read(tmp_path, pd.DataFrame({"label": [1, 0], "title": texts}).to_csv(index=False))
    assert titles(found) == keys(*texts) and not caplog.text


@pytest.mark.parametrize("prose", ["Good, cheap, fast\nwould buy again", "Flat 3\n12, High Street, London"])
@pytest.mark.parametrize("order", [["title", "city", "label"], ["label", "city", "title"]])
def test_prose_with_as_many_commas_as_a_row_is_no_row(tmp_path, prose, order):
    frame = pd.DataFrame({"label": 1, "city": "a", "title": ["x, y", prose, "z, z", "1, 2"]})[order]
    assert titles(read(tmp_path, frame.to_csv(index=False))) == keys(*frame.title)


def test_a_join_among_many_neatly_quoted_cells_is_kept_and_told(tmp_path, caplog):
    frame = pd.DataFrame({"label": 1, "title": ["a\n0,b", "c", "d"]})
    assert titles(read(tmp_path, frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC))) == keys(*frame.title)
    assert "a quote makes one row of lines 2 to 3" in caplog.text


def test_an_escaped_quote_after_the_sampled_rows_is_told(tmp_path, caplog):
    read(tmp_path, "label,title\n" + "1,x\n" * 30_000 + '1,"tv \\"32\\" x"\n')
    assert "See --escape" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("label\x01title\n1\x01a,b\n", {"delimiter": "\\x01"}, "a,b"),
        ("label\x01title\n1\x01a\n", {"delimiter": "\\001"}, "a"),
        ('label::title\n1::"a::b:c"\n', {"delimiter": "::"}, "a::b:c"),
        ("label§title\n1§é\n", {"delimiter": "§"}, "é"),
        ("label other title\n1  a\n", {"delimiter": "space", "sparse": "title"}, "a"),
        ("'label','title'\n1,'it''s, \"a\"'\n", {"quote": "'"}, 'it\'s, "a"'),
        ('label,title\n1,"a"\n', {"quote": "none"}, '"a"'),
        ("label,title\n1,a^,b^^\n", {"escape": "^"}, "a,b^"),
        ("label,title\n1,a\\,b\n", {}, "a,b"),
        ("1;a,b\n", {"columns": "label,title"}, "a,b"),
        ("Label,Title\n1,a\n", {"columns": "label,title"}, "a"),
        ("label,title\n1,a\0b\n", {}, "a\0b"),
    ],
)
def test_each_choice_has_an_option(tmp_path, text, options, expected):
    assert titles(read(tmp_path, text, **options)) == keys(expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("label::title\n1::a\n", {}, "--columns if it has no header, and --delimiter .* libffm"),
        ("y,c\n" + "1,a\n" * 9, {"columns": "label,title"}, "f0:1: this looks like a header"),
        ("1,a\n", {"columns": "label,Label"}, '--columns names "label" 2 times'),
        ("1,a,b\n", {"columns": "label,title"}, "--columns has 2 names, and most lines have 3 cells"),
        ("1,a\n1,b\n0,a,b\n", {"columns": "label,title"}, "f0:3: the line has 3 cells, and --columns has 2"),
        ('label,title\n1,"a\nb",c\n', {"quote": '"'}, "f0:2: .* A quote joins it with the 1 after it"),
        (pd.DataFrame({"label": [1]}).to_parquet(), {"delimiter": ";"}, "--delimiter is for text"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, **options)


@pytest.mark.parametrize(
    "options", [{"quote": "ab"}, {"delimiter": "\\x0a"}, {"escape": '"'}, {"quote": ",", "delimiter": ","}]
)
def test_characters_that_cannot_work_are_refused(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        JobConfig(train="a", output="b", **options)


@pytest.mark.parametrize("compression", ["zip", "bz2", "xz", "tar"])
def test_data_that_is_no_text_gets_one_message(tmp_path, compression):
    data = io.BytesIO()
    pd.DataFrame({"label": range(500), "title": "a"}).to_csv(data, compression={"method": compression})
    for files in ([data.getvalue()], ["label,title\n1,a\n", data.getvalue()]):
        with pytest.raises(InputError, match="not text in its encoding.* Parquet, Arrow, and text"):
            read(tmp_path, *files)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-8"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding, compress):
    assert titles(read(tmp_path, compress("\ufefflabel,title\r\n1,é\r\n".encode(encoding)))) == keys("é")
