"""A file of the download cache: some of a shard's pages, and a record of which and since when.

    | the shard's pages, with holes | a flag for each page | a time for each stretch of 1 MiB |

A flag is set after its page is written, and cleared before that is dropped. A stretch's time is
when it was last being fetched, or when the file was last mapped.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import syscalls

PAGE = 4096
STRETCH = 256  # pages

_TIME = np.dtype(np.float64)
_MISSING = re.compile(b"\0+")


def pages_of(start: int, size: int) -> range:
    """The pages under some bytes."""
    return range(start // PAGE, -(-(start + size) // PAGE)) if size else range(0)


def without_links(path: str, flags: int) -> int:
    """An opener for files in the cache's folder."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


class Sparse(NamedTuple):
    """An open file, and all the pages of its shard."""

    descriptor: int
    pages: range

    @classmethod
    @contextmanager
    def open(cls, path: str, count: int | None, flags: int = os.O_RDWR) -> Iterator[Sparse]:
        """Without a `count` of pages, the file's length tells it."""
        descriptor = without_links(path, flags)
        try:
            if count is None:
                length = os.fstat(descriptor).st_size
                count = length * STRETCH // (STRETCH * (PAGE + 1) + _TIME.itemsize)
                count = count if cls(descriptor, range(count))._length == length else 0
            yield cls(descriptor, range(count))
        finally:
            os.close(descriptor)

    @property
    def _length(self) -> int:
        return sum(self._times_span(self.pages))

    def _times_span(self, pages: range) -> tuple[int, int]:
        first, last = pages.start // STRETCH, -(-pages.stop // STRETCH)
        start = len(self.pages) * (PAGE + 1) + first * _TIME.itemsize
        return start, (last - first) * _TIME.itemsize

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, start).ljust(size, b"\0")

    def flags(self) -> bytes:
        """A byte for each page, which is 1 if it is here."""
        return self._read(len(self.pages) * PAGE, len(self.pages))

    def _flag(self, pages: range, value: bytes) -> None:
        os.pwrite(self.descriptor, value * len(pages), len(self.pages) * PAGE + pages.start)

    def has(self, wanted: Iterable[range]) -> bool:
        """Whether all of these pages are here."""
        flags = self.flags()
        return all(flags.find(0, pages.start, pages.stop) < 0 for pages in wanted)

    def holes(self, pages: range) -> list[range]:
        """Those of some pages that are not here."""
        found = _MISSING.finditer(self.flags(), pages.start, pages.stop)
        return [range(*hole.span()) for hole in found]

    def times(self, pages: range) -> Array:
        """The time of each stretch under some pages, or 0 for an empty one."""
        return np.frombuffer(self._read(*self._times_span(pages)), _TIME)

    def stamp(self, pages: range) -> None:
        """Set the time of the stretches under some pages."""
        start, size = self._times_span(pages)
        os.pwrite(self.descriptor, np.full(size // _TIME.itemsize, time.time()).tobytes(), start)

    def allocate(self, pages: range) -> None:
        """Take the room for some pages on the disk."""
        os.ftruncate(self.descriptor, self._length)
        self.stamp(pages)
        syscalls.allocate(self.descriptor, pages.start * PAGE, len(pages) * PAGE)

    def store(self, pages: range, data: memoryview) -> None:
        """Write some pages. Those that are here stay untouched: another process may trust them."""
        for hole in self.holes(pages):
            piece = data[(hole.start - pages.start) * PAGE : (hole.stop - pages.start) * PAGE]
            if os.pwrite(self.descriptor, piece, hole.start * PAGE) == len(piece):
                self._flag(hole, b"\1")

    def drop(self, pages: range) -> None:
        """Give some whole stretches back to the disk. Raises OSError where it makes no holes."""
        if sys.platform != "linux":
            raise OSError("only Linux makes holes")
        self._flag(pages, b"\0")
        if size := len(pages) * PAGE // mmap.PAGESIZE * mmap.PAGESIZE:
            with mmap.mmap(self.descriptor, size, offset=pages.start * PAGE) as mapped:
                mapped.madvise(mmap.MADV_REMOVE)
        start, size = self._times_span(pages)
        os.pwrite(self.descriptor, bytes(size), start)

    def share(self) -> None:
        """Keep the file whole for as long as it is open or mapped. Raises OSError if it cannot."""
        fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def is_shared(self) -> bool:
        """Whether any process has it mapped. If not, none can map it while this stays open."""
        with suppress(OSError):  # on a volume without locks, none is mapped
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
