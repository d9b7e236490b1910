"""The columns of a line in Paddle's saved table. They follow the key, in an order that depends on the accessor."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig
from psgpu.table.layout import Layout, StoredRows

_COMMON_FIELDS = ["unseen_days", "delta_score", "show", "click", "embed_w", "embed_state"]


class FieldOrder(NamedTuple):
    """Names of fields. A field takes as many columns as its view in `field_views` has, which may be none."""

    always: list[str]
    with_embedx: list[str]  # these follow if the row has embedx


def field_order(table: TableConfig) -> FieldOrder:
    accessor = table.accessor
    if not table.embed:
        return FieldOrder(always=["embedx"], with_embedx=[])
    if accessor in ("CtrCommonAccessor", "SparseAccessor") or "Unit" in accessor:
        return FieldOrder(always=["slot", *_COMMON_FIELDS], with_embedx=["embedx", "embedx_state"])
    if "Dymf" in accessor:
        always = [*_COMMON_FIELDS, "slot", "mf_dim"]
    elif "FeatureValue" in accessor:
        always = [*_COMMON_FIELDS]
    else:
        always = [*_COMMON_FIELDS, "slot"]
    return FieldOrder(always=always, with_embedx=["embedx_state", "embedx"])


def field_views(layout: Layout, batch: StoredRows) -> dict[str, NDArray[Any]]:
    """A view [rows, columns] into the batch for each field. Rows do not store mf_dim, so that is a new array."""
    rows = batch.rows
    counts = layout.counts(rows)
    return {
        "slot": rows[:, layout.slot, None],
        "delta_score": batch.history[:, :1],
        "unseen_days": batch.history[:, 1:],
        "show": counts[:, :1],
        "click": counts[:, 1:],
        "embed_w": rows[:, layout.weights : layout.embedx],
        "embed_state": rows[:, layout.embed_state : layout.embedx_state],
        "embedx": rows[:, layout.embedx : layout.embed_state],
        "embedx_state": rows[:, layout.embedx_state : layout.end],
        "mf_dim": np.full((len(rows), 1), layout.embedx_dim, np.float32),
    }
