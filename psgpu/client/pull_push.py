"""Pulling weights and pushing gradients."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psgpu.client.credentials import Credentials
from psgpu.client.fork_guard import without_forks
from psgpu.client.shards import Keys, Part, Shards
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.access import FilePath

Floats = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """A client's arguments, which are all that a copy of it needs."""

    servers: str | tuple[str, ...]
    timeout: float
    token: str | None = field(repr=False)
    token_file: str | None
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None

    def credentials(self) -> Credentials:
        return Credentials.find(
            token=self.token,
            token_file=self.token_file,
            tls_ca=self.tls_ca,
            tls_cert=self.tls_cert,
            tls_key=self.tls_key,
        )


class Client:
    """A connection to every shard of a service, given in shard order.

    Threads may share it, and forked children may go on using it. A pickle or a copy has the arguments and no
    connection. So it has a `token` that was given as such, but none from a file or the environment.
    """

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
        self._settings = _Settings(
            servers=servers if isinstance(servers, str) else tuple(servers),
            timeout=timeout,
            token=token,
            token_file=_absolute(token_file),
            tls_ca=_absolute(tls_ca),
            tls_cert=_absolute(tls_cert),
            tls_key=_absolute(tls_key),
        )
        self._is_closed = False
        self._connected: Shards | None = self._connect(self._settings.credentials(), were_reached=False)

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self._settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._settings = _Settings(**state)
        self._is_closed = False
        self._connected = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._connected:
            self._connected.close()

    def width(self, table: int = 0) -> int:
        """The number of weights that each key has."""
        shards = self._connected or self._shards  # those of a parent, or closed ones, know it too
        return shards.table(table).width

    def steps(self, table: int = 0) -> int:
        """The number of steps that a table under the rule torch_sparse_adam has taken. The other rules give 0."""
        return counted_steps(self, table) or 0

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
        *,
        step: int | None = None,
    ) -> None:
        """Apply one merged update per key. `grads` is shaped like a pull; the others like `keys`, or are scalars.

        `show` is 1 and `click` 0 unless given. Without `slot`, a row keeps its slot. A push is the table's
        next step. Processes that each push a part of one step give its number as `step`: one more than `steps()`.
        """
        if step is not None and not (isinstance(step, (int, np.integer)) and 1 <= step < 2**64):
            raise InputError(f"step is {step!r}; it must be a whole number from 1")
        shaped = as_keys(keys)
        width = self.width(table)
        gradients = _gradients(grads, shaped, width)
        counts = _counts({"show": show, "click": click, "slot": slot}, shaped)
        flat = shaped.reshape(-1)
        words = width + counts.shape[1]

        several_messages = len(flat) > wire.keys_per_message(words) or len(self._shards.connections) > 1
        if several_messages:
            # A server sees one message at a time. So a key's duplicates must meet here, and a fault must stop them all.
            wire.check_push(flat, counts, gradients)
            with without_forks():
                from psgpu.table.pushes import merge_pushes  # it loads numba

                flat, counts, gradients = merge_pushes(flat, counts, gradients)
            if step is None:  # nor can a server tell which messages make a step, or what steps have passed it by
                step = (counted_steps(self, table) or 0) + 1

        def send(part: Part) -> None:
            shows, clicks, slots = part.of(counts).T
            request = pb.PushRequest(table=table, show=shows.tobytes(), click=clicks.tobytes(), slot=slots.tobytes())
            request.step = int(step or 0)
            request.keys = part.of(flat).tobytes()
            request.grads = part.of(gradients).tobytes()
            part.connection.call("Push", request)

        self._shards.for_each_part(flat, words, send)

    @property
    def _shards(self) -> Shards:
        """A copy connects at its first use, and so does a client in a forked child."""
        if self._is_closed:
            raise InputError("the client has been closed")
        if self._connected is None:
            self._connected = self._connect(self._settings.credentials(), were_reached=False)
        elif self._connected.connections[0].is_inherited:
            self._connected = self._connect(self._connected.credentials, were_reached=True)
        return self._connected

    def _connect(self, credentials: Credentials, were_reached: bool) -> Shards:
        settings = self._settings
        return Shards(settings.servers, settings.timeout, credentials, tolerates_loss=True, were_reached=were_reached)


def counted_steps(client: Client, table: int) -> int | None:
    """None if the table's rule counts none. psgpu itself calls this, as a subclass may have a `steps` of its own."""
    shards = client._shards
    if not shards.table(table).HasField("steps"):
        return None
    return highest_step(shards.describe(), table)


def highest_step(descriptions: Sequence[pb.DescribeReply], table: int) -> int:
    """A table's count of steps. A shard knows only of the steps that had one of its keys."""
    return max(own.steps for reply in descriptions for own in reply.tables if own.id == table)


def table_config(client: Client, table: int) -> TableConfig:
    """The settings of one of the client's tables, as its servers last described them."""
    return next(config for config in client._shards.descriptor().tables if config.id == table)


def _absolute(path: FilePath | None) -> str | None:
    """A copy or a forked child reads the file again, when the working directory may be another."""
    return os.path.abspath(path) if path else None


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
