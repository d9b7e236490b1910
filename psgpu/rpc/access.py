"""TLS and tokens, at both ends."""

import hmac
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from psgpu.config.server_options import ServerConfig, is_loopback
from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.system.storage import reading

FilePath = str | os.PathLike[str]


def find_token(file: FilePath | None, variable: str) -> str | None:
    if file is None and variable not in os.environ:
        return None
    token = (os.environ[variable] if file is None else _read(file).decode("utf-8-sig", "replace")).strip()
    return _checked(token, str(file or f"${variable}"))


def _checked(token: str, source: str) -> str:
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{source}: a token is one line of printable ASCII, and not empty")
    return token


def _read(path: FilePath) -> bytes:
    with reading(path), open(path, "rb") as file:
        return file.read(1 << 20)


def _pem(ca: FilePath | None, cert: FilePath | None, key: FilePath | None) -> list[bytes | None]:
    """The files' contents. gRPC would report a bad one only as a failed connection."""
    contents = [None if path is None else _read(path) for path in (ca, cert, key)]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if (cert is None) != (key is None):
        raise InputError("a TLS certificate and its key must be given together")
    try:
        place = f"{ca}: not a PEM certificate"
        if ca:
            context.load_verify_locations(ca)
        place = f"{cert} and {key}: not a PEM certificate with its unencrypted key"
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(place) from None
    return contents


@dataclass(frozen=True)
class Credentials:
    """What a client presents."""

    token: str | None = field(default=None, repr=False)
    tls_ca: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    @classmethod
    def of(cls, options: Any) -> "Credentials":
        return cls(find_token(options.token_file, "PSGPU_TOKEN"), options.tls_ca, options.tls_cert, options.tls_key)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        return None if self.token is None else (("authorization", f"Bearer {_checked(self.token, 'token')}"),)

    def channel(self, address: str, options: list[tuple[str, Any]]) -> Any:
        if not (self.tls_ca or self.tls_cert or self.tls_key):
            return grpc.insecure_channel(address, options)
        ca, cert, key = _pem(self.tls_ca, self.tls_cert, self.tls_key)
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), options)


class Gate:
    """Who may call a server. `token` is that of a server that a job starts for itself."""

    def __init__(self, config: ServerConfig, token: str | None, private: bool) -> None:
        self._read = None if private else find_token(config.read_token_file, "PSGPU_READ_TOKEN")
        self._write = token if private else find_token(config.write_token_file, "PSGPU_WRITE_TOKEN")
        self.has_tokens, self.tls = bool(self._read or self._write), None
        if self._read and self._read == self._write:
            raise InputError("the read token and the write token are the same, so a reader could write")
        if config.tls_cert:
            ca, cert, key = _pem(config.tls_client_ca, config.tls_cert, config.tls_key)
            self.tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)
        guarded = self.tls and (self.has_tokens or config.tls_client_ca)
        if not (config.insecure or guarded or is_loopback(config.listen)):
            raise InputError(
                f"--listen {config.listen} is beyond loopback. That needs TLS (--tls-cert, --tls-key) "
                "with a token or --tls-client-ca, or else --insecure."
            )
        if config.metrics_listen and not (config.insecure or is_loopback(config.metrics_listen)):
            raise InputError("--metrics-listen is plain HTTP; beyond loopback it needs --insecure")

    def check(self, method: str, metadata: Iterable[tuple[str, str]]) -> None:
        given = next((value for name, value in metadata if name == "authorization"), None)
        if given is None:
            raise wire.Unauthenticated("a token is required: set PSGPU_TOKEN, or give a token file")
        reads, writes = (
            bool(token) and hmac.compare_digest(given.encode(), f"Bearer {token}".encode())
            for token in (self._read, self._write)
        )
        if not (reads or writes):
            raise wire.Unauthenticated("the token is wrong")
        if not writes and method not in wire.READS:
            raise wire.Forbidden(f"{method} needs the write token, and this is the read token")
