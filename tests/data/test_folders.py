"""Globs, partitions, logged tables, checksums and the limits of tables."""

import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from psgpu import InputError, hash_keys
from psgpu.data.globs import FileSearch
from psgpu.data.paths import find_files
from psgpu.system.storage import Local, Remote
from psgpu.system.storage.stores import store_at
from tests.data.reading import parquet, read, read_paths
from tests.running import ROOT

FRAME = pd.DataFrame({"label": [1, 0, 1, 0], "city": list("abab"), "country": ["U/S", "U/S", "de", None]})


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


class ArrowsLocalStore(Remote):
    """This machine's files, through the calls that remote stores get."""

    def _resolve(self):
        return store_at("file:///"), self.path


@pytest.mark.parametrize("kind", [Local, ArrowsLocalStore])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**/*.csv", "a.csv d/b.csv d/e/c.csv d/e/x[1].csv"),
        ("d/**", "d/b.csv d/e/c.csv d/e/x[1].csv d/f.txt"),
        ("**/e/c*", "d/e/c.csv"),
        ("*/*.csv", "d/b.csv"),
        ("*/_tmp/*", "d/_tmp/g.csv"),
        ("_*/*", "_log/h.csv"),
        ("d/e/x[1].csv", "d/e/x[1].csv"),
    ],
)
def test_a_glob_means_the_same_on_every_store(tmp_path, kind, pattern, expected):
    names = ["a.csv", "d/b.csv", "d/e/c.csv", "d/e/x[1].csv", "d/f.txt", "d/_tmp/g.csv", "_log/h.csv", "d/.i.csv"]
    write(tmp_path, dict.fromkeys(names, "x"))
    search = FileSearch()
    found = {file.path for file in search.files_under(search.matches(kind(f"{tmp_path}/{pattern}")))}
    assert found == {f"{tmp_path}/{name}" for name in expected.split()}


@pytest.mark.parametrize("columns", [["country"], ["label", "country"]])
def test_partition_values_are_columns(tmp_path, columns):
    FRAME.to_parquet(tmp_path / "table", partition_cols=columns)
    found = read_paths(tmp_path, tmp_path / "table")
    whole = read(tmp_path, FRAME.to_parquet())
    assert found.schema.sparse == ("city", "country")
    assert sorted(zip(found.samples.values[:, 0], found.keys, strict=True)) == sorted(
        zip(whole.samples.values[:, 0], whole.keys, strict=True)
    )


@pytest.mark.parametrize("folders", [["part=20260131", "part=20260201"], ["year=2026/day=1", "year=2026/day=2"]])
def test_directories_by_time_are_no_features(tmp_path, folders):
    write(tmp_path / "logs", {f"{folder}/part.csv": "label,city\n1,a\n" for folder in folders})
    assert read_paths(tmp_path, tmp_path / "logs").schema.sparse == ("city",)


def test_a_partition_that_can_teach_nothing_is_a_feature_only_if_named(tmp_path):
    write(tmp_path, {f"lr=0.1/day=2026-01-0{day}/part.csv": "label,city\n1,a\n" for day in (1, 2)})
    assert read_paths(tmp_path, tmp_path / "lr=0.1").schema.sparse == ("city",)
    found = read_paths(tmp_path, tmp_path / "lr=0.1", sparse="day")
    assert found.keys == hash_keys("day", ["2026-01-01", "2026-01-02"]).reshape(2, 1).tolist()


@pytest.mark.parametrize(
    ("kind", "marker"),
    [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_a_table_with_a_log_is_refused_by_name_unless_its_files_are_named(tmp_path, caplog, kind, marker):
    write(tmp_path, {marker: "{}", "data/day=1/part.parquet": FRAME.to_parquet()})
    for path in ("", "data/day=1", "**/*.parquet"):
        with pytest.raises(InputError, match=f"{tmp_path}: {kind} tables are not read"):
            find_files([f"{tmp_path}/{path}"])
    assert len(find_files([f"{tmp_path}/data/day=1/part.parquet"])) == 1 and f"in the {kind} format" in caplog.text


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_page_that_fails_its_checksum_is_damage(tmp_path, use_dictionary):
    table = pa.table({"label": [1] * 50, "city": ["Paris"] * 50})
    options = {"compression": "none", "write_statistics": False, "use_dictionary": use_dictionary}
    pyarrow.parquet.write_table(table, tmp_path / "f", write_page_checksum=True, **options)
    with pytest.raises(InputError, match="truncated or damaged .*CRC"):
        read(tmp_path, (tmp_path / "f").read_bytes().replace(b"Paris", b"Parts", 1))


@pytest.mark.parametrize("count", [10_001, 31_000])
def test_too_many_columns_are_refused(tmp_path, count):
    names = ["label", *map(str, range(count - 1))]
    data = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table([pa.array([1])] * count, names=names), data, store_schema=False)
    for content in (",".join(names) + "\n" + ",".join(["1"] * count), data.getvalue().to_pybytes()):
        with pytest.raises(InputError, match="f0: it has .* columns; the limit is 10,000"):
            read(tmp_path, content)


def test_a_list_that_is_too_long_is_a_bad_line(tmp_path):
    items = [7] * 65_536
    files = {"|": f"label,x\n1,7\n1,{'|'.join(map(str, items))}\n", ",": f'label,x\n1,[7]\n1,"{items}"\n'}
    for separator, content in [*files.items(), ("|", parquet(label=[1, 1], x=[[7], items]))]:
        found = read(tmp_path, content, lists={"x": separator}, max_bad_lines=1)
        assert found.keys == [hash_keys("x", [7]).tolist()] and "a list of at most 65535" in str(found.bad[0])


_PEAK_OF_READING = """
    import sys, pyarrow
    from psgpu.data.formats.tables.binary_tables import read_binary
    from psgpu.data.paths import find_files
    [file] = find_files([sys.argv[1]])
    print(sum(rows.lines for rows in read_binary(file, 0, ["x"])), pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.parametrize("kind", ["numbers", "lists"])
def test_memory_does_not_grow_with_a_row_group(tmp_path, kind):
    column = pa.array(np.random.default_rng(0).integers(0, 2**62, 8 << 20))
    if kind == "lists":  # these take almost nothing in the file
        column = pa.ListArray.from_arrays(np.arange(0, (48 << 20) + 1, 1 << 15), np.zeros(48 << 20, np.int32))
    pyarrow.parquet.write_table(pa.table({"x": column}), tmp_path / "f", row_group_size=len(column))
    command = [sys.executable, "-c", textwrap.dedent(_PEAK_OF_READING), tmp_path / "f"]
    rows, peak = map(int, subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout.split())
    assert rows == len(column) and peak < column.nbytes * 0.6
