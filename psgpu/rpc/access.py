"""The tokens and TLS files that both ends of a connection read."""

import contextlib
import ctypes
import os
import re
import ssl
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from psgpu.errors import InputError
from psgpu.rpc.certificates import Certificate, parse_certificates
from psgpu.system.decoding import decoded
from psgpu.system.storage import reading

FilePath = str | os.PathLike[str]

TOKEN_HEADER = "authorization"
_MOST_FILE_BYTES = 1 << 20
_MFD_CLOEXEC = 1

# Those with which gRPC completes a handshake. A test tries each type.
_OWN_KEY_TYPES = ("RSA", "P-256", "P-384")
_AUTHORITY_KEY_TYPES = (*_OWN_KEY_TYPES, "P-224", "P-521", "Ed25519")
_ENCRYPTED_KEY = re.compile(rb"BEGIN ENCRYPTED PRIVATE KEY|Proc-Type: 4,ENCRYPTED")
_PAIR_REASONS = {  # by OpenSSL's names
    "KEY_VALUES_MISMATCH": "the key is another certificate's",
    "KEY_TYPE_MISMATCH": "the key is of another type",
    "NO_CERTIFICATE_ASSIGNED": "the key is of another type",
    "EE_KEY_TOO_SMALL": "the key is too short to be safe",
    "CA_KEY_TOO_SMALL": "an authority's key is too short to be safe",
    "CA_MD_TOO_WEAK": "the certificate's signature is too weak to be safe",
}
_TIME = "%Y-%m-%d %H:%M:%S UTC"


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
    """Read the files, and raise if gRPC could not use one. It would report that only as a failed connection."""
    files = TlsFiles(
        ca=None if ca is None else _read_pem(ca),
        cert=None if cert is None else _read_pem(cert),
        key=None if key is None else _read_pem(key),
    )
    if (cert is None) != (key is None):
        raise InputError("a TLS certificate and its key must be given together")
    if ca is not None and files.ca is not None:
        _check_authorities(ca, files.ca)
    if cert is not None and key is not None and files.cert is not None and files.key is not None:
        own, *_ = _certificates(cert, files.cert)
        if problem := _problem(own, _OWN_KEY_TYPES):
            raise InputError(f"{cert}: {problem}")
        _check_pair(cert, files.cert, key, files.key, own.key_type)
    return files


def server_context(files: TlsFiles) -> ssl.SSLContext:
    """Return the settings of a port that is not gRPC's. With an authority, it demands client certificates."""
    assert files.cert and files.key
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _as_file(files.cert) as cert, _as_file(files.key) as key:
        context.load_cert_chain(cert, key)
    if files.ca:
        with _as_file(files.ca) as authority:
            context.load_verify_locations(authority)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _certificates(path: FilePath, pem: bytes) -> list[Certificate]:
    """There is at least one."""
    with contextlib.suppress(ValueError):
        if certificates := parse_certificates(pem):
            return certificates
    raise InputError(f"{path}: not a PEM certificate")


def _problem(certificate: Certificate, key_types: Sequence[str]) -> str | None:
    if certificate.key_type not in key_types:
        return f"its key type is {certificate.key_type}, which gRPC cannot use. Choose from {', '.join(key_types)}."
    now = datetime.now(UTC)
    if now > certificate.valid_until:
        return f"the {certificate.key_type} certificate expired on {certificate.valid_until:{_TIME}}. Renew it."
    if now < certificate.valid_from:
        return (
            f"the {certificate.key_type} certificate is not valid before {certificate.valid_from:{_TIME}}, "
            f"and this machine's clock says {now:{_TIME}}."
        )
    return None


def _check_authorities(path: FilePath, pem: bytes) -> None:
    """One that can be used is enough, as a bundle often has old ones too."""
    problems = [_problem(authority, _AUTHORITY_KEY_TYPES) for authority in _certificates(path, pem)]
    if all(problems):
        raise InputError(f"{path}: {problems[0]}")
    try:
        with _as_file(pem) as copy:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(copy)
    except ssl.SSLError:
        raise InputError(f"{path}: not a PEM certificate") from None


def _check_pair(cert: FilePath, cert_pem: bytes, key: FilePath, key_pem: bytes, key_type: str) -> None:
    if _ENCRYPTED_KEY.search(key_pem):
        raise InputError(f"{key}: the key is encrypted, and gRPC cannot read that. `openssl pkey` decrypts it.")
    try:
        with _as_file(cert_pem) as cert_copy, _as_file(key_pem) as key_copy:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(cert_copy, key_copy, password="")  # so that it never prompts
    except ssl.SSLError as error:
        reason = _PAIR_REASONS.get(error.reason, "one of them cannot be read")
        raise InputError(f"{cert} and {key}: not a PEM certificate with its {key_type} key: {reason}") from None


@contextlib.contextmanager
def _as_file(pem: bytes) -> Iterator[str]:
    """OpenSSL takes only paths, and must judge the very bytes that gRPC gets. A key stays in memory this way."""
    libc = ctypes.CDLL(None, use_errno=True)  # a Python that was built for an old glibc lacks os.memfd_create
    descriptor = libc.memfd_create(b"pem", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", buffering=0) as file:
        file.write(pem)
        yield f"/proc/self/fd/{file.fileno()}"


def _read_pem(path: FilePath) -> bytes:
    """gRPC takes no byte order mark."""
    return decoded(_read(path)).encode()


def _read(path: FilePath) -> bytes:
    with reading(path), open(path, "rb") as file:
        return file.read(_MOST_FILE_BYTES)
