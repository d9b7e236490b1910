"""What decides whether gRPC can use an X.509 certificate: the type of its key, and its dates."""

import warnings
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # it is slow to import, and only TLS needs it
    from cryptography import x509

_KEY_TYPES = {  # by the algorithm's object id
    "1.2.840.113549.1.1.1": "RSA",
    "1.2.840.113549.1.1.10": "RSA-PSS",
    "1.2.840.10040.4.1": "DSA",
    "1.3.101.112": "Ed25519",
    "1.3.101.113": "Ed448",
}
_ELLIPTIC_CURVE = "1.2.840.10045.2.1"
_PRIME_FIELD = bytes.fromhex("06072a8648ce3d0101")  # the object id with which a curve is spelled out, in DER
_CURVES = {"secp224r1": "P-224", "secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}


class Certificate(NamedTuple):
    key_type: str
    valid_from: datetime
    valid_until: datetime


def parse_certificates(pem: bytes) -> list[Certificate]:
    """Return those in a PEM file, in order. Raises ValueError if there is none, or one is malformed."""
    from cryptography import x509

    with warnings.catch_warnings(action="ignore"):  # about oddities of the old authorities in a system's bundle
        found = x509.load_pem_x509_certificates(pem)
    return [Certificate(_key_type(one), one.not_valid_before_utc, one.not_valid_after_utc) for one in found]


def _key_type(certificate: "x509.Certificate") -> str:
    from cryptography.exceptions import UnsupportedAlgorithm

    algorithm = certificate.public_key_algorithm_oid.dotted_string
    if algorithm != _ELLIPTIC_CURVE:
        return _KEY_TYPES.get(algorithm, "unknown")
    if _PRIME_FIELD in certificate.tbs_certificate_bytes:  # newer versions of the library give such a curve its name
        return "EC with explicit parameters"
    try:
        curve: str = certificate.public_key().curve.name  # type: ignore[union-attr]  # an elliptic key has one
    except (UnsupportedAlgorithm, ValueError):
        return "EC on a rare curve"
    return _CURVES.get(curve, curve)
