"""Starting a server as a child process: for a job, or for the length of a `with psgpu.serve()` block."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from psgpu.config.paddle.descriptor import Descriptor, plain_descriptor, read_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.config.table_config import RULES
from psgpu.errors import InputError, nearest, warn
from psgpu.job import programs
from psgpu.process.children import Child, Children

_SILENCE_SECONDS = 300  # after which `serve` gives up on a server that is starting


@dataclass(frozen=True)
class Serve:
    """The one message that a server gets."""

    config: ServerConfig
    descriptor: Descriptor | None  # None takes that of the checkpoint or directory that the config names
    token: str | None = None  # given by a job, whose server is then for its workers alone


@dataclass(frozen=True)
class Listening:
    """A server's answer to Serve."""

    address: str


def start_server(children: Children, name: str) -> Child:
    """The process begins with its imports, and then waits for `Serve`."""
    return children.start(name, programs.SERVER, {"OPENBLAS_NUM_THREADS": "1"})


@contextlib.contextmanager
def serve(
    fleet_desc: str | os.PathLike[str] | None = None,
    *,
    width: int | None = None,
    rule: str = "adagrad",
    rate: float | None = None,
    initial_range: float = 0.01,
    **options: Any,
) -> Iterator[str]:
    """Start a server process and give its address. It ends with the block, or with this process.

    `width` stands in for a descriptor: one table of plain vectors, without bounds. The rules
    "torch_adagrad" and "torch_sparse_adam" step as `torch.optim`'s do; the default, Paddle's adagrad, expects a summed
    loss. `options` are those of `psgpu-serve`. Without `listen`, only this user can reach the server.
    """
    if width is not None and fleet_desc is not None:
        raise InputError("give a descriptor or a width, not both")
    if width is None and (rule, rate, initial_range) != ("adagrad", None, 0.01):
        raise InputError("rule, rate and initial_range have no effect without width")
    if rule not in RULES:
        raise InputError(f'"{rule}" is not a rule.{nearest(rule, RULES)} Known: {", ".join(RULES)}.')
    descriptor = None
    if fleet_desc:
        descriptor = read_descriptor(os.fspath(fleet_desc))
        warn(descriptor.warning)
    elif width is not None:
        descriptor = plain_descriptor(width, rule, rate, vector=True, spread=initial_range)

    with Children(_SILENCE_SECONDS) as children:
        options.setdefault("listen", f"unix:{children.directory}/server")
        config = ServerConfig(**options)
        server = start_server(children, "the server")
        server.send(Serve(config, descriptor))
        (listening,) = children.one_from_each([server], Listening)
        yield listening.address
