"""The download cache: sparse local copies of remote shards, shared by a machine's processes.

A copy is the shard's bytes, then a flag for each page that has arrived. It needs no lock and no
sync, since readers check every block anyway and drop a copy that fails.
"""

from __future__ import annotations

import fcntl
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from colsnap.codecs.tensors import Array
from colsnap.engine import client, memory
from colsnap.engine.storage import Ranges, Span
from colsnap.errors import UsageError

DEFAULT_SIZE = 20 << 30

_PAGE = 4096
_MAX_GAP = 64  # pages; fetching across a gap this small is cheaper than another request
_MAX_REQUEST = 1024  # pages
_OWN_FILE = re.compile(r"[0-9a-f]{20}-[0-9]+\.shard-[0-9a-f]{16}")


@dataclass
class _Usage:
    """What this process knows of one cache."""

    allowance: int = 0  # the bytes that it may add before it must look at the folder again
    pending: dict[tuple[str, int, int], Future[None]] = field(default_factory=dict)


@cache
def _usage(downloads: Downloads, process: int) -> _Usage:
    return _Usage()


@dataclass(frozen=True)
class Downloads:
    """A cache's folder, and the bytes that it may take."""

    folder: str
    limit: int

    @classmethod
    def configured(cls, folder: Any, limit: Any) -> Downloads:
        """From storage options, else the environment, else the defaults."""
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = folder or os.environ.get("COLSNAP_CACHE_DIR") or f"{home}/colsnap"
        limit = os.environ.get("COLSNAP_CACHE_SIZE", DEFAULT_SIZE) if limit is None else limit
        if not str(limit).isdecimal():
            raise UsageError(f"the cache's size must be a whole number of bytes, found {limit!r}")
        return cls(os.fsdecode(folder), int(limit))

    @property
    def usage(self) -> _Usage:
        """This process's own bookkeeping."""
        return _usage(self, os.getpid())

    def admit(self, size: int) -> bool:
        """Whether `size` more bytes may be stored, after dropping the copies least lately used."""
        usage = self.usage
        os.makedirs(os.path.expanduser(self.folder), 0o700, exist_ok=True)  # users may delete it
        if usage.allowance < size:
            # Each process takes a small share of the free room at a time, so together they fit.
            usage.allowance = min(self._make_room(), max(size, self.limit // 256))
        usage.allowance -= size
        return usage.allowance >= 0

    def _make_room(self) -> int:
        files = []
        for entry in os.scandir(os.path.expanduser(self.folder)):
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime, entry.stat().st_blocks * 512, entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= 0.8 * self.limit:
                break
            with suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while it is mapped
                os.unlink(path)
                used -= size
        return int(0.9 * self.limit) - used


@dataclass(frozen=True)
class Copy:
    """The cache's copy of one file of `size` bytes. A failure of the cache is only a miss."""

    downloads: Downloads
    name: str
    size: int
    download: Callable[[int, int], bytes]

    @property
    def _path(self) -> str:
        return f"{os.path.expanduser(self.downloads.folder)}/{self.name}"

    @contextmanager
    def _open(self, flags: int = os.O_RDONLY) -> Iterator[int]:
        descriptor = os.open(self._path, flags | os.O_NOFOLLOW, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _flags(self, descriptor: int) -> bytes:
        pages = _pages(0, self.size).stop
        return os.pread(descriptor, pages, pages * _PAGE).ljust(pages, b"\0")

    def _has(self, descriptor: int, spans: Sequence[Span]) -> bool:
        flags = self._flags(descriptor)
        pages = (_pages(start, size) for start, size in spans)
        return all(flags.find(0, run.start, run.stop) < 0 for run in pages)

    def read_into(self, ranges: Ranges) -> bool:
        """Fill the buffers, if all of their pages are here."""
        with suppress(OSError), self._open() as descriptor:
            if self._has(descriptor, [(start, len(buffer)) for start, buffer in ranges]):
                os.utime(descriptor)
                return all(os.preadv(descriptor, [b], start) == len(b) for start, b in ranges)
        return False

    def map(self, needed: Sequence[Span]) -> Array | None:
        """The copy, mapped, if the needed spans are here. It stays in the cache while mapped."""
        with suppress(OSError), self._open() as descriptor:
            if needed and self._has(descriptor, needed):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the mapping inherits this
                os.utime(descriptor)
                return memory.map_file(descriptor, self.size)
        return None

    def delete(self) -> None:
        """Drop the copy."""
        with suppress(OSError):
            os.unlink(self._path)

    def fetch(self, spans: Sequence[Span]) -> list[Future[None]]:
        """Start on the missing pages of the spans. Returns each request that brings any."""
        pending = self.downloads.usage.pending
        under_way = [(key, task) for key, task in pending.copy().items() if key[0] == self.name]
        flags = bytearray(_pages(0, self.size).stop)
        with suppress(OSError), self._open() as descriptor:
            flags[:] = self._flags(descriptor)
        wanted = sorted(
            (run.start, run.stop) for start, size in spans if (run := _pages(start, size))
        )
        tasks = []
        for (_, first, last), task in under_way:
            if not task.done():
                flags[first:last] = b"\1" * (last - first)
                tasks += [task] if any(a < last and first < b for a, b in wanted) else []
        for first, last in _requests(flags, wanted):
            if self._reserve(first, last):
                task = pending[key := (self.name, first, last)] = client.pool().submit(
                    self._bring, first, last
                )
                task.add_done_callback(lambda _, key=key: pending.pop(key, None))  # type: ignore[misc]
                tasks.append(task)
        return tasks

    def _reserve(self, first: int, last: int) -> bool:
        """Take room for some pages now, so that every process counts them while they come."""
        with suppress(OSError):
            if self.downloads.admit((last - first + 1) * _PAGE):
                with self._open(os.O_RDWR | os.O_CREAT) as descriptor:
                    if sys.platform == "linux":
                        os.posix_fallocate(descriptor, first * _PAGE, (last - first) * _PAGE)
                return True
        return False

    def _bring(self, first: int, last: int) -> None:
        data = memoryview(self.download(first * _PAGE, min(last * _PAGE, self.size)))
        with suppress(OSError), self._open(os.O_RDWR) as descriptor:
            flags_start = _pages(0, self.size).stop * _PAGE
            # Pages that are here stay untouched: another process may have checked them.
            for gap in re.finditer(b"\0+", self._flags(descriptor)[first:last]):
                piece = data[gap.start() * _PAGE : gap.end() * _PAGE]
                if os.pwrite(descriptor, piece, (first + gap.start()) * _PAGE) == len(piece):
                    os.pwrite(descriptor, b"\1" * len(gap[0]), flags_start + first + gap.start())


def _pages(start: int, size: int) -> range:
    return range(start // _PAGE, -(-(start + size) // _PAGE)) if size else range(0)


def _requests(flags: bytearray, wanted: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Few runs of pages that cover what is wanted and missing, none of them too long."""
    runs: list[tuple[int, int]] = []
    for first, last in wanted:
        while (first := flags.find(0, max(first, runs[-1][1] if runs else 0), last)) >= 0:
            near = runs and first - runs[-1][1] <= _MAX_GAP and first < runs[-1][0] + _MAX_REQUEST
            start = runs.pop()[0] if near else first
            runs.append((start, flags.rfind(0, first, min(last, start + _MAX_REQUEST)) + 1))
    return runs
