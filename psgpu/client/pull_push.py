"""Pulling weights and pushing gradients."""

import sys
import uuid
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgpu.client.connection import Keys, Part, Shards
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.access import Credentials, FilePath, find_token

Floats = NDArray[np.float32]


class Client:
    """A connection to every shard of a service, given in shard order. Safe to share between threads."""

    def __init__(
        self,
        servers: str | Sequence[str],
        *,
        timeout: float = 60.0,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
    ) -> None:
        """A message is retried for `timeout` seconds while its server is away. The token defaults to $PSGPU_TOKEN."""
        credentials = Credentials(token or find_token(token_file, "PSGPU_TOKEN"), tls_ca, tls_cert, tls_key)
        self._shards = Shards(servers, timeout, credentials, retry=True)
        self._idle: list[tuple[str, int]] = []  # senders without a push in flight, with their last sequence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._shards.close()

    def width(self, table: int = 0) -> int:
        """Weights per key."""
        return self._shards.table(table).width

    @overload
    def pull(
        self, keys: ArrayLike, table: int = 0, counts: bool = False, *, found: Literal[False] = False
    ) -> Floats: ...

    @overload
    def pull(
        self, keys: ArrayLike, table: int = 0, counts: bool = False, *, found: Literal[True]
    ) -> tuple[Floats, NDArray[np.bool_]]: ...

    def pull(self, keys: ArrayLike, table: int = 0, counts: bool = False, *, found: bool = False) -> Any:
        """Weights [*keys.shape, width]: embed_w, then embedx. `counts` puts show and click in front.

        A key that was never pushed gives its initial values, and no row is created. With `found`, the
        result is a pair, whose second part says which keys are stored.
        """
        shaped = as_keys(keys)
        flat, width = shaped.reshape(-1), self.width(table) + 2 * bool(counts)
        values, stored = np.empty((len(flat), width), np.float32), np.empty(len(flat), bool)

        def send(part: Part) -> None:
            request = pb.PullRequest(table=table, keys=part.of(flat).tobytes(), counts=counts, found=found)
            reply = part.connection.call("Pull", request)
            values[part.places] = np.frombuffer(reply.values, np.float32).reshape(-1, width)
            if found:
                stored[part.places] = np.frombuffer(reply.found, bool)

        self._shards.for_each_part(flat, width, send)
        weights = values.reshape(*shaped.shape, width)
        return (weights, stored.reshape(shaped.shape)) if found else weights

    def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        show: ArrayLike | None = None,
        click: ArrayLike | None = None,
        slot: ArrayLike | None = None,
        table: int = 0,
    ) -> None:
        """One merged update per key. `grads` is shaped like a pull; the others like `keys`, or are scalars.

        `show` is 1 and `click` 0 unless given. Without `slot`, a row keeps its slot.
        """
        shaped, width = as_keys(keys), self.width(table)
        gradients = _floats("grads", grads)
        if gradients.shape != (*shaped.shape, width) and (shaped.size or gradients.size):
            raise InputError(f"grads has shape {gradients.shape}; these keys need {(*shaped.shape, width)}")
        flat, gradients = shaped.reshape(-1), np.ascontiguousarray(gradients).reshape(-1, width)
        counts = np.empty((len(flat), 3), np.float32)
        for column, (name, given, default) in enumerate([("show", show, 1), ("click", click, 0), ("slot", slot, -1)]):
            values = _floats(name, default if given is None else given)
            if values.shape not in ((), shaped.shape):
                raise InputError(f"{name} has shape {values.shape}; these keys need {shaped.shape} or one number")
            counts[:, column] = values.reshape(-1)

        if len(flat) > wire.keys_per_message(width + 3) or len(self._shards.connections) > 1:
            from psgpu.table.pushes import merge_pushes

            # With several messages, a key's duplicates must meet here, and a fault must stop them all.
            wire.check_push(flat, counts, gradients)
            flat, counts, gradients = merge_pushes(flat, counts, gradients)

        def send(part: Part) -> None:
            shows, clicks, slots = (column.tobytes() for column in part.of(counts).T)
            request = pb.PushRequest(table=table, show=shows, click=clicks, slot=slots)
            request.keys, request.grads = part.of(flat).tobytes(), part.of(gradients).tobytes()
            try:
                sender, sequence = self._idle.pop()
            except IndexError:
                sender, sequence = uuid.uuid4().hex, 0
            request.sender, request.sequence = sender, sequence + 1
            try:
                part.connection.call("Push", request)
            finally:
                self._idle.append((sender, sequence + 1))

        self._shards.for_each_part(flat, width + 3, send)


def _to_numpy(values: Any) -> Any:
    torch = sys.modules.get("torch")
    return values.detach().cpu() if torch and isinstance(values, torch.Tensor) else values


def as_keys(keys: ArrayLike) -> Keys:
    """Integers as uint64. A negative one is an int64 bit pattern. Nothing passes through a float."""
    if not hasattr(keys, "dtype"):
        boxed = np.array(keys, dtype=object)
        for key in boxed.flat:
            if isinstance(key, bool) or not isinstance(key, (int, np.integer)) or not -(2**63) <= int(key) < 2**64:
                raise InputError(f"keys must be 64-bit integers, and {key!r} is not")
        return np.array([int(key) % 2**64 for key in boxed.flat], np.uint64).reshape(boxed.shape)
    array = np.asarray(_to_numpy(keys))
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(f"keys must be integers, not {array.dtype}")
    return array.astype(np.uint64, order="C", copy=False)


def _floats(name: str, values: ArrayLike) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(_to_numpy(values), np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
