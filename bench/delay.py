"""A relay on loopback that holds back each request, as a distant server would, and counts them.

It runs as a process of its own: `python -m bench.delay PORT SECONDS` prints the port that it
listens on, and then the count of requests so far for each line that it reads.
"""

from __future__ import annotations

import re
import socket
import sys
import threading
import time
from contextlib import suppress

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /")
_requests: list[None] = []


def _pump(source: socket.socket, target: socket.socket, delay: float) -> None:
    buffer = memoryview(bytearray(1 << 18))
    with suppress(OSError):
        while count := source.recv_into(buffer):
            if delay and _REQUEST.match(buffer[:8].tobytes()):
                _requests.append(None)
                time.sleep(delay)
            target.sendall(buffer[:count])
        target.shutdown(socket.SHUT_WR)


def _accept(listener: socket.socket, port: int, delay: float) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in (client, server, delay), (server, client, 0):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=ends, daemon=True).start()


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0), backlog=512)
    arguments = (listening, int(sys.argv[1]), float(sys.argv[2]))
    threading.Thread(target=_accept, args=arguments, daemon=True).start()
    print(listening.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(len(_requests), flush=True)
