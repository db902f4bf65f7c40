"""A relay on loopback that holds back each request, as a distant server would, and counts them.

It runs as a process of its own: `python -m bench.delay PORT` prints the port that it listens on.
Each line that it then reads sets the delay in seconds, and is answered with the requests so far,
and the bytes of their replies.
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
_replies: list[list[int]] = []  # the bytes that each connection has brought
_delay = 0.0


def _pump(source: socket.socket, target: socket.socket, outward: bool) -> None:
    buffer = memoryview(bytearray(1 << 18))
    _replies.append(brought := [0])
    with suppress(OSError):
        while count := source.recv_into(buffer):
            if outward and _REQUEST.match(buffer[:8].tobytes()):
                _requests.append(None)
                time.sleep(_delay)
            brought[0] += 0 if outward else count
            target.sendall(buffer[:count])
        target.shutdown(socket.SHUT_WR)


def _accept(listener: socket.socket, port: int) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in (client, server, True), (server, client, False):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=ends, daemon=True).start()


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0), backlog=512)
    arguments = (listening, int(sys.argv[1]))
    threading.Thread(target=_accept, args=arguments, daemon=True).start()
    print(listening.getsockname()[1], flush=True)
    for line in sys.stdin:
        _delay = float(line)
        print(len(_requests), sum(one[0] for one in list(_replies)), flush=True)
