"""Who may call a server: its TLS settings and its tokens."""

import hmac
from collections.abc import Iterable, Mapping
from typing import Literal

import grpc

from psgpu.config.server_options import Access, is_loopback
from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.rpc.access import TOKEN_HEADER, TlsFiles, bearer, find_token, read_tls_files


class Gate:
    """Checks the token of each call. `tls` is what a gRPC port needs, or None for a port without TLS."""

    def __init__(self, config: Access, token: str | None = None, private: bool = False) -> None:
        """A job's `private` server accepts that job's `token` alone, whatever the environment holds."""
        self._config = config
        if private:
            self._read_token = None
            self._write_token = token
        else:
            self._read_token = find_token(config.read_token_file, "PSGPU_READ_TOKEN")
            self._write_token = find_token(config.write_token_file, "PSGPU_WRITE_TOKEN")
        if self._read_token and self._read_token == self._write_token:
            raise InputError("the read token and the write token are the same, so a reader could write")
        self._has_tokens = bool(self._read_token or self._write_token)
        self.tls_files = None
        self.tls = None
        if config.tls_cert:
            self.tls_files = read_tls_files(ca=config.tls_client_ca, cert=config.tls_cert, key=config.tls_key)
            self.tls = _grpc_credentials(self.tls_files)

    def check_addresses(self, ports: Mapping[str, str | None], metrics: str | None) -> None:
        """Raise if one of these ports, which are named by their flags, would be open to other machines unprotected."""
        if self._config.insecure:
            return
        authenticates = self._has_tokens or bool(self._config.tls_client_ca)
        protected = self.tls is not None and authenticates
        for flag, address in ports.items():
            if address and not protected and not is_loopback(address):
                raise InputError(
                    f"{flag} {address} is beyond loopback. That needs TLS (--tls-cert, --tls-key) "
                    "with a token or --tls-client-ca, or else --insecure."
                )
        if metrics and not is_loopback(metrics):
            raise InputError("--metrics-listen is plain HTTP; beyond loopback it needs --insecure")

    def admit(self, headers: Iterable[tuple[str, str]]) -> Literal["reader", "writer"]:
        """Return what the token in a call's headers allows, or raise if it allows nothing. Names are in lower case."""
        if not self._has_tokens:
            return "writer"
        header = next((value for name, value in headers if name == TOKEN_HEADER), None)
        if header is None:
            raise wire.Unauthenticated(
                'a token is required, in the header "authorization: Bearer TOKEN". '
                "For psgpu's own clients set PSGPU_TOKEN, or give a token file"
            )
        is_reader = _presents(header, self._read_token)
        is_writer = _presents(header, self._write_token)
        if not (is_reader or is_writer):
            raise wire.Unauthenticated("the token is wrong")
        return "writer" if is_writer else "reader"


def _grpc_credentials(files: TlsFiles) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials(
        [(files.key, files.cert)], root_certificates=files.ca, require_client_auth=files.ca is not None
    )


def _presents(header: str, token: str | None) -> bool:
    """Compare in constant time, so that the time of a refusal tells nothing of the token."""
    if not token:
        return False
    return hmac.compare_digest(header.encode(errors="replace"), bearer(token).encode())
