import json

import numpy as np
import pyarrow as pa
import pytest

from psgpu import InputError
from psgpu.checkpoint.manifest import begin, commit, open_checkpoint
from psgpu.checkpoint.records import Manifest
from psgpu.checkpoint.row_files import read_rows, write_rows
from psgpu.system.storage import locate
from psgpu.table.store.memory_table import Table
from tests.making import table_config
from tests.table.test_store import CASES


def filled(**case):
    table, rng = Table(table_config(threshold=1, **case), 1), np.random.default_rng(0)
    for _ in range(3):
        counts, grads = rng.random((200, 3), np.float32), rng.random((200, table.config.width), np.float32)
        table.push(rng.integers(2**63, 2**63 + 300, 200, np.uint64), counts, grads)
    return table


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rows_come_back_to_the_bit(tmp_path, case):
    table = filled(**case)
    file, count = write_rows(locate(tmp_path / "rows"), table.layout, [table.scan(0, 100), table.scan(100, 1000)])
    copy = Table(table.config, 1)
    for batch in read_rows(locate(tmp_path), file, table.layout):
        copy.restore(batch)
    assert [part.tobytes() for part in copy.scan(0, 1000)] == [part.tobytes() for part in table.scan(0, 1000)]
    columns = pa.ipc.open_stream(tmp_path / "rows").read_all().to_pydict()
    assert count == len(table) and columns["key"] == table.scan(0, 1000).keys.tolist()
    assert sum(map(bool, columns["embedx"])) == table.keys_with_embedx


def test_any_damage_names_the_file(tmp_path):
    table, path = filled(), tmp_path / "rows"
    file, _ = write_rows(locate(path), table.layout, [table.scan(0, 1000)])
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in [*range(0, 1500, 7), len(whole) - 99]]
    for data in [whole[:-1], *flipped]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=f"{path}: damaged"):
            list(read_rows(locate(tmp_path), file, table.layout))


def test_the_newest_complete_checkpoint_counts_and_newer_formats_are_refused(tmp_path):
    for name in ("000009", "000010", "000011"):
        (tmp_path / name).mkdir()
    for name in ("000009", "000010"):
        begin(locate(tmp_path / name))
        commit(locate(tmp_path / name), Manifest(tables=(), files=()))
    assert open_checkpoint(tmp_path).directory.name == "000010"
    path = tmp_path / "000010/manifest.json"
    content = json.loads(path.read_text())
    for change, message in (({"version": 2}, "format version 2"), ({"model": {}}, "damaged")):
        path.write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=message):
            open_checkpoint(tmp_path)
