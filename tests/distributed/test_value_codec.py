"""What travels between machines, and that nothing which arrives is run."""

import ast
import dataclasses
import os
import pickle
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import FileRecord, Manifest, PlaceRecord, ProgressRecord
from psgpu.distributed.value_codec import decode, encode
from psgpu.errors import InputError, JobError, LeaseError
from psgpu.protos import service_pb2 as pb
from psgpu.system.storage import locate
from psgpu.worker.job_state import Phase, Place
from tests.running import ROOT
from tests.threaded_workers import on_workers

_MANIFEST = Manifest(
    tables=(),
    files=(FileRecord(name="a", size=1, xxh3="0"),),
    progress=ProgressRecord(place=PlaceRecord("train", 1, 2), job="j", dumps={"part": 3}),
)
VALUES = [
    None,
    [True, -1, 2**64 - 1, -(2**70), 0.1, float("inf"), b"\0", "", "größe", os.fsdecode(b"\xff")],
    ({1: ("list", "dict"), (2, 3): {}}, {"a"}, frozenset([4]), [], ()),
    Place(Phase.EVAL, 1, 0),
    [pb.Lease(job="j", generation=7), pb.DescribeReply()],
    [Checkpoint(locate(path), _MANIFEST) for path in ("out/000001", "s3://bucket/out?region=eu")],
    [np.arange(6, dtype=np.uint64).reshape(2, 3).T, np.empty(0, np.float32), np.array(2.5), np.int32(3)],
    [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.empty(0, 2)],
    [InputError("a:1: wrong"), LeaseError("lost")],
]


def test_every_worker_gets_every_kind_of_value_as_it_was_given():
    def work(group):
        return [(group.gather_objects([value] * group.rank), group.broadcast_object(value)) for value in VALUES]

    for results in on_workers(3, work):
        assert repr(results) == repr([([[], [value], [value, value]], value) for value in VALUES])


def test_another_librarys_exception_arrives_with_its_text():
    assert repr(decode(encode(MemoryError("no room")))) == repr(JobError("MemoryError: no room"))


@dataclasses.dataclass
class Foreign:
    pass


@pytest.mark.parametrize("value", [Fraction(1, 2), Foreign(), print])
def test_the_sender_refuses_any_other_value(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([value])


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_receiver_refuses_pickles_and_other_classes(tmp_path):
    path = str(tmp_path / "made")
    trees = [
        ["named tuple", "os:mkdir", path],
        ["dataclass", f"{__name__}:Foreign"],
        ["dataclass", "psgpu.system.machine:Path", path],
        ["error", "psgpu.process.children:Children", path],
        {"no": "tag"},
    ]
    for data in [pickle.dumps(MakesDirectory(path)), b"", *map(msgspec.msgpack.encode, trees)]:
        with pytest.raises(JobError, match="cannot read another machine's message"):
            decode(data)
    assert not os.path.exists(path)


def test_nothing_that_talks_to_other_machines_uses_pickle():
    pickling = {"pickle", "all_gather_object", "gather_object", "broadcast_object_list", "send_object_list"}
    for package in ("distributed", "worker", "embedding"):
        for path in (ROOT / "psgpu" / package).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "module")}
            assert names.isdisjoint(pickling), path
