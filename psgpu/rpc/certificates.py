"""What decides whether gRPC can use an X.509 certificate: the type of its key, and its dates.

Python's ssl tells neither, so they are read from the DER, as RFC 5280 section 4.1 lays it out.
"""

import base64
import re
from datetime import datetime
from typing import NamedTuple

_PEM = re.compile(rb"-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----(.*?)-----END", re.DOTALL)
_OBJECT_ID_TAG = 0x06
_UTC_TIME_TAG = 0x17  # its year has two digits
_VERSION_TAG = 0xA0
_ELLIPTIC_CURVE = "2a8648ce3d0201"  # the algorithm's parameter is then the id of the curve
_KEY_TYPES = {  # by object id, as DER writes it
    "2a864886f70d010101": "RSA",
    "2a864886f70d01010a": "RSA-PSS",
    "2a8648ce380401": "DSA",
    "2b6570": "Ed25519",
    "2b6571": "Ed448",
    "2b81040021": "P-224",
    "2a8648ce3d030107": "P-256",
    "2b81040022": "P-384",
    "2b81040023": "P-521",
    "2b8104000a": "secp256k1",
}


class Certificate(NamedTuple):
    key_type: str
    valid_from: datetime
    valid_until: datetime


class _Element(NamedTuple):
    tag: int
    content: bytes


def parse_certificates(pem: bytes) -> list[Certificate]:
    """Return those in a PEM file, in order. Raises ValueError if one is malformed."""
    return [_parse(base64.b64decode(text)) for text in _PEM.findall(pem)]


def _parse(der: bytes) -> Certificate:
    certificate, *_ = _elements(der)
    signed_part, *_ = _elements(certificate.content)
    fields = [field for field in _elements(signed_part.content) if field.tag != _VERSION_TAG]
    _serial, _signature, _issuer, validity, _subject, public_key, *_ = fields
    valid_from, valid_until = map(_time, _elements(validity.content))
    algorithm, _key_bits = _elements(public_key.content)
    return Certificate(_key_type(algorithm), valid_from, valid_until)


def _key_type(algorithm: _Element) -> str:
    name, *parameters = _elements(algorithm.content)
    if name.content.hex() != _ELLIPTIC_CURVE:
        return _KEY_TYPES.get(name.content.hex(), "unknown")
    (curve,) = parameters
    if curve.tag != _OBJECT_ID_TAG:
        return "EC with explicit parameters"
    return _KEY_TYPES.get(curve.content.hex(), "EC on a rare curve")


def _time(element: _Element) -> datetime:
    text = element.content.decode()
    if element.tag == _UTC_TIME_TAG:
        century = "19" if text >= "50" else "20"
        text = century + text
    return datetime.strptime(text, "%Y%m%d%H%M%S%z")


def _elements(der: bytes) -> list[_Element]:
    """Each is a tag, a length and that many bytes. A length from 128 on is given by the number of its own bytes."""
    elements = []
    while der:
        tag, length = der[:2]
        start = 2
        if length >= 128:
            start += length - 128
            length = int.from_bytes(der[2:start])
        elements.append(_Element(tag, der[start : start + length]))
        der = der[start + length :]
    return elements
