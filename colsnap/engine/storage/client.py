"""The threads and the process that make requests to buckets.

obstore's runtime does not survive a fork, so a forked process sends its requests through a fresh
interpreter of its own.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from multiprocessing.managers import BaseManager
from queue import SimpleQueue
from typing import Any

from colsnap.engine.storage.cloud.settings import Access
from colsnap.engine.storage.cloud.verbs import Sender
from colsnap.errors import Error, StorageError

CONCURRENCY = 64


class _Relay(BaseManager):
    pass


_Relay.register("client", Sender)


def serve() -> None:
    """Make the requests of the process that started this one, until that closes our input."""
    # An abstract address leaves no file, and fits however long the temporary folder's path is.
    address = f"\0colsnap-{os.urandom(8).hex()}" if sys.platform == "linux" else None
    server = _Relay(address, sys.stdin.buffer.read(32)).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    pickle.dump(server.address, sys.stdout.buffer)
    sys.stdout.flush()
    sys.stdin.buffer.read()


class _Daemons(Executor):
    """A pool whose threads, unlike `ThreadPoolExecutor`'s, never hold up the program's exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(CONCURRENCY)

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, function, args))
        if not self._idle.acquire(False) and self._unstarted.acquire(False):
            threading.Thread(target=self._work, name="colsnap-request", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            self._run(*self._jobs.get())
            self._idle.release()

    def _run(self, future: Future[Any], function: Callable[..., Any], args: Any) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)


class _Process:
    """What each process needs its own of."""

    def __init__(self, forked: bool) -> None:
        self.pool, self.for_main_thread = _Daemons(), _Daemons()
        self._client: Any = None if forked else Sender()
        self._lock = threading.Lock()

    def client(self) -> Any:
        with self._lock:
            if self._client is None:
                code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as c; c.serve()"
                pipe, key = subprocess.PIPE, os.urandom(32)
                self._relay = subprocess.Popen(
                    [sys.executable, "-c", code], 0, stdin=pipe, stdout=pipe, start_new_session=True
                )
                assert self._relay.stdin and self._relay.stdout
                self._relay.stdin.write(key)
                relay: Any = _Relay(pickle.load(self._relay.stdout), key)
                relay.connect()
                self._client = relay.client()
            return self._client


_processes = [_Process("obstore" in sys.modules and bool(multiprocessing.parent_process()))]
os.register_at_fork(after_in_child=lambda: _processes.append(_Process("obstore" in sys.modules)))


def pool() -> Executor:
    """This process's threads for requests."""
    return _processes[-1].pool


def request(base: str, access: Access, verb: str, key: str, *args: Any) -> Any:
    """Make one request, with retries, of the bucket or server whose URL is `base`."""
    process = _processes[-1]
    if threading.current_thread() is threading.main_thread():  # so that Ctrl-C is heard meanwhile
        return process.for_main_thread.submit(request, base, access, verb, key, *args).result()
    try:
        return process.client().request(base, access, verb, key, *args)
    except Error:
        raise
    except (EOFError, OSError):
        raise StorageError("the process that makes this one's requests has ended") from None
