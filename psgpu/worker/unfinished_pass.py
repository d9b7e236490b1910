"""What a checkpoint keeps of a pass within which its job has stopped, so that a resumed job gets the same bits.

The pass's rows stay out of the tables: servers add to delta_score at each write, and new keys are admitted only at the
pass's end. A resumed job begins the pass as any other, and then puts this state over it. It is among the checkpoint's
statistics, under these names:

    pass/tables/N/keys, rows      of the descriptor's Nth table, in a training pass; whole rows as in `table/layout.py`
    pass/workers/W/model/...      see `dense/pass_state.py`
    pass/workers/W/chunk/...      an `OpenChunk`: its steps, and the fields of its outcomes, joined
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.native.key_index import KeyIndex
from psgpu.worker.feed.rows.resident import ResidentRows
from psgpu.worker.record.outcome import OpenChunk, Outcome

Tensors = dict[str, Tensor]

_COUNTED_FIELDS = ("logits", "labels", "labelled", "show", "real")


def save_rows(resident: ResidentRows, group: Group) -> Tensors:
    """Take the pass's rows from all workers. The first one gets them."""
    saved = {}
    for table in range(len(resident.caches)):
        saved[f"pass/tables/{table}/keys"] = _to_first(resident.keys_of_pass(table).view(np.int64), group)
        saved[f"pass/tables/{table}/rows"] = _to_first(resident.withhold_pass(table), group)
    return saved


def restore_rows(saved: Mapping[str, Tensor], resident: ResidentRows, group: Group) -> bool:
    """Returns whether the pass has the same keys as before. If not, those that it has in common get their rows."""
    has_same_keys = True
    for table in range(len(resident.caches)):
        saved_keys = saved[f"pass/tables/{table}/keys"].numpy().view(np.uint64)
        saved_rows = saved[f"pass/tables/{table}/rows"].numpy()
        index = KeyIndex()
        index.insert(saved_keys)
        places = index.find(resident.keys_of_pass(table))
        found = np.flatnonzero(places >= 0)
        resident.continue_pass(table, found, saved_rows.take(places[found], axis=0))
        all_keys, all_found = np.sum(group.gather_integers([len(places), len(found)]), axis=0)
        if not all_keys == all_found == len(saved_keys):
            has_same_keys = False
    return has_same_keys


def save_workers(model: Tensors, chunk: OpenChunk, group: Group) -> Tensors:
    """Return the states of all workers."""
    own = {f"model/{name}": tensor for name, tensor in model.items()}
    own["chunk/steps"] = torch.tensor(chunk.steps)
    if chunk.outcomes:
        for field in _COUNTED_FIELDS:
            own[f"chunk/{field}"] = torch.cat([getattr(outcome, field) for outcome in chunk.outcomes]).cpu()
    return {
        f"pass/workers/{worker}/{name}": tensor
        for worker, tensors in enumerate(group.gather_objects(own))
        for name, tensor in tensors.items()
    }


def restore_workers(saved: Mapping[str, Tensor], group: Group, device: torch.device) -> tuple[list[Tensors], OpenChunk]:
    """Return the model's states and the chunk that this worker takes over. In the same layout, they are its own."""
    models = []
    steps = 0
    outcomes = []
    worker = group.rank
    while chunk := _under(f"pass/workers/{worker}/chunk/", saved):
        models.append(_under(f"pass/workers/{worker}/model/", saved))
        steps = int(chunk.pop("steps"))
        if chunk:
            outcomes.append(Outcome(**{field: chunk[field].to(device) for field in _COUNTED_FIELDS}, captured=[]))
        worker += group.size
    return models, OpenChunk(steps, outcomes)


def _to_first(array: NDArray[Any], group: Group) -> Tensor:
    if group.size > 1:
        sent = np.zeros(group.size, np.int64)
        sent[0] = len(array)
        array = group.exchange_array(array, group.transpose(sent), sent)
    return torch.from_numpy(array)


def _under(prefix: str, saved: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
