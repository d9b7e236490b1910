"""Embeddings of any 64-bit ids for your own training loop. The rows and their optimizer are on the servers."""

import copy
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.amp import GradScaler

from psgpu.client.pull_push import Client, as_keys, counted_steps
from psgpu.distributed.collectives import Group
from psgpu.embedding.loss_scale import OverflowReporter, gradient_factor
from psgpu.embedding.negligible_steps import NegligibleSteps
from psgpu.errors import InputError, ServiceError
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys
from psgpu.table.sharding import group_by, shard_of

__all__ = ["Embedding", "EmbeddingBag"]

_MOST_PREFETCHES = 4  # a further one drops the oldest that no forward has used
_UNREACHABLE = -1  # in place of a step's number


class _PulledRows(NamedTuple):
    keys: Keys  # distinct
    inverse: NDArray[np.int32]  # each id's position in `keys`
    weights: NDArray[np.float32]  # [keys, width]


class _Prefetch(NamedTuple):
    keys: Keys  # of the ids as they were given, flattened
    rows: Future[_PulledRows]


_unfinished_pulls: set[Future[_PulledRows]] = set()

# A pull may be importing a module or loading a kernel, whose locks a forked child would find held for ever.
os.register_at_fork(before=lambda: wait(list(_unfinished_pulls)), after_in_child=_unfinished_pulls.clear)


class _Prefetcher:
    """Pulls that are under way on a thread, which only the process that started it has."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._prefetches: list[_Prefetch] = []
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch")

    def begin(self, keys: Keys, pull: Callable[[Keys], _PulledRows]) -> None:
        rows = self._thread.submit(pull, keys)
        _unfinished_pulls.add(rows)
        rows.add_done_callback(_unfinished_pulls.discard)
        self._prefetches.append(_Prefetch(keys, rows))
        self._prefetches = self._prefetches[-_MOST_PREFETCHES:]

    def take(self, keys: Keys) -> _PulledRows | None:
        for i, prefetch in enumerate(self._prefetches):
            if np.array_equal(prefetch.keys, keys):
                del self._prefetches[i]
                return prefetch.rows.result()
        return None


class _Push(NamedTuple):
    """What one backward leaves for the next step."""

    keys: Keys
    grads: Tensor  # [keys, width]
    shows: NDArray[np.int64]


class _BatchTable(NamedTuple):
    """The rows of one forward, as the arguments of torch's embedding functions."""

    weights: Tensor  # [distinct ids, width]
    indices: Tensor  # into `weights`, in the shape of the ids
    padding_idx: int | None


class _RemoteEmbedding(nn.Module):
    """Pulls rows in a forward, keeps their gradients in a backward, and pushes those in `step`."""

    def __init__(self, client: Client, table: int, padding_idx: int | None, process_group: Any) -> None:
        super().__init__()
        if not isinstance(client, Client):
            raise InputError(f"the first argument is a psgpu.Client, whose table gives the width; not {client!r}")
        self.client = client
        self.table = table
        self.padding_idx = padding_idx
        self.embedding_dim = client.width(table)
        self._process_group = process_group
        self._lost_group = False  # it had one, and has been through a pickle
        self._group: Group | None = None
        self._pushes: list[_Push] = []
        self._prefetcher: _Prefetcher | None = None
        self._overflows: OverflowReporter | None = None
        self._negligible_steps: NegligibleSteps | None = None
        # The module has no parameters, so this empty buffer records the device and the dtype that `.to()` asks for.
        self.register_buffer("_placement", torch.empty(0), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle reads and trains the same table. It has no gathered gradients, and no prefetches."""
        made_on_demand = dict.fromkeys(["_group", "_prefetcher", "_overflows", "_negligible_steps"])
        state = super().__getstate__() | made_on_demand | {"_pushes": []}
        if self._process_group is not None:  # torch cannot pickle a group
            state |= {"_process_group": None, "_lost_group": True}
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy keeps the process group."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)
        duplicate.__setstate__(state | {"_process_group": self._process_group, "_lost_group": self._lost_group})
        return duplicate

    def extra_repr(self) -> str:
        return f"table={self.table}, embedding_dim={self.embedding_dim}"

    def prefetch(self, ids: Tensor) -> None:
        """Start pulling the rows for a later forward of the same ids. They may lack any step taken meanwhile."""
        self._own_prefetcher().begin(as_keys(ids).reshape(-1).copy(), self._pull)

    def step(self, scale: float | GradScaler = 1.0) -> None:
        """Push the gradients gathered since the last step, times `scale`, as one update per key.

        A gradient that is NaN or Inf drops the step, and raises InputError. With a GradScaler for `scale`, the step is
        like the scaler's own: it unscales the gradients, drops them quietly if they have overflowed, and must come
        before `scaler.update()`.

        Under torch.distributed every rank must call it, and the gradients are averaged over the ranks.
        """
        factor = gradient_factor(scale)
        group = self._ranks()
        device = self._pushes[0].grads.device if self._pushes else self.get_buffer("_placement").device
        keys, grads, shows = self._take_gradients(factor, group)
        is_finite, number = self._agree_on_step(group, is_finite=bool(np.isfinite(grads).all()))
        if isinstance(scale, GradScaler) and scale.is_enabled():
            self._overflows = self._overflows or OverflowReporter(device)
            self._overflows.report(scale, overflowed=not is_finite)
            if not is_finite:
                return
        if not is_finite:
            raise InputError("an embedding's gradient is NaN or Inf; the step was dropped and nothing was changed")
        try:
            if group.rank == 0:
                self._negligible_steps = self._negligible_steps or NegligibleSteps(self.client, self.table)
                self._negligible_steps.watch(keys, grads, shows)
            if number:
                self.client.push(keys, grads, shows, table=self.table, step=number)
            else:  # a subclass's `push` need not know `step`
                self.client.push(keys, grads, shows, table=self.table)
        finally:
            group.gather_integers([0])  # a barrier: no rank pulls before all have pushed

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gathered gradients. A parent module's `zero_grad` does not reach them; `step` does this itself."""
        self._pushes = []

    def _take_gradients(self, factor: float, group: Group) -> tuple[Keys, NDArray[np.float32], NDArray[np.int64]]:
        """Return the keys that this rank is to push, with their gradients and shows. Keys may repeat."""
        nothing = _Push(np.empty(0, np.uint64), torch.empty(0, self.embedding_dim), np.empty(0, np.int64))
        pushes = [nothing, *self._pushes]  # concatenating needs at least one
        keys = np.concatenate([push.keys for push in pushes])
        grads = torch.cat([push.grads.cpu() for push in pushes]).numpy()
        shows = np.concatenate([push.shows for push in pushes])
        self.zero_grad()
        if factor != 1:
            with np.errstate(over="ignore", invalid="ignore"):  # `step` looks for what is not finite
                grads *= factor
        if group.size > 1:
            # All ranks' gradients for a key go to one rank, so that the key gets one update.
            order, send_sizes = group_by(shard_of(keys, group.size), group.size)
            receive_sizes = group.transpose(send_sizes)
            keys = group.exchange_array(keys[order], receive_sizes, send_sizes)
            grads = group.exchange_array((grads / group.size)[order], receive_sizes, send_sizes)
            shows = group.exchange_array(shows[order], receive_sizes, send_sizes)
        return keys, grads, shows

    def _agree_on_step(self, group: Group, is_finite: bool) -> tuple[bool, int]:
        """Return whether all ranks' gradients are finite, and the number that makes their pushes one step.

        That is 0 where none is needed: for one rank, and for a table that counts no steps.
        """
        if group.size == 1:
            return is_finite, 0
        number = _UNREACHABLE
        try:
            if group.rank == 0:  # now, as no rank can have pushed yet
                steps = counted_steps(self.client, self.table)
                number = 0 if steps is None else steps + 1
        finally:
            finite_by_rank, numbers = zip(*group.gather_integers([int(is_finite), number]), strict=True)
        if numbers[0] == _UNREACHABLE:
            raise ServiceError("the first rank cannot reach the servers; the step was dropped and nothing was changed")
        return all(finite_by_rank), numbers[0]

    def _ranks(self) -> Group:
        """The ranks that step together. torch.distributed may have been set up after this module was made."""
        if self._group is None and dist.is_available() and dist.is_initialized():
            if self._lost_group:
                raise InputError("a pickle cannot hold this module's process_group. Make the module anew to train it.")
            process_group = self._process_group or dist.group.WORLD
            if "gloo" not in dist.get_backend(process_group):  # keys and gradients travel in host memory
                ranks = dist.get_process_group_ranks(process_group)
                process_group = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
            self._group = Group(process_group)
        return self._group or Group()

    def _pull(self, keys: Keys) -> _PulledRows:
        index = KeyIndex(len(keys))
        inverse = index.insert(keys)
        return _PulledRows(index.keys, inverse, self.client.pull(index.keys, self.table))

    def _own_prefetcher(self) -> _Prefetcher:
        if self._prefetcher is None or self._prefetcher.process != os.getpid():
            self._prefetcher = _Prefetcher()
        return self._prefetcher

    def _lookup(self, ids: Tensor) -> _BatchTable:
        keys = as_keys(ids).reshape(-1)
        rows = self._own_prefetcher().take(keys) or self._pull(keys)
        is_trained = np.full(len(rows.keys), True)
        if self.padding_idx is not None:
            is_trained = rows.keys != as_keys(self.padding_idx)
        rows.weights[~is_trained] = 0
        placement = self.get_buffer("_placement")
        weights = torch.from_numpy(rows.weights).to(placement.device if ids.is_cpu else ids.device)
        if torch.is_grad_enabled():
            self._keep_gradients(weights, rows, is_trained)
        return _BatchTable(
            weights=weights.to(placement.dtype),
            indices=torch.from_numpy(rows.inverse).to(weights.device, torch.int64).view(ids.shape),
            padding_idx=None if is_trained.all() else int(is_trained.argmin()),
        )

    def _keep_gradients(self, weights: Tensor, rows: _PulledRows, is_trained: NDArray[np.bool_]) -> None:
        """Make every backward through `weights` leave a push. Each occurrence of an id counts as one show."""
        shows = np.bincount(rows.inverse, minlength=len(rows.keys))[is_trained]

        def keep(grad: Tensor) -> None:
            grads = grad.detach()[torch.from_numpy(is_trained)]
            self._pushes.append(_Push(rows.keys[is_trained], grads, shows.copy()))
            shows[:] = 0  # a second backward through the same forward adds gradients, but no shows

        weights.requires_grad_().register_hook(keep)


class Embedding(_RemoteEmbedding):
    """Like `torch.nn.Embedding`. Call `step()` beside your optimizer's."""

    def __init__(
        self, client: Client, table: int = 0, *, padding_idx: int | None = None, process_group: Any = None
    ) -> None:
        super().__init__(client, table, padding_idx, process_group)

    def forward(self, input: Tensor) -> Tensor:
        table = self._lookup(input)
        return nn.functional.embedding(table.indices, table.weights, table.padding_idx)


class EmbeddingBag(_RemoteEmbedding):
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
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        table = self._lookup(input)
        return nn.functional.embedding_bag(
            table.indices,
            table.weights,
            offsets=None if offsets is None else offsets.to(table.indices),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=table.padding_idx,
        )
