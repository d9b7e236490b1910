"""A local server for the length of a `with` block."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from psgpu.config.paddle.descriptor import plain_descriptor, read_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.config.table_config import RULES
from psgpu.errors import InputError, nearest, warn
from psgpu.process.children import Children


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

    `width` stands in for a descriptor: one table of plain vectors, without bounds. `options` are those of
    `psgpu-serve`. Without `listen`, only this user can reach the server.
    """
    if width is not None and fleet_desc is not None:
        raise InputError("give a descriptor or a width, not both")
    if width is None and (rule, rate, initial_range) != ("adagrad", None, 0.01):
        raise InputError("rule, rate and initial_range have no effect without width")
    if rule not in RULES:
        raise InputError(f'"{rule}" is not a rule.{nearest(rule, RULES)} Known: {", ".join(RULES)}.')
    descriptor = read_descriptor(os.fspath(fleet_desc)) if fleet_desc else None
    if width is not None:
        descriptor = plain_descriptor(width, rule, rate, vector=True, spread=initial_range)
    warn(descriptor.warning if descriptor else None)
    with Children(300) as children:
        config = ServerConfig(listen=options.pop("listen", f"unix:{children.directory}/server"), **options)
        server = children.start("the server", "psgpu.job.own_server", {"OPENBLAS_NUM_THREADS": "1"})
        server.send((config, descriptor))
        yield children.one_from_each([server])[0]
