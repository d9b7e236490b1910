"""An import of a saved table that is cut, lacks files, or holds what no table can."""

import gzip
import itertools

import numpy as np
import pyarrow as pa
import pytest

from psgpu import InputError
from psgpu.checkpoint.paddle.paddle_tables import import_tables
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.system.storage import locate
from tests.making import table_text

_outputs = itertools.count()


def save(directory, keys, shards, name="part-000-{:05d}"):
    directory.mkdir(exist_ok=True)
    for shard in range(shards):
        lines = [f"{key} 3 0 0.5 10 2 0.01 1.25e-05\n" for key in keys if key % shards == shard]
        (directory / name.format(shard)).write_text("".join(lines))
    return sorted(directory.iterdir())


def imported_keys(source, tmp_path, shard_num=1000):
    descriptor = parse_descriptor(table_text(dim=2).replace("table_id: 0", f"shard_num: {shard_num}"), "")
    output = locate(tmp_path / f"out-{next(_outputs)}")
    return import_tables(locate(source), descriptor, output, skip_other_widths=False).manifest.tables[0].keys


def random_keys(count):
    return np.random.default_rng(0).integers(1, 2**64, count, np.uint64).tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_file_is_refused_wherever_it_is_cut_within_a_line_or_its_compression(tmp_path, suffix):
    (path,) = save(tmp_path / "saved", [7, 8], shards=1, name="part-000-{:05d}" + suffix)
    whole = gzip.compress(path.read_bytes()) if suffix else path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        if suffix or not (b"\n" + whole[:size]).endswith(b"\n"):
            with pytest.raises(InputError, match=path.name):
                imported_keys(path.parent, tmp_path)
    path.write_bytes(whole)
    assert imported_keys(path.parent, tmp_path) == 2
    assert len(list(tmp_path.iterdir())) == 2


def test_a_file_that_a_person_has_saved_may_lack_its_last_newline(tmp_path, caplog):
    (tmp_path / "rows.txt").write_text("7 3 0 0.5 10 2 0.01 1.25\r\n8 3 0 0.5 10 2 0.01 1.25")
    assert imported_keys(tmp_path / "rows.txt", tmp_path) == 2
    assert "rows.txt:2: the last line has no end" in caplog.text


@pytest.mark.parametrize("name", ["part-000-{:05d}", "part-{:05d}-000"])
@pytest.mark.parametrize(
    ("lost", "shard_num", "message"),
    [
        ([0], 6, "no file for shard 0\\."),
        ([2, 3], 1000, "no file for shard 2 and 1 more"),
        ([3, 4, 5], 6, "files for 3 shards, and its keys are divided among 6"),
        ([5], 1000, "files for 5 shards, and its keys are divided among 6"),
    ],
)
def test_missing_files_are_refused_unless_a_glob_leaves_them_out(tmp_path, caplog, name, lost, shard_num, message):
    keys = random_keys(120)
    files = save(tmp_path / "saved", keys, shards=6, name=name)
    for shard in lost:
        files[shard].unlink()
    with pytest.raises(InputError, match=f"saved: table 0 is not whole: it has {message}"):
        imported_keys(tmp_path / "saved", tmp_path, shard_num)
    assert imported_keys(tmp_path / "saved/part-*", tmp_path, shard_num) == sum(key % 6 not in lost for key in keys)
    assert "is not whole" in caplog.text


@pytest.mark.parametrize("shard", [1, 3])
def test_a_file_that_an_editor_has_named_txt_counts_for_its_shard(tmp_path, shard):
    path = save(tmp_path / "saved", random_keys(120), shards=4)[shard]
    path.with_suffix(".txt").write_text(path.read_text().rstrip())
    path.unlink()
    assert imported_keys(tmp_path / "saved", tmp_path) == 120


def test_the_refusal_of_a_gap_names_a_file_that_does_not_count_and_a_way_out_that_works(tmp_path):
    path = save(tmp_path / "saved", random_keys(120), shards=4)[1]
    path.rename(f"{path} (1)")
    with pytest.raises(InputError, match=r"part-000-00001 \(1\) has not one of Paddle's names.*without \.gz"):
        imported_keys(tmp_path / "saved", tmp_path)
    path.touch()
    assert imported_keys(tmp_path / "saved", tmp_path) == 120


def test_a_zstd_file_that_is_empty_or_lost_is_refused(tmp_path):
    files = save(tmp_path / "saved", random_keys(120), shards=4, name="part-000-{:05d}.zst")
    for path in files:
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    assert imported_keys(tmp_path / "saved", tmp_path) == 120
    files[1].write_bytes(b"")
    with pytest.raises(InputError, match=f"{files[1].name}: the compressed data is truncated"):
        imported_keys(tmp_path / "saved", tmp_path)
    files[1].unlink()
    with pytest.raises(InputError, match="no file for shard 1"):
        imported_keys(tmp_path / "saved", tmp_path)


@pytest.mark.parametrize("keys", [random_keys(120), range(1, 4), range(64, 6400, 64)], ids=["random", "few", "round"])
@pytest.mark.parametrize("shards", [1, 4, 7])
def test_a_whole_table_needs_not_the_descriptors_number_of_files(tmp_path, caplog, keys, shards):
    save(tmp_path / "saved", keys, shards)
    assert imported_keys(tmp_path / "saved", tmp_path) == len(keys)
    assert not caplog.text


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("8 3 -4 0.5 10 2 0.01 1", "unseen_days"),
        ("8 3 0 0.5 -4 2 0.01 1", "show"),
        ("8 3 0 0.5 10 2 0.01 -4", "embed_w's g2sum"),
        ("8 3 0 0.5 10 2 0.01 1 0.1 0.2 -4", "embedx's g2sum"),
    ],
)
def test_an_impossible_number_is_refused(tmp_path, line, meaning):
    (tmp_path / "rows").write_text(f"7 -1 0 -0.5 10 2 -0.01 -0\n{line}\n")
    with pytest.raises(InputError, match=f"rows:2: key 8 has -4 as {meaning}, which cannot be negative"):
        imported_keys(tmp_path / "rows", tmp_path)


def test_more_clicks_than_shows_get_a_warning(tmp_path, caplog):
    (tmp_path / "rows").write_text("7 3 0 0.5 2 10 0.01 1\n8 3 0 0.5 2 2 0.01 1\n")
    assert imported_keys(tmp_path / "rows", tmp_path) == 2
    assert "clicks are below 0 or above the shows in 1 row." in caplog.text


def test_a_table_of_empty_files_gets_a_warning(tmp_path, caplog):
    save(tmp_path / "saved", [], shards=2)
    assert imported_keys(tmp_path / "saved", tmp_path) == 0
    assert "table 0 has no rows" in caplog.text
