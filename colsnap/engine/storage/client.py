"""Requests to a bucket, as plain values and colsnap's errors, with no secret in any message.

obstore's runtime does not survive a fork, so a forked process sends its requests through a fresh
interpreter of its own.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache
from multiprocessing.managers import BaseManager
from queue import SimpleQueue
from typing import Any

from colsnap.errors import Error, ExistsError, NotFoundError, StorageError, UsageError

CONCURRENCY = 64

_ENDPOINT_NAMES = ("endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url")
_SECRET_NAME = re.compile("key|secret|token|password|sas|credential|auth|proxy_url", re.IGNORECASE)
_QUERY_OR_USER = re.compile(r"(?<=\S)\?[^\s\"')]+|(?<=//)[^/\s]+@")


class RefusedError(StorageError):
    """The server answered that it will not do this, so it has certainly not been done."""


def _secrets(options: Any) -> list[str]:
    found: list[str] = []
    for name, value in options.items():
        if isinstance(value, dict):
            found += map(str, value.values()) if "headers" in name else _secrets(value)
        elif _SECRET_NAME.search(str(name)) and len(str(value)) > 3:
            found.append(str(value))
    return found


def _scrubbed(error: Exception, options: dict[str, Any]) -> str:
    """What went wrong, less the server's reply, which may quote the request's signature."""
    text = str(error).partition("\n")[0]
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    text = _QUERY_OR_USER.sub("", re.split(r"<\?xml|<Error|\{", text)[0]).rstrip(": ")
    for secret in sorted(_secrets(options) + _secrets(os.environ), key=len, reverse=True):
        text = text.replace(secret, "***")
    return ascii(f"{text[:400]}{f' ({code[1]})' if code else ''}")[1:-1]


@cache
def _store(base: str, pickled: bytes) -> Any:
    from obstore.store import from_url

    options = pickle.loads(pickled)
    for name, value in options.items():  # obstore would panic
        if isinstance(value, str) and not value.isprintable():
            raise ValueError(f"the option {name!r} holds a line break or control character")
        if name in _ENDPOINT_NAMES and not str(value).startswith(("http://", "https://")):
            raise ValueError(f"the option {name!r} must start with https:// or http://")
    named = [os.environ.get("AWS_ENDPOINT_URL"), base, *map(options.get, _ENDPOINT_NAMES)]
    if any(str(endpoint).startswith("http://") for endpoint in named):  # naming it is consent
        options["client_options"] = {"allow_http": True, **options.get("client_options", {})}
    if base.startswith("s3://") and _wants_aws_profile(options):
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session(profile_name=options.pop("profile", None))
        options["credential_provider"] = Boto3CredentialProvider(session)
    return from_url(base, **options)


def _wants_aws_profile(options: dict[str, Any]) -> bool:
    """obstore finds every usual AWS credential but those in ~/.aws."""
    given = " ".join(options).lower()
    if "profile" in options:
        return True
    if re.search("access_key|provider|skip_signature", given) or "AWS_ACCESS_KEY_ID" in os.environ:
        return False
    shared = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    files = (shared, os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    return any(os.path.exists(os.path.expanduser(file)) for file in files)


def _size_and_time(found: Any) -> tuple[int, float]:
    return found["size"], found["last_modified"].timestamp()


def _names(store: Any, key: str) -> list[str]:
    found = store.list_with_delimiter(key or None)
    paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
    return sorted({path.rpartition("/")[2] for path in paths if path != key})


def _tree(
    store: Any, key: str, most: int | None = None, after: str = ""
) -> dict[str, tuple[int, float]]:
    found: dict[str, tuple[int, float]] = {}
    offset = f"{key}/{after}" if after else None
    for page in store.list(key or None, offset=offset, chunk_size=most or 1000):
        found |= {entry["path"]: _size_and_time(entry) for entry in page if entry["path"] != key}
        if most and found:
            break
    return found


def _upload(store: Any, key: str, path: str) -> None:
    with open(path, "rb") as file:
        store.put(key, file)


_REQUESTS: dict[str, Callable[..., Any]] = {
    "head": lambda store, key: _size_and_time(store.head(key)),
    "names": _names,
    "tree": _tree,
    "get": lambda store, key: bytes(store.get(key).bytes()),
    "range": lambda store, key, start, end: store.get_range(key, start=start, end=end),
    "put": lambda store, key, data: store.put(key, data) and None,
    "create": lambda store, key, data: store.put(key, data, mode="create") and None,
    "upload": _upload,
    "delete": lambda store, key: store.delete(key),
}


class _Direct:
    def request(self, base: str, options: bytes, verb: str, key: str, *args: Any) -> Any:
        try:
            from obstore import exceptions
        except ImportError:
            raise UsageError("buckets need the extra: install colsnap[cloud]") from None
        store = None
        try:
            store = _store(base, options)
            return _REQUESTS[verb](store, key, *args)
        except Exception as error:
            kind: type[Error] = StorageError
            if store is None:
                kind = UsageError
            elif isinstance(error, FileNotFoundError | exceptions.NotFoundError):
                kind = NotFoundError
            elif isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
                kind = ExistsError
            elif isinstance(
                error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            ):
                kind = RefusedError
            cause = _scrubbed(error, pickle.loads(options))
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            kind, cause = UsageError, "the endpoint or the credentials are malformed"
        raise kind(cause)  # out here, so that the original is not even its context


class _Relay(BaseManager):
    pass


_Relay.register("client", _Direct)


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
        self._client: Any = None if forked else _Direct()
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


def request(base: str, options: bytes, verb: str, key: str, *args: Any) -> Any:
    """Make one request, with obstore's retries. `options` are pickled storage options."""
    process = _processes[-1]
    if threading.current_thread() is threading.main_thread():  # so that Ctrl-C is heard meanwhile
        return process.for_main_thread.submit(request, base, options, verb, key, *args).result()
    try:
        return process.client().request(base, options, verb, key, *args)
    except Error:
        raise
    except (EOFError, OSError):
        raise StorageError("the process that makes this one's requests has ended") from None
