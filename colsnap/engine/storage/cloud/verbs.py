"""Each request to a bucket or a web server, with plain values in and out."""

from __future__ import annotations

import os
import pickle
import random
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, TypeAlias

from colsnap.codecs.tensors import Array
from colsnap.engine.storage.cloud.connection import Connection
from colsnap.engine.storage.cloud.failures import Failure
from colsnap.engine.storage.cloud.settings import Access
from colsnap.errors import Error, UsageError

Facts: TypeAlias = tuple[int, float]  # an object's size, and when it was written

_MAX_PARTS = 10_000  # in one upload, at S3 and at Google
_MIN_PART = 5 << 20
_PARTS_AT_ONCE = 12
_UPLOAD_MEMORY = 1 << 28
_MAX_TRIES = 8
_PAGE = 1000


def _facts(found: Any) -> Facts:
    return found["size"], found["last_modified"].timestamp()


def _head(connection: Connection, key: str) -> Facts:
    try:
        return _facts(connection.store().head(key))
    except Exception as error:
        # Some servers answer only `GET`, as all do for an address that was signed for that.
        failure = Failure.of(error)
        if not (failure.status == 405 or (failure.is_refusal and connection.has_query)):
            raise
    try:
        return _facts(connection.store().get(key, options={"range": (0, 1)}).meta)
    except Exception as error:
        if Failure.of(error).status != 416:  # the file is empty
            raise
    return _facts(connection.store().get(key).meta)


def _range(connection: Connection, key: str, start: int, end: int) -> Any:
    """As many of these bytes as there are."""
    try:
        return connection.store().get_range(key, start=start, end=end)
    except Exception as error:
        if Failure.of(error).status != 416:
            raise
    return b""


def _names(connection: Connection, key: str) -> list[str]:
    found = connection.store().list_with_delimiter(key or None)
    paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
    return sorted({path.rpartition("/")[2] for path in paths if path != key})


def _tree(
    connection: Connection, key: str, most: int | None = None, after: str = ""
) -> dict[str, Facts]:
    """All that is below a prefix, or else its first `most` objects."""
    found: dict[str, Facts] = {}
    offset = f"{key}/{after}".lstrip("/") if after else None
    for page in connection.store().list(key or None, offset=offset, chunk_size=most or _PAGE):
        # Not every server heeds the offset, and some tools mark a folder with an object.
        found |= {one["path"]: _facts(one) for one in page if one["path"] > (offset or key)}
        if most and len(found) >= most:
            break
    return found


def _send(connection: Connection, key: str, data: Any, size: int) -> None:
    part = max(_MIN_PART, -(-size // _MAX_PARTS))
    at_once = max(2, min(_PARTS_AT_ONCE, _UPLOAD_MEMORY // part))
    store = connection.store(min(size, part * at_once))
    store.put(key, data, chunk_size=part, max_concurrency=at_once)


def _put(connection: Connection, key: str, pieces: list[Array]) -> None:
    """Write some bytes end to end, without a copy of them all unless they are few."""
    size = sum(map(len, pieces))
    # obstore starts at once on all the parts of a piece, so no piece is longer than one.
    short = (
        one[at : at + _MIN_PART].data for one in pieces for at in range(0, len(one), _MIN_PART)
    )
    _send(connection, key, short if size > _MIN_PART else b"".join(short), size)


def _upload(connection: Connection, key: str, path: str) -> None:
    with open(path, "rb") as file:
        _send(connection, key, file, os.fstat(file.fileno()).st_size)


def _create(connection: Connection, key: str, data: bytes) -> None:
    connection.store(len(data)).put(key, data, mode="create")


_VERBS: dict[str, Callable[..., Any]] = {
    "head": _head,
    "names": _names,
    "tree": _tree,
    "get": lambda connection, key: bytes(connection.store().get(key).bytes()),
    "range": _range,
    "put": _put,
    "create": _create,
    "upload": _upload,
    "delete": lambda connection, key: connection.store().delete(key),
}


@lru_cache(maxsize=256)
def _connection(base: str, options: bytes, environment: int) -> Connection:
    if not find_spec("obstore"):
        raise ImportError(name="obstore")
    return Connection(base, options)


class Sender:
    """Makes requests from this process."""

    def __init__(self) -> None:
        self._connecting = threading.Lock()  # or each thread would look for credentials

    def request(self, base: str, access: Access, verb: str, key: str, *args: Any) -> Any:
        """Make one request, with retries. Raises only colsnap's errors."""
        connection = None
        kind: type[Error] = UsageError
        try:
            with self._connecting:
                url = f"{base}?{access.query}" if access.query else base
                connection = _connection(url, access.options, access.environment)
            return _persist(connection, _VERBS[verb], key, *args)
        except ImportError:
            cause = "buckets need the extra: install colsnap[cloud]"
        except Exception as error:
            failure = Failure.of(error)
            cause = failure.message(pickle.loads(access.options), access.query)
            if connection:
                kind = failure.kind(verb)
                if connection.is_anonymous and failure.is_refusal:
                    cause += "; no credentials were found, so none were sent"
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            cause = "the endpoint or the credentials are malformed"
        raise kind(cause)  # out here, so that the original is not even its context


def _persist(connection: Connection, verb: Callable[..., Any], *args: Any) -> Any:
    """Make the further tries that obstore leaves to its caller."""
    for attempt in range(_MAX_TRIES - 1):
        tried = connection.options
        try:
            return verb(connection, *args)
        except Exception as error:
            if (failure := Failure.of(error)).is_passing:
                time.sleep(random.SystemRandom().uniform(0, 0.05 * 2**attempt))
            elif not (
                (failure.may_be_elsewhere and connection.follow_region(tried))
                or (failure.is_refusal and connection.find_credentials(tried))
            ):
                raise
    return verb(connection, *args)
