"""Publications whose embedx is in fp16 or int8."""

import contextlib
import json

import numpy as np
import pyarrow as pa
import pytest

from psgpu import Client, InputError, Tables
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import complete_numbers, open_checkpoint
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server
from psgpu.system.storage import locate
from psgpu.table.layout import Layout
from tests.making import table_text

SMALL = ["fp16", "int8"]
KEYS = np.arange(1, 301, dtype=np.uint64)


def descriptor_of(dim=7, rule="adagrad", **settings):
    """A key gets its embedx with the hundredth show, and is published from the first."""
    return parse_descriptor(table_text(rule, dim, threshold=10, score="base_threshold: 0", **settings), "test")


@contextlib.contextmanager
def served(descriptor=None, **options):
    server = Server(ServerConfig(**options), descriptor)
    try:
        yield server.address
    finally:
        server.stop()


def push(address, keys, width, seed=0):
    """Every third key stays without embedx."""
    grads = np.random.default_rng(seed).normal(size=(len(keys), width))
    with Client(address) as client:
        for _ in range(2):
            client.push(keys, grads, show=np.where(keys % 3, 200, 4), click=1)


def rows_by_key(path):
    publication = open_checkpoint(path)
    batches = list(rows_of(publication, publication.descriptor().tables[0]))
    order = np.argsort(np.concatenate([batch.keys for batch in batches]))
    return np.concatenate([batch.rows for batch in batches])[order]


def kinds_in(root):
    manifests = [open_checkpoint(root / f"{number:06d}").manifest for number in complete_numbers(locate(root))]
    return [(manifest.kind, manifest.precision) for manifest in manifests]


@pytest.mark.parametrize("precision", SMALL)
@pytest.mark.parametrize("dim", [1, 7])
def test_only_embedx_is_rounded_and_the_file_is_plain_arrow(tmp_path, precision, dim):
    descriptor = descriptor_of(dim)
    layout = Layout.of(descriptor.tables[0])
    with served(descriptor) as address:
        push(address, KEYS, 1 + dim)
        with Tables(address) as tables:
            tables.publish_base(tmp_path / "whole")
            tables.publish_base(tmp_path / "small", precision=precision)
    expected = rows_by_key(tmp_path / "whole")
    embedx = expected[:, layout.embedx : layout.embed_state]
    has_embedx = expected[:, layout.has_embedx] != 0
    assert has_embedx.sum() == 200

    file = pa.ipc.open_stream(tmp_path / "small/000001/table-0-shard-0.arrow").read_all().sort_by("key")
    stored = np.float32([row or [0] * dim for row in file["embedx"].to_pylist()])
    assert file["embedx"].type == pa.list_(pa.float16() if precision == "fp16" else pa.int8())
    if precision == "fp16":
        assert np.array_equal(stored, embedx.astype(np.float16))
    else:
        stored *= np.float32(file["embedx_scale"].to_pylist())[:, None]
        assert (np.abs(stored - embedx) <= np.abs(embedx).max(axis=1, keepdims=True) / 253).all()
    embedx[:] = stored
    assert rows_by_key(tmp_path / "small").tobytes() == expected.tobytes()
    versions = [
        json.loads((tmp_path / own / "000001/manifest.json").read_text())["version"] for own in ("whole", "small")
    ]
    assert versions == [1, 4]


def test_a_base_goes_before_a_delta_in_another_precision(tmp_path):
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        with Tables(address) as tables:
            tables.publish_base(tmp_path)
            tables.publish_delta(tmp_path, precision="int8")
            tables.publish_delta(tmp_path)
            tables.publish_base(tmp_path, precision="fp16")
            tables.publish_delta(tmp_path, precision="fp32")
            with pytest.raises(InputError, match="precision is 'int4'; choose from fp32, fp16, int8"):
                tables.publish_delta(tmp_path, precision="int4")
    assert kinds_in(tmp_path) == [
        ("base", "fp32"),
        ("base", "int8"),
        ("delta", "int8"),
        ("delta", "int8"),
        ("base", "fp16"),
        ("base", "fp32"),
        ("delta", "fp32"),
    ]


def test_a_weight_beyond_fp16_is_refused_by_its_key_and_nothing_is_lost(tmp_path):
    descriptor = parse_descriptor(
        table_text("naive", 2, accessor="DownpourSparseValueAccessor", learning_rate=1, initial_range=0).replace(
            "learning_rate", "weight_bounds: -1e9 weight_bounds: 1e9 learning_rate"
        ),
        "test",
    )
    with served(descriptor) as address:
        with Client(address) as client:
            client.push([5, 6], [[-65504, 1], [1, 70000]])
        with Tables(address) as tables:
            with pytest.raises(InputError, match="key 6 has the weight -70000, and fp16 holds none beyond ±65504"):
                tables.publish_base(tmp_path, precision="fp16")
            assert kinds_in(tmp_path) == []
            assert len(rows_by_key(tables.publish_delta(tmp_path, precision="int8"))) == 2
