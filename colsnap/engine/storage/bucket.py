"""Locations in buckets and on web servers."""

from __future__ import annotations

import glob
import io
import os
import pickle
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import client
from colsnap.engine.storage.cloud.failures import DeniedError, RefusedError
from colsnap.engine.storage.cloud.settings import Access, environment_now
from colsnap.engine.storage.downloads import Copy, Downloads, fetch, finish
from colsnap.engine.storage.location import (
    Entry,
    Location,
    Ranges,
    Span,
    unsigned,
)
from colsnap.errors import (
    CorruptError,
    Error,
    NotFoundError,
    StorageError,
    UsageError,
)

_URL = re.compile(r"(s3|gs|az|https?)://([^/?#@]+)(/.*)?", re.DOTALL)
_SIGNED = re.compile(r"\?(.*&)?(sig|(x-amz-|x-goog-)?signature)=", re.IGNORECASE | re.DOTALL)
_LEGAL_IN_PATH = "/%!$&'()*+,;=:@"
_NEIGHBOURS = 100
_STREAM_BUFFER = 1 << 22


def locate(url: str, options: Mapping[str, Any] | None) -> Remote:
    """The location that a URL names."""
    # In a bucket, `?` is a wildcard. No message echoes the URL, which may be signed.
    address = unsigned(url)
    query = url[len(address) + 1 :]
    if not (match := _URL.fullmatch(address)) or _SIGNED.search(address):
        raise UsageError(
            "a URL must start with s3://, gs://, az:// or https:// and have no user name, and only "
            "the last may be signed; give credentials in storage_options or the environment"
        )
    rest = dict(options or {})
    downloads = Downloads.configured(rest.pop("cache_dir", None), rest.pop("cache_size", None))
    try:
        pickled = pickle.dumps(rest)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"storage_options must pickle, to reach workers: {error}") from None
    key = "".join(f"/{part}" for part in (match[3] or "").split("/") if part)
    access = Access(pickled, query, environment_now())
    return Remote(f"{match[1]}://{match[2]}{key}", access, downloads)


@dataclass(frozen=True)
class Remote(Location):
    """An object, or the objects under a prefix. A write is durable when it returns."""

    options: Access = field(repr=False)
    downloads: Downloads = field(repr=False, compare=False)

    is_remote = True

    @property
    def can_list(self) -> bool:
        return not self.path.startswith("http")

    def _request(self, action: str, verb: str, *args: Any) -> Any:
        scheme, _, host, *rest = self.path.split("/", 3)
        base, key = f"{scheme}//{host}", "".join(rest)
        is_read = verb in ("head", "get", "range")
        if not self.can_list:
            if not is_read:
                reason = "a web server can only be read, file by file"
                raise UsageError(f"cannot {action} {self}: {reason}")
            if escaped := re.match(r".*%[^/]*", key, re.DOTALL):
                # obstore would escape a key again, but sends the base as it is given.
                base, key = f"{base}/{quote(escaped[0], _LEGAL_IN_PATH)}", key[escaped.end() + 1 :]
        try:
            return client.request(base, self.options, verb, key, *args)
        except Error as error:
            kind, message = type(error), f"cannot {action} {self}: {error}"
        if issubclass(kind, RefusedError) and is_read and self.can_list and self._is_unlisted():
            raise NotFoundError(f"cannot {action} {self}: there is no such object")
        raise kind(message)

    def _is_unlisted(self) -> bool:
        """S3 admits that an object is missing only to those who may list the whole bucket."""
        folder, stem, last = self.at(self.parent.path), self.name[:-1], self.name[-1]
        just_before = f"{stem}{chr(ord(last) - 1)}~" if last.isalnum() else stem
        with suppress(RefusedError):
            return self.name not in folder._below(_NEIGHBOURS, just_before)
        return False

    @property
    def parent(self) -> Location:
        return self if self.path.count("/") == 2 else super().parent

    def _head(self) -> tuple[int, float]:
        if self.path.count("/") == 2:
            raise NotFoundError(f"{self} is not a file")
        return self._request("find", "head")  # type: ignore[no-any-return]

    def _is_file(self) -> bool:
        try:
            return bool(self._head())
        except NotFoundError:
            return False
        except RefusedError:
            # That is how a server says "missing" to those who may not list the folder.
            if self.can_list and not self._hides_folder():
                raise
        return False

    def _hides_folder(self) -> bool:
        """Whether listing is denied here. Unlike a `HEAD`, that tells of bad credentials too."""
        try:
            self.at(self.parent.path)._below(1)
        except DeniedError:
            return True
        return False

    def exists(self) -> bool:
        return self._is_file() or self.is_folder()

    def is_folder(self) -> bool:
        with suppress(DeniedError):
            return self.can_list and bool(self._below(1))
        return False

    def size(self) -> int:
        return self._head()[0]

    def modified(self) -> float:
        return self._head()[1]

    def names(self) -> list[str]:
        if names := self._request("list", "names"):
            return list(names)
        raise NotFoundError(f"there is nothing under {self}")

    def files(self, *, most: int | None = None, after: str = "") -> list[str]:
        """The paths below here: up to `most` of them, or only those that sort `after` a name."""
        return list(self._below(most, after))

    def _below(self, most: int | None = None, after: str = "") -> dict[str, Entry]:
        start = len("".join(self.path.split("/", 3)[3:]))
        found = self._request("list", "tree", most, after)
        return {key[start:].lstrip("/"): Entry("file", *facts) for key, facts in found.items()}

    def entry(self) -> Entry | None:
        if self.can_list and self._below(1):  # a denial is raised: what is hidden may be there
            return Entry("folder", 0, 0)
        return Entry("file", *self._head()) if self._is_file() else None

    def contents(self) -> dict[str, Entry]:
        return ({"": Entry("file", *self._head())} if self._is_file() else {}) | self._below()

    def files_below(self, enters: Callable[[str], bool]) -> list[str]:
        paths = self._below()
        # Some tools mark a folder with an object of its name.
        marks = {path.rsplit("/", n)[0] for path in paths for n in range(1, path.count("/") + 1)}
        return [p for p in paths if p and p not in marks and all(map(enters, p.split("/")[:-1]))]

    def identity(self) -> Hashable:
        return (self.path, self.options.query) if self.options.query else self.path

    def glob(self) -> list[Location]:
        if not (self.can_list or glob.has_magic(self.path)):
            self._head()  # says why, if it is not there
            return [self]
        start, parts = self, self.path.split("/")
        while glob.has_magic(start.path) and start.parent != start:
            start = start.at(start.parent.path)
        paths = set()
        for path in start._below():
            found = (start / path).path.split("/")
            ends = range(start.path.count("/") + 2, len(found) + 1)
            paths |= {"/".join(found[:end]) for end in ends if _matches(found[:end], parts)}
        return [self.at(path) for path in sorted(paths)]

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        if size is None and not start:
            return bytes(self._request("read", "get"))
        if size is None or not self.can_list:  # a web server may refuse a range that is too long
            left = self.size() - start
            size = left if size is None else min(size, left)
        return bytes(self._request("read", "range", start, start + size)) if size > 0 else b""

    def download(self, start: int, end: int) -> memoryview:
        """Exactly these bytes, in one request."""
        try:
            data = memoryview(self._request("read", "range", start, end))
        except StorageError:
            self.downloads.usage.is_failing = True
            raise
        self.downloads.usage.is_failing = False
        if len(data) != end - start:
            raise CorruptError(f"{self} is cut short: it has no byte {start + len(data)}")
        return data

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self), _STREAM_BUFFER)

    def read_into(self, ranges: Ranges) -> None:
        self.read_many([(self, ranges)])

    @staticmethod
    def read_many(requests: Sequence[tuple[Any, Ranges]], *, cold: bool = False) -> None:
        def fill(job: tuple[Remote, int, memoryview]) -> None:
            file, start, buffer = job
            buffer[:] = file.download(start, start + len(buffer))

        jobs = [(file, at, buffer) for file, ranges in requests for at, buffer in ranges if buffer]
        list(client.pool().map(fill, jobs))

    def map(self, needed: Sequence[Span] = ()) -> Array | None:
        return None

    def cache_room(self) -> int:
        return self.downloads.room

    def is_failing(self) -> bool:
        return self.downloads.usage.is_failing

    def can_map(self, size: int) -> bool:
        return size < 0.75 * self.downloads.room  # a mapped copy cannot make room for others

    def immutable(self, size: int, tag: str) -> Location:
        return CachedRemote(self.path, self.options, self.downloads, size, tag)

    def make_folder(self) -> list[Location]:
        return []

    def sync(self) -> None:
        pass

    def hold(self) -> IO[bytes] | None:
        return io.BytesIO()

    def is_held(self) -> bool:
        return False

    def write(self, pieces: Iterable[Any]) -> None:
        # As arrays, which a forked process can pickle for the one that makes its requests.
        self._request("write", "put", [np.frombuffer(piece, np.uint8) for piece in pieces])

    def replace(self, data: bytes) -> None:
        self.write([data])

    def publish(self, data: bytes) -> None:
        try:
            self._request("create", "create", data)
        except UsageError:
            raise
        except Error as error:
            if isinstance(error, RefusedError | NotFoundError) and self._is_surely_absent():
                raise
            # The request may have landed and lost its reply, whatever its retry was then told.
            self._check_published(data, error)

    def _is_surely_absent(self) -> bool:
        try:
            self.read()
        except Error as error:
            return isinstance(error, NotFoundError)
        return False

    def upload(self, file: Location) -> None:
        """Make this a copy of a local file."""
        self._request("write", "upload", file.path)

    def delete(self) -> None:
        with suppress(NotFoundError):
            self._request("delete", "delete")


@dataclass(frozen=True)
class CachedRemote(Remote):
    """An object that never changes, read through the download cache."""

    length: int
    tag: str

    def at(self, path: str) -> Any:
        return Remote(path, self.options, self.downloads)

    @property
    def _copy(self) -> Copy:
        return Copy(self.downloads, f"{self.name}-{self.tag}", self.length, self.download)

    def size(self) -> int:
        return self.length

    @staticmethod
    def fill_cache(requests: Sequence[tuple[Any, Sequence[Span]]], *, wait: bool = True) -> None:
        if not requests or requests[0][0].is_failing():
            return
        started = fetch([(file._copy, spans) for file, spans in requests])
        with suppress(Error):  # the read that follows tries again, and reports a failure
            finish(started if wait else ())

    @staticmethod
    def read_many(requests: Sequence[tuple[Any, Ranges]], *, cold: bool = False) -> None:
        missing = [(file, ranges) for file, ranges in requests if not file._copy.read_into(ranges)]
        spans = [(file._copy, [(at, len(b)) for at, b in ranges]) for file, ranges in missing]
        finish(fetch(spans))
        # What is still missing had no room in the cache.
        Remote.read_many([pair for pair in missing if not pair[0]._copy.read_into(pair[1])])

    def map(self, needed: Sequence[Span] = ()) -> Array | None:
        return self._copy.map(needed)

    def forget(self) -> bool:
        self._copy.delete()
        return True


class _Stream(io.RawIOBase):
    def __init__(self, file: Remote) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            buffer[:count] = self._file.download(self._position, self._position + count)
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    if not parts or not pattern:
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
