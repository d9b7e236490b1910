"""The clients of remote stores."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from psgpu.errors import InputError
from psgpu.system.storage.outages import Retries, is_outage, silence_seconds

Result = TypeVar("Result")

# S3's client takes these from a URI only, so one that has them cannot be made again with other settings.
_ONLY_IN_URI = re.compile(r"[?&](smart_defaults|tls_ca_dir_path|tls_verify_certificates)=")

# Or else S3's client prints "[FATAL]" to standard output when the making of a directory fails, even if only once.
os.environ.setdefault("ARROW_S3_LOG_LEVEL", "off")


class Store:
    """A bucket or a host, with the options of one URI."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._retries = Retries()
        self._connection: tuple[Any, str] | None = None
        self._tuned: dict[tuple[int, float], Any] = {}

    @property
    def type_name(self) -> str:
        """pyarrow's, such as "s3"."""
        system, _ = self._connected()
        return str(system.type_name)

    def path_of(self, key: str) -> str:
        """The path that the file system knows an object by. The empty key is the root's."""
        _, root = self._connected()
        return f"{root.rstrip('/')}/{key}" if key else root or "/"

    def system(self, own_retries: int = 0) -> Any:
        """pyarrow's file system. S3's repeats a request `own_retries` times, with pauses that double from 50 ms."""
        import pyarrow.fs

        system, _ = self._connected()
        if self.type_name != "s3" or _ONLY_IN_URI.search(self._uri):
            return system
        silence = silence_seconds(attempts=own_retries + 1)
        if (own_retries, silence) not in self._tuned:
            _, (options,) = system.__reduce__()  # the only way to the options that pyarrow read from the URI
            options |= {
                "retry_strategy": pyarrow.fs.AwsDefaultS3RetryStrategy(own_retries),
                "connect_timeout": silence,
                "request_timeout": silence,
                "allow_delayed_open": True,  # a small file is then one request
            }
            self._tuned[own_retries, silence] = pyarrow.fs.S3FileSystem(**options)
        return self._tuned[own_retries, silence]

    def patiently(self, subject: object, attempt: Callable[[], Result]) -> Result:
        """As `Retries.run`. `attempt` must be safe to repeat."""
        import pyarrow

        try:
            return self._retries.run(subject, attempt)
        except pyarrow.ArrowInvalid as error:  # a name that the store cannot have
            raise OSError(str(error)) from None

    def _connected(self) -> tuple[Any, str]:
        """The file system as the URI describes it, and the root's path in it. S3 may be asked for the region."""
        if self._connection is None:
            self._connection = self._retries.run(self._uri, self._connect)
        return self._connection

    def _connect(self) -> tuple[Any, str]:
        import pyarrow.fs

        try:
            system, root = pyarrow.fs.FileSystem.from_uri(self._uri)
        except (ValueError, NotImplementedError, ImportError, OSError) as error:
            if isinstance(error, OSError) and is_outage(error):
                raise
            raise InputError(f"{self._uri}: {error}") from None
        return system, root


@functools.cache
def store_at(uri: str) -> Store:
    return Store(uri)
