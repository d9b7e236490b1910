"""A small S3 on loopback that fails on request."""

import contextlib
import io
import itertools
import os
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from psgpu.system.storage import locate

# An object's time, which a listing gives more exactly than a header can.
_TIME_IN_HEADER = "Thu, 01 Jan 2026 00:00:07 GMT"
_TIME_IN_LISTING = "2026-01-01T00:00:07.654Z"
_ERRORS = {
    "busy": (503, "SlowDown"),
    "broken": (500, "InternalError"),
    "denied": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
    "no bucket": (404, "NoSuchBucket"),
}
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_bucket_numbers = itertools.count()


class Request(NamedTuple):
    action: str  # head, get, list, put, copy, delete, or of an upload in parts: begin, part, complete
    key: str
    content: bytes


class FaultyS3(ThreadingHTTPServer):
    """One bucket. `fault` sees each request, and returns None or what to do in place of serving it.

    That is a name in `_ERRORS`, "reset", "silent", "cut" for half an answer, or "unconfirmed" to act without one.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = locate(f"s3://bucket-{next(_bucket_numbers)}")  # psgpu keeps a client for each bucket
        self.objects = {}
        self.uploads = {}
        self.requests = []
        self.fault = lambda request: None
        self.closing = threading.Event()

    def fail(self, fault, *, action=None, after=0, times=None):
        """Let `after` requests pass, and then fail that many `times`, or for ever. Only those of the action count."""
        numbers = itertools.count()

        def decide(request):
            if action not in (None, request.action):
                return None
            number = next(numbers)
            return fault if number >= after and (times is None or number < after + times) else None

        self.fault = decide

    def recover(self):
        self.fault = lambda request: None

    def count(self, action):
        return sum(request.action == action for request in self.requests)

    def files(self):
        """The objects' keys, without the marks of directories."""
        return sorted(key for key in self.objects if not key.endswith("/"))

    def handle_error(self, request, client_address):
        """Clients hang up on a store that fails."""


@contextlib.contextmanager
def faulty_s3(monkeypatch):
    """Run a store, and point this process and its children at it and at nothing else."""
    for name in list(os.environ):
        if (name.startswith("AWS_") and name != _NO_METADATA) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    os.environ[_NO_METADATA] = "true"  # for good, as a thread that still waits for the store may outlive its test
    with FaultyS3() as store:
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.server_port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield store
        finally:
            store.closing.set()
            store.shutdown()


def _unchunked(stream):
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # trailers
        pass
    return b"".join(chunks)


def _xml(tag, *content):
    return f"<{tag}>{''.join(map(str, content))}</{tag}>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.key = unquote(url.path).lstrip("/").partition("/")[2]
        self.content = self._read_content()
        request = Request(self._action(), self.key, self.content)
        self.server.requests.append(request._replace(content=b""))
        fault = self.server.fault(request)
        if fault in _ERRORS:
            self._answer(*self._error(*_ERRORS[fault]))
            return
        if fault == "silent":
            self.server.closing.wait()
        elif fault != "reset":
            status, body = getattr(self, f"_{request.action}")()
            if fault != "unconfirmed":
                self._answer(status, body, cut=fault == "cut")
        if fault:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _read_content(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            content = _unchunked(self.rfile)
        else:
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_wrapped = "aws-chunked" in self.headers.get("Content-Encoding", "")
        return _unchunked(io.BytesIO(content)) if is_wrapped else content

    def _action(self):
        if self.command == "GET":
            return "get" if self.key else "list"
        if self.command == "PUT" and "x-amz-copy-source" in self.headers:
            return "copy"
        if self.command == "PUT" and "partNumber" in self.query:
            return "part"
        if self.command == "POST" and "delete" in self.query:
            return "delete"
        if self.command == "POST":
            return "begin" if "uploads" in self.query else "complete"
        return self.command.lower()

    def _answer(self, status, body, cut=False):
        data = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("Last-Modified", _TIME_IN_HEADER)
        self.send_header("ETag", '"tag"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def _error(self, status, code):
        return status, _xml("Error", _xml("Code", code), _xml("Message", f"The store says {code}."))

    def _head(self):
        return self._get() if self.key else (200, "")

    def _get(self):
        if self.key not in self.server.objects:
            return self._error(404, "NoSuchKey")
        data = self.server.objects[self.key]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, data[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, data

    def _list(self):
        prefix = self.query.get("prefix", "")
        entries = {}
        for key, data in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                entries[f"{prefix}{folder}/"] = _xml("CommonPrefixes", _xml("Prefix", escape(f"{prefix}{folder}/")))
            else:
                facts = _xml("Key", escape(key)), _xml("Size", len(data)), _xml("LastModified", _TIME_IN_LISTING)
                entries[key] = _xml("Contents", *facts)
        return 200, _xml("ListBucketResult", _xml("KeyCount", len(entries)), *entries.values())

    def _put(self):
        self.server.objects[self.key] = self.content
        return 200, ""

    def _copy(self):
        source = unquote(self.headers["x-amz-copy-source"]).lstrip("/").partition("/")[2]
        self.server.objects[self.key] = self.server.objects[source]
        return 200, _xml("CopyObjectResult", _xml("ETag", "tag"))

    def _delete(self):
        for key in [self.key] if self.key else re.findall("<Key>(.*?)</Key>", self.content.decode()):
            self.server.objects.pop(key, None)
        return 200, _xml("DeleteResult")

    def _begin(self):
        upload = os.urandom(8).hex()
        self.server.uploads[upload] = {}
        return 200, _xml("InitiateMultipartUploadResult", _xml("UploadId", upload))

    def _part(self):
        self.server.uploads[self.query["uploadId"]][int(self.query["partNumber"])] = self.content
        return 200, ""

    def _complete(self):
        parts = self.server.uploads[self.query["uploadId"]]
        self.server.objects[self.key] = b"".join(parts[number] for number in sorted(parts))
        return 200, _xml("CompleteMultipartUploadResult", _xml("ETag", "tag"))
