"""Pulling weights and pushing gradients."""

import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgpu.client.connection import Connection, Keys, Part, Shards
from psgpu.client.credentials import Credentials
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.access import FilePath

Floats = NDArray[np.float32]


@dataclass
class _Sender:
    """A name under which pushes are numbered, so that a server applies a repeated one only once.

    It has at most one push in flight.
    """

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_sequence: int = 0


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
        credentials = Credentials.find(
            token=token, token_file=token_file, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key
        )
        self._shards = Shards(servers, timeout, credentials, retry=True)
        self._idle_senders: list[_Sender] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._shards.close()

    def width(self, table: int = 0) -> int:
        """The number of weights that each key has."""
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
        """Return weights [*keys.shape, width]: embed_w, then embedx. `counts` puts show and click in front.

        A key that was never pushed gives its initial values, and no row is created. With `found`, the
        result is a pair, whose second part says which keys are stored.
        """
        shaped = as_keys(keys)
        flat = shaped.reshape(-1)
        width = self.width(table)
        if counts:
            width += 2
        values = np.empty((len(flat), width), np.float32)
        stored = np.empty(len(flat), bool)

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
        """Apply one merged update per key. `grads` is shaped like a pull; the others like `keys`, or are scalars.

        `show` is 1 and `click` 0 unless given. Without `slot`, a row keeps its slot.
        """
        shaped = as_keys(keys)
        width = self.width(table)
        gradients = _gradients(grads, shaped, width)
        counts = _counts({"show": show, "click": click, "slot": slot}, shaped)
        flat = shaped.reshape(-1)
        words = width + counts.shape[1]

        several_messages = len(flat) > wire.keys_per_message(words) or len(self._shards.connections) > 1
        if several_messages:
            from psgpu.table.pushes import merge_pushes  # it loads numba

            # A server sees one message at a time. So a key's duplicates must meet here, and a fault must stop them all.
            wire.check_push(flat, counts, gradients)
            flat, counts, gradients = merge_pushes(flat, counts, gradients)

        def send(part: Part) -> None:
            shows, clicks, slots = part.of(counts).T
            request = pb.PushRequest(table=table, show=shows.tobytes(), click=clicks.tobytes(), slot=slots.tobytes())
            request.keys = part.of(flat).tobytes()
            request.grads = part.of(gradients).tobytes()
            self._send_push(part.connection, request)

        self._shards.for_each_part(flat, words, send)

    def _send_push(self, connection: Connection, request: pb.PushRequest) -> None:
        """Number the request under a sender that no other thread is using, and send it."""
        try:
            sender = self._idle_senders.pop()
        except IndexError:
            sender = _Sender()
        sender.last_sequence += 1
        request.sender = sender.name
        request.sequence = sender.last_sequence
        try:
            connection.call("Push", request)
        finally:
            self._idle_senders.append(sender)


def as_keys(keys: ArrayLike) -> Keys:
    """Convert integers to uint64, in the same shape and never through a float. A negative one is an int64's bits."""
    if not hasattr(keys, "dtype"):
        return _keys_of_objects(keys)
    array = np.asarray(_on_cpu(keys))
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(f"keys must be integers, not {array.dtype}")
    return array.astype(np.uint64, order="C", copy=False)


def _keys_of_objects(keys: ArrayLike) -> Keys:
    """Convert Python's integers one by one, as NumPy would make floats of a list with both -1 and 2**63."""
    objects = np.array(keys, dtype=object)
    for key in objects.flat:
        is_integer = isinstance(key, (int, np.integer)) and not isinstance(key, bool)
        if not is_integer or not -(2**63) <= int(key) < 2**64:
            raise InputError(f"keys must be 64-bit integers, and {key!r} is not")
    return np.array([int(key) % 2**64 for key in objects.flat], np.uint64).reshape(objects.shape)


def _gradients(grads: ArrayLike, keys: Keys, width: int) -> Floats:
    """Check the gradients' shape, and return them as [keys.size, width]."""
    gradients = _floats("grads", grads)
    needed = (*keys.shape, width)
    both_empty = keys.size == 0 and gradients.size == 0
    if gradients.shape != needed and not both_empty:
        raise InputError(f"grads has shape {gradients.shape}; these keys need {needed}")
    return np.ascontiguousarray(gradients).reshape(-1, width)


def _counts(given: dict[str, ArrayLike | None], keys: Keys) -> Floats:
    """Check the shapes of show, click and slot, and return them as [keys.size, 3]."""
    counts = np.empty((keys.size, len(wire.PUSH_DEFAULTS)), np.float32)
    for column, (name, default) in enumerate(wire.PUSH_DEFAULTS.items()):
        argument = given[name]
        values = _floats(name, default if argument is None else argument)
        if values.shape not in ((), keys.shape):
            raise InputError(f"{name} has shape {values.shape}; these keys need {keys.shape} or one number")
        counts[:, column] = values.reshape(-1)
    return counts


def _on_cpu(values: Any) -> Any:
    """Make a tensor readable for NumPy, and leave anything else alone. Without torch loaded, nothing is a tensor."""
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        return values.detach().cpu()
    return values


def _floats(name: str, values: ArrayLike) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):  # the resulting Inf is refused later, with its key
            return np.asarray(_on_cpu(values), np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
