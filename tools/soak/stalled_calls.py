"""Peers that begin a call and never finish it, in plain HTTP/2, so that a thousand of them cost their maker little."""

import socket
import struct

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA = 0  # the types of frames
_HEADERS = 1
_SETTINGS = 4
_END_STREAM = 1  # their flags
_END_HEADERS = 4
_ACKNOWLEDGED = 1
_INITIAL_WINDOW_SIZE = 4  # a setting
_ANNOUNCED_BYTES = 1 << 20

PULL = "/psgpu.v1.ParameterServer/Pull"


def stall_request(address: str, method: str = PULL) -> socket.socket:
    """Send the start of a large request. The call stays open until the socket is closed, or the server ends it."""
    return _call(address, method, settings=b"", data=_frame(_DATA, 0, 1, struct.pack(">BI", 0, _ANNOUNCED_BYTES)))


def stall_reply(address: str, request: bytes, method: str = PULL) -> socket.socket:
    """Send a whole request of up to 16,000 bytes, and allow the server to send no byte of its reply."""
    data = _frame(_DATA, _END_STREAM, 1, struct.pack(">BI", 0, len(request)) + request)
    return _call(address, method, settings=struct.pack(">HI", _INITIAL_WINDOW_SIZE, 0), data=data)


def _call(address: str, method: str, settings: bytes, data: bytes) -> socket.socket:
    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": address}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    headers = b"".join(b"\0" + _text(name) + _text(value) for name, value in fields.items())
    host, _, port = address.rpartition(":")
    connection = socket.create_connection((host, int(port)))
    connection.sendall(_PREFACE + _frame(_SETTINGS, 0, 0, settings))
    connection.recv(1, socket.MSG_PEEK)  # the server's settings have come
    connection.sendall(_frame(_SETTINGS, _ACKNOWLEDGED, 0, b"") + _frame(_HEADERS, _END_HEADERS, 1, headers) + data)
    return connection


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _text(text: str) -> bytes:
    """HPACK's form of up to 126 characters."""
    return bytes([len(text)]) + text.encode()
