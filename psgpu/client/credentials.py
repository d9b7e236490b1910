"""The token and the TLS files that a client connects with."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import grpc

from psgpu.rpc.access import TOKEN_HEADER, FilePath, TlsFiles, bearer, check_token, find_token, read_tls_files


@dataclass(frozen=True)
class Credentials:
    """What a client presents."""

    token: str | None = field(default=None, repr=False)
    tls_ca: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    @classmethod
    def find(
        cls,
        *,
        token: str | None = None,
        token_file: FilePath | None,
        tls_ca: FilePath | None,
        tls_cert: FilePath | None,
        tls_key: FilePath | None,
    ) -> "Credentials":
        """Take the token that is given, or else the one in `token_file`, or else $PSGPU_TOKEN."""
        token = token or find_token(token_file, "PSGPU_TOKEN")
        return cls(token=token, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)

    @classmethod
    def of(cls, options: Any) -> "Credentials":
        """Like `find`, from a command's options of the same names."""
        return cls.find(
            token_file=options.token_file, tls_ca=options.tls_ca, tls_cert=options.tls_cert, tls_key=options.tls_key
        )

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        """The headers to send with every call."""
        if self.token is None:
            return None
        header = (TOKEN_HEADER, bearer(check_token(self.token, source="token")))
        return (header,)

    def channel(self, address: str, options: list[tuple[str, Any]]) -> grpc.Channel:
        """Open a channel, which uses TLS if any TLS file is given. Only the first call reads and checks those."""
        if not (self.tls_ca or self.tls_cert or self.tls_key):
            return grpc.insecure_channel(address, options)
        files = self._tls_files
        tls = grpc.ssl_channel_credentials(
            root_certificates=files.ca, private_key=files.key, certificate_chain=files.cert
        )
        return grpc.secure_channel(address, tls, options)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the files' paths, and never the private key."""
        return asdict(self)

    @cached_property
    def _tls_files(self) -> TlsFiles:
        return read_tls_files(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key)
