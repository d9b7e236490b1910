"""Who may call a server: its TLS settings and its tokens."""

import hmac
from collections.abc import Iterable

import grpc

from psgpu.config.server_options import ServerConfig, is_loopback
from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.rpc.access import TOKEN_HEADER, bearer, find_token, read_tls_files


class Gate:
    """Checks the token of each call. `tls` is what the port needs, or None for a port without TLS."""

    def __init__(self, config: ServerConfig, token: str | None, private: bool) -> None:
        """Raise if the options would open an unprotected port to other machines.

        A job's `private` server accepts that job's `token` alone, whatever the environment holds.
        """
        if private:
            self._read_token = None
            self._write_token = token
        else:
            self._read_token = find_token(config.read_token_file, "PSGPU_READ_TOKEN")
            self._write_token = find_token(config.write_token_file, "PSGPU_WRITE_TOKEN")
        if self._read_token and self._read_token == self._write_token:
            raise InputError("the read token and the write token are the same, so a reader could write")
        self.has_tokens = bool(self._read_token or self._write_token)
        self.tls = _tls_credentials(config)
        if not config.insecure:
            self._check_addresses(config)

    def check(self, method: str, metadata: Iterable[tuple[str, str]]) -> None:
        """Raise unless the call's headers hold a token that allows the method."""
        header = next((value for name, value in metadata if name == TOKEN_HEADER), None)
        if header is None:
            raise wire.Unauthenticated("a token is required: set PSGPU_TOKEN, or give a token file")
        is_reader = _presents(header, self._read_token)
        is_writer = _presents(header, self._write_token)
        if not (is_reader or is_writer):
            raise wire.Unauthenticated("the token is wrong")
        if not is_writer and method not in wire.READS:
            raise wire.Forbidden(f"{method} needs the write token, and this is the read token")

    def _check_addresses(self, config: ServerConfig) -> None:
        authenticates = self.has_tokens or bool(config.tls_client_ca)
        protected = self.tls is not None and authenticates
        if not protected and not is_loopback(config.listen):
            raise InputError(
                f"--listen {config.listen} is beyond loopback. That needs TLS (--tls-cert, --tls-key) "
                "with a token or --tls-client-ca, or else --insecure."
            )
        if config.metrics_listen and not is_loopback(config.metrics_listen):
            raise InputError("--metrics-listen is plain HTTP; beyond loopback it needs --insecure")


def _tls_credentials(config: ServerConfig) -> grpc.ServerCredentials | None:
    if not config.tls_cert:
        return None
    files = read_tls_files(ca=config.tls_client_ca, cert=config.tls_cert, key=config.tls_key)
    return grpc.ssl_server_credentials(
        [(files.key, files.cert)], root_certificates=files.ca, require_client_auth=files.ca is not None
    )


def _presents(header: str, token: str | None) -> bool:
    """Compare in constant time, so that the time of a refusal tells nothing of the token."""
    if not token:
        return False
    return hmac.compare_digest(header.encode(), bearer(token).encode())
