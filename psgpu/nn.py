"""Embeddings of any 64-bit ids for your own training loop. The rows and their optimizer are on the servers."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from psgpu.client.pull_push import Client, as_keys
from psgpu.distributed.collectives import Group
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys
from psgpu.table.sharding import group_by, shard_of

__all__ = ["Embedding", "EmbeddingBag"]


class _Rows(NamedTuple):
    keys: Keys  # distinct
    inverse: NDArray[np.int32]
    weights: NDArray[np.float32]


class _Remote(nn.Module):
    def __init__(self, client: Client, table: int, padding_idx: int | None, process_group: Any) -> None:
        super().__init__()
        if not isinstance(client, Client):
            raise InputError(f"the first argument is a psgpu.Client, whose table gives the width; not {client!r}")
        self.client, self.table, self.padding_idx = client, table, padding_idx
        self.embedding_dim = client.width(table)
        self._process_group, self._group = process_group, Group()
        self._pushes: list[tuple[Keys, Tensor, NDArray[np.int64]]] = []
        self._ahead: list[tuple[Keys, Future[_Rows]]] = []
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows .to()

    def extra_repr(self) -> str:
        return f"table={self.table}, embedding_dim={self.embedding_dim}"

    def prefetch(self, ids: Tensor) -> None:
        """Start pulling the rows for a later forward of the same ids. They may lack any step taken meanwhile."""
        keys = as_keys(ids).reshape(-1).copy()
        self._ahead = [*self._ahead[-3:], (keys, self._thread.submit(self._pull, keys))]

    def step(self) -> None:
        """Push the gradients gathered since the last step, as one update per key.

        Under torch.distributed every rank must call it, and the gradients are averaged over the ranks.
        """
        pushes, group = self._pushes, self._ranks()
        keys = np.concatenate([np.empty(0, np.uint64), *(push[0] for push in pushes)])
        grads = torch.cat([torch.empty(0, self.embedding_dim), *(push[1].cpu() for push in pushes)]).numpy()
        shows = np.concatenate([np.empty(0, np.int64), *(push[2] for push in pushes)])
        self.zero_grad()
        if group.size > 1:
            order, sent = group_by(shard_of(keys, group.size), group.size)
            received = group.transpose(sent)
            keys, grads, shows = (
                group.exchange_array(part[order], received, sent) for part in (keys, grads / group.size, shows)
            )
        finite = group.gather_integers([np.isfinite(grads).all()])
        if not all(flag for (flag,) in finite):
            raise InputError("an embedding's gradient is NaN or Inf; the step was dropped and nothing was changed")
        try:
            self.client.push(keys, grads, shows, table=self.table)
        finally:
            group.gather_integers([0])  # no rank pulls before all have pushed

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gathered gradients. A parent module's `zero_grad` does not reach them; `step` does this itself."""
        self._pushes = []

    def _ranks(self) -> Group:
        if self._group.process_group is None and dist.is_available() and dist.is_initialized():
            given = self._process_group or dist.group.WORLD
            if "gloo" not in dist.get_backend(given):  # keys and gradients travel in host memory
                given = dist.new_group(
                    dist.get_process_group_ranks(given), backend="gloo", use_local_synchronization=True
                )
            self._group = Group(given)
        return self._group

    def _pull(self, keys: Keys) -> _Rows:
        index = KeyIndex(len(keys))
        inverse = index.insert(keys)
        return _Rows(index.keys, inverse, self.client.pull(index.keys, self.table))

    def _lookup(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The distinct rows, each id's place among them, and the padding's place."""
        keys = as_keys(ids).reshape(-1)
        waiting = next((i for i, (asked, _) in enumerate(self._ahead) if np.array_equal(asked, keys)), None)
        rows = self._pull(keys) if waiting is None else self._ahead.pop(waiting)[1].result()
        real = np.full(len(rows.keys), True) if self.padding_idx is None else rows.keys != as_keys(self.padding_idx)
        rows.weights[~real] = 0
        like = self.get_buffer("_like")
        weights = torch.from_numpy(rows.weights).to(like.device if ids.is_cpu else ids.device)
        if torch.is_grad_enabled():
            shows = np.bincount(rows.inverse, minlength=len(real))[real]

            def keep(grad: Tensor) -> None:
                self._pushes.append((rows.keys[real], grad.detach()[torch.from_numpy(real)], shows.copy()))
                shows[:] = 0  # a second backward through one forward is no second showing

            weights.requires_grad_().register_hook(keep)
        places = torch.from_numpy(rows.inverse).to(weights.device, torch.int64).view(ids.shape)
        return weights.to(like.dtype), places, None if real.all() else int(real.argmin())


class Embedding(_Remote):
    """Like `torch.nn.Embedding`. Call `step()` beside your optimizer's."""

    def __init__(
        self, client: Client, table: int = 0, *, padding_idx: int | None = None, process_group: Any = None
    ) -> None:
        super().__init__(client, table, padding_idx, process_group)

    def forward(self, input: Tensor) -> Tensor:
        weights, places, padding = self._lookup(input)
        return nn.functional.embedding(places, weights, padding)


class EmbeddingBag(_Remote):
    """Like `torch.nn.EmbeddingBag`. Call `step()` beside your optimizer's."""

    def __init__(
        self,
        client: Client,
        table: int = 0,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        process_group: Any = None,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise InputError(f'mode is {mode!r}; it must be "sum" or "mean"')
        super().__init__(client, table, padding_idx, process_group)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        weights, places, padding = self._lookup(input)
        return nn.functional.embedding_bag(
            places,
            weights,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
