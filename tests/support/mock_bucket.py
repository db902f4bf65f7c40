"""A bucket in memory that speaks the XML API of S3 and Google, and serves as a web server.

It checks no signature. A test's `rule` sees each request first, and may answer in its place. As a
proxy it passes nothing on: it answers for whatever host is asked for.
"""

import os
import re
import time
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import proxy

WRITTEN = "Mon, 01 Jan 2024 00:00:00 GMT"


def refusal(status, code, headers=()):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), dict(headers)


class Handler(proxy.Handler):
    def handle_request(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.name = unquote(url.path)[1:]  # the bucket's and then the object's
        self.is_listing = "list-type" in self.query
        self.body = self.receive(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        self.server.headers.append(self.headers)
        status, body, headers = self.server.rule(self) or self.serve()
        self.answer(status, {"Content-Length": len(body), **headers}.items(), b"")
        step = self.server.step or len(body) or 1
        for start in range(0, len(body) if self.command != "HEAD" else 0, step):
            self.wfile.write(body[start : start + step])
            time.sleep(self.server.pause)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = handle_request

    def receive(self, size):
        body = bytearray()
        while len(body) < size:
            if not (piece := self.rfile.read(min(self.server.step or size, size - len(body)))):
                raise ConnectionError
            body += piece
            time.sleep(self.server.pause)
        return bytes(body)

    def do_CONNECT(self):
        self.answer(200, [], b"")
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        with self.request:
            self.setup()
            self.handle()

    def serve(self):
        objects, parts, tag = self.server.objects, self.server.parts, {"ETag": '"1"'}
        if self.is_listing:
            return 200, self.listing().encode(), {}
        if "uploads" in self.query:
            parts[upload := os.urandom(4).hex()] = {}
            return 200, f"<Result><UploadId>{upload}</UploadId></Result>".encode(), {}
        if "partNumber" in self.query:
            parts[self.query["uploadId"]][int(self.query["partNumber"])] = self.body
            return 200, b"", tag
        if self.command == "POST":
            own = parts.pop(self.query["uploadId"])
            objects[self.name] = b"".join(own[number] for number in sorted(own))
            return 200, b"<Result><ETag>1</ETag></Result>", tag
        if self.command == "PUT":
            only_new = self.headers["If-None-Match"] or self.headers["x-goog-if-generation-match"]
            if only_new and self.name in objects:
                return refusal(412, "PreconditionFailed")
            objects[self.name] = self.body
            return 200, b"", tag
        if self.name not in objects:
            return refusal(404, "NoSuchKey")
        if self.command == "DELETE":
            del objects[self.name]
            return 204, b"", {}
        data, headers = objects[self.name], {**tag, "Last-Modified": WRITTEN}
        if not (wanted := self.headers["Range"]):
            return 200, data, headers
        first, last = map(int, re.findall("[0-9]+", wanted))
        if first >= len(data):
            return refusal(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, data[first : last + 1], headers

    def listing(self):
        top, prefix = self.name.rstrip("/") + "/", self.query.get("prefix", "")
        found = {}
        for name, data in sorted(self.server.objects.items()):
            if name.startswith(top + prefix):
                key = name.removeprefix(top)
                if "delimiter" in self.query and (end := key.find("/", len(prefix)) + 1):
                    entry = f"<Prefix>{escape(key[:end])}</Prefix>"
                    found[key[:end]] = f"<CommonPrefixes>{entry}</CommonPrefixes>"
                else:
                    entry = f"<Key>{escape(key)}</Key><Size>{len(data)}</Size>"
                    when = "<LastModified>2024-01-01T00:00:00Z</LastModified>"
                    found[key] = f"<Contents>{entry}{when}</Contents>"
        after = self.query.get("continuation-token") or self.query.get("start-after", "")
        keys = [key for key in found if key > after]
        page = keys[: self.server.page]
        token = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if page else ""
        entries = "".join(sorted(found[key] for key in page))
        return f"<ListBucketResult>{entries}{token if page != keys else ''}</ListBucketResult>"


class MockBucket(ThreadingHTTPServer):
    """With `step` and `pause`, each connection moves that many bytes and then waits that long."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts, self.requests, self.headers = {}, {}, [], []
        self.rule, self.page, self.step, self.pause = lambda request: None, 1000, 0, 0
        self.tls = tls
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": "dummy-key-id",
            "secret_access_key": "dummy-secret-key",
        }

    def take(self, folder, name):
        """Copy a local folder in."""
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.objects[f"{name}/{file.relative_to(folder)}"] = file.read_bytes()

    def handle_error(self, *_):
        pass  # a client that gave up
