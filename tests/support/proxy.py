"""An HTTP proxy on loopback that counts requests to the S3 server, and spoils chosen ones."""

import http.client
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def forward(self):
        line = f"{self.command} {self.path} {self.headers.get('Range', '')}"
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(line)
        if callable(fault):
            fault = fault()
        if fault in ("503", "403"):
            echo = f"<Error><Code>No</Code><Was>{self.headers['Authorization']}</Was></Error>"
            return self.answer(int(fault), [("Content-Length", len(echo))], echo.encode())
        self.close_connection = bool(fault)
        if fault == "timeout":
            return time.sleep(1.5)
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, sent, dict(self.headers))
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        headers = [(k, v) for k, v in reply.getheaders() if k != "Transfer-Encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(body)))
        if ".shard" in line and self.command == "GET":
            self.server.shard_bytes.append(len(body))
        spoiled = {"half": body[: len(body) // 2], "nothing": b"", "garbled": body[::-1]}
        if fault != "lost reply":
            self.answer(reply.status, headers, spoiled.get(fault, body))
        return None

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.requests, self.faults = upstream, [], []
        self.shard_bytes = []  # of each reply with some of a shard
        self._lock = threading.Lock()

    def spoil(self, pattern, fault, times=1):
        """Spoil the next requests whose method, path and range match."""
        self.faults += [(pattern, fault)] * times

    def fault_for(self, line):
        with self._lock:
            self.requests.append(line)
            for place, (pattern, _) in enumerate(self.faults):
                if re.search(pattern, line):
                    return self.faults.pop(place)[1]
        return None

    def handle_error(self, *_):
        pass  # a client that gave up


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
