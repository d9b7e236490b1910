"""The tokens and TLS files that both ends of a connection read."""

import os
import ssl
from typing import NamedTuple

from psgpu.errors import InputError
from psgpu.system.decoding import decoded
from psgpu.system.storage import reading

FilePath = str | os.PathLike[str]

TOKEN_HEADER = "authorization"
_MOST_FILE_BYTES = 1 << 20


def find_token(file: FilePath | None, variable: str) -> str | None:
    """Return the token in the file or, without one, in the environment variable. None if there is neither."""
    if file is not None:
        return check_token(decoded(_read(file)).strip(), source=str(file))
    if variable in os.environ:
        return check_token(os.environ[variable].strip(), source=f"${variable}")
    return None


def check_token(token: str, source: str) -> str:
    """Return the token, or raise if a header cannot carry it."""
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{source}: a token is one line of printable ASCII, and not empty")
    return token


def bearer(token: str) -> str:
    """The value of TOKEN_HEADER that presents a token."""
    return f"Bearer {token}"


class TlsFiles(NamedTuple):
    """The contents of PEM files, and None for one that was not given."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


def read_tls_files(*, ca: FilePath | None, cert: FilePath | None, key: FilePath | None) -> TlsFiles:
    """Read the files, and check them with Python's ssl, as gRPC would report a bad one only as a failed connection."""
    files = TlsFiles(
        ca=None if ca is None else _read(ca),
        cert=None if cert is None else _read(cert),
        key=None if key is None else _read(key),
    )
    if (cert is None) != (key is None):
        raise InputError("a TLS certificate and its key must be given together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if ca:
        try:
            context.load_verify_locations(ca)
        except ssl.SSLError:
            raise InputError(f"{ca}: not a PEM certificate") from None
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")  # without a password, OpenSSL would prompt for one
        except ssl.SSLError:
            raise InputError(f"{cert} and {key}: not a PEM certificate with its unencrypted key") from None
    return files


def _read(path: FilePath) -> bytes:
    with reading(path), open(path, "rb") as file:
        return file.read(_MOST_FILE_BYTES)
