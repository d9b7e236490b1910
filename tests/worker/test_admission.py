"""How long rows stay on the device."""

import pytest
import torch

from psgpu.config.slot import Slot
from psgpu.data.columns import choose_columns
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.row_source import LocalRows
from psgpu.native.threads import ONE_THREAD
from psgpu.schema import Feature, Schema, TableSchema, Target
from psgpu.table.sparse_table import Table
from psgpu.worker.feed.rows.admission import Admission
from tests.making import table_config

CPU = Device(torch.device("cpu"))


def new_admission():
    table = table_config()
    schema = Schema(
        features=(Feature(name="1", table=0, key_mode="raw"),),
        dense_features=(),
        targets=(Target(name="label"),),
        tables=(TableSchema(0, ("1",), table.width, embed_w=0),),
    )
    columns = choose_columns(schema, [Slot("1", holds_keys=True)], ins_id=None)
    rows = LocalRows({0: Table(table, 0)})
    embeddings = Embeddings(columns, [table], rows, use_cvm=False, backend="numba", device=CPU, group=Group())
    return Admission(embeddings, CPU, room_bytes=1 << 30, threads=ONE_THREAD)


@pytest.mark.parametrize(("spare_rows", "appends"), [(40, True), (39, False)])
def test_rows_stay_within_half_of_what_the_largest_pass_so_far_has_left(spare_rows, appends):
    admission = new_admission()
    admission.keep_within(admission.bytes_of([spare_rows]))
    admission.admit([torch.arange(10)])
    admission.keep_within(1 << 30)
    (arrival,) = admission.admit([torch.arange(10, 20)])
    assert (arrival.kept is None) == appends
