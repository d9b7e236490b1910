"""Files to blocks of whole lines, with a guard page behind each block's buffer."""

import codecs
import ctypes
import gzip

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import BadLine, after_lines, count_lines, read_blocks
from psgpu.native.number_text import PADDING
from tests.data.fuzzing import damaged, ending_in_newline, guarded, noise
from tests.guard_page import guarded_text

COMPRESSORS = {
    None: bytes,
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
lines = st.lists(st.text("ab é\U0001f600", max_size=90), max_size=12).map("\n".join)
sizes = st.sampled_from([1, 2, 7, 64, 1000])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "file"

    def saved(data, compression=None, encoding=None):
        path.write_bytes(data)
        return DataFile(str(path), path.name, len(data), compression, encoding=encoding)

    return saved


def joined(blocks):
    """The blocks' text. Each must end in a newline and be followed by its padding."""
    texts = []
    for block in blocks:
        texts.append(block.tobytes())
        assert texts[-1] == ending_in_newline(texts[-1])
        if len(block):
            ctypes.string_at(block.ctypes.data + len(block), PADDING)
    return b"".join(texts)


def read_ranges(file, size):
    return joined(block for start in range(0, file.size, size) for block in read_blocks(file, start, start + size))


def read_whole(file, size):
    return joined(read_blocks(file, 0, None, size))


@settings(max_examples=50)
@given(text=lines, size=sizes, mark=st.sampled_from([b"", codecs.BOM_UTF8]))
@example(text="a\n" + "b" * 70_000 + "\nc", size=1000, mark=b"")
def test_byte_ranges_hold_every_line_once(saved, text, size, mark):
    data = b"first" + text.encode()
    assert guarded(read_ranges, saved(mark + data), size) == ending_in_newline(data)


@settings(max_examples=50)
@given(text=lines, size=sizes, compression=st.sampled_from(list(COMPRESSORS)))
def test_a_stream_holds_every_line_once(saved, text, size, compression):
    file = saved(COMPRESSORS[compression](text.encode()), compression)
    assert guarded(read_whole, file, size) == ending_in_newline(text.encode())


@settings(max_examples=50)
@given(text=lines, size=st.integers(4, 100), newline=st.sampled_from(["\n", "\r\n", "\r"]))
def test_converted_text_holds_every_line_once(saved, text, size, newline):
    file = saved(text.replace("\n", newline).encode("utf-16"), encoding="utf-16")
    assert guarded(read_whole, file, size) == ending_in_newline(text.encode())


@settings(max_examples=50)
@given(data=noise, size=sizes)
def test_arbitrary_bytes_come_back_unless_they_begin_like_binary_data(saved, data, size):
    try:
        text = guarded(read_ranges, saved(data), size)
    except BadLine as fault:
        assert fault.line == 1 and b"\0" in data[:64]
    else:
        assert text == ending_in_newline(data).removeprefix(codecs.BOM_UTF8)


@settings(max_examples=50)
@given(text=lines, size=sizes, data=st.data())
def test_damaged_gzip_data_is_named(saved, text, size, data):
    whole = ending_in_newline(b"first\n" + text.encode())
    file = saved(data.draw(damaged(st.just(COMPRESSORS["gzip"](whole))).filter(len)), "gzip")
    try:
        found = guarded(read_whole, file, max(size, 4))
    except InputError as error:
        assert str(error).startswith(file.path)
    except BadLine as fault:
        assert fault.line == 1
    else:
        assert found == whole  # the damage was in the header's time or flags


@settings(max_examples=50)
@given(data=noise, repeats=st.sampled_from([1, 1, 3000]), count=st.integers(0, 5))
def test_lines_are_counted_and_skipped_without_any_padding(data, repeats, count):
    data *= repeats
    text = guarded_text(data)
    assert count_lines(text) == data.count(b"\n")
    parts = data.split(b"\n", count)
    rest = parts[-1] if len(parts) > count else b""
    assert after_lines(text, count) == len(data) - len(rest)
