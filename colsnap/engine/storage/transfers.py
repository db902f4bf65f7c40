"""Many ranges of many files, read into one buffer.

On Linux, local ranges go to the kernel many in one call. Those marked as direct skip the page
cache, and are under way as soon as the transfer exists. Whatever that leaves undone, for any
reason, `Location.read_many` reads afterwards. So it is the one place that reports a failure.
"""

from __future__ import annotations

import mmap
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import aio
from colsnap.engine.storage.location import Location
from colsnap.index.runs import group

_SECTOR = 4096  # what any disk's direct reads may be aligned to
_LINE = 64  # what other ranges are aligned to, as parts are in a shard
_MAX_OPEN = 32
_DIRECT = getattr(os, "O_DIRECT", 0)
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def bytes_from_disk() -> int:
    """How much this thread has had the disk read so far."""
    return resource.getrusage(_THREAD).ru_inblock * 512


def is_cached(file: Location, offset: int) -> bool:
    """Whether the page cache seems to have a byte of a file. It will afterwards."""
    before = bytes_from_disk()
    with suppress(OSError, AttributeError):  # `mincore` tells only those who may write the file
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, offset, 1, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)
    return bytes_from_disk() == before


class Transfer:
    """Reads `sizes[i]` bytes, at least one, from `offsets[i]` in `file(numbers[i])`.

    The first `direct` ranges skip the page cache. Among them, and among the rest, those of one
    file should be neighbours. `spare` bytes after the last may be read from the buffer too.

    Attributes:
        buffer: valid for as long as this object lives.
        places: where each range lies in it.
        refused: whether the system has turned a direct read down.
    """

    def __init__(
        self,
        file: Callable[[int], Location],
        numbers: Array,
        offsets: Array,
        sizes: Array,
        direct: int = 0,
        spare: int = 0,
    ) -> None:
        self._file, self._numbers, self._offsets, self._sizes = file, numbers, offsets, sizes
        self._direct, self._process = direct, os.getpid()
        skews, lengths = offsets & _SECTOR - 1, sizes.copy()
        skews[direct:] = 0
        self._needed = sizes + skews
        lengths[:direct] = self._needed[:direct] + _SECTOR - 1 & -_SECTOR
        rooms = lengths + _LINE - 1 & -_LINE
        starts = rooms.cumsum()
        size = starts.item(-1) + spare
        starts -= rooms
        self.places, self.refused = starts + skews, False
        self._done, self._sent = np.zeros(len(sizes), bool), 0
        self._queue: aio.Queue | None = None
        if not file(numbers.item(0)).is_remote:
            with suppress(OSError):
                self._queue = aio.Queue.borrow(self, len(sizes))
        if self._queue is None:
            self.buffer = np.empty(size + _LINE, np.uint8)
            self.buffer = self.buffer[-self.buffer.ctypes.data % _LINE :]
            self.refused = bool(direct)
            return
        self.buffer = self._queue.buffer(size)
        self._requests = requests = np.zeros(len(sizes), aio.REQUEST)
        requests["tag"], requests["address"] = (
            np.arange(len(sizes)),
            starts + self.buffer.ctypes.data,
        )
        requests["size"], requests["offset"] = lengths, offsets - skews
        self._submit(self._queue, direct)

    def _stretches(self, start: int, stop: int) -> list[int]:
        """The bounds of the stretches of some ranges that are each from one file."""
        numbers = self._numbers[start:stop]
        return [start, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + start + 1).tolist(), stop]

    def _submit(self, queue: aio.Queue, stop: int) -> None:
        """Hand over the ranges before `stop`, of one kind, as far as the queue has room."""
        flags = os.O_RDONLY | (_DIRECT if self._sent < self._direct else 0)
        while self._sent < stop:
            bounds = self._stretches(self._sent, min(stop, self._sent + 1024))[: _MAX_OPEN + 1]
            requests, descriptors = self._requests[bounds[0] : bounds[-1]], []
            try:
                for number in self._numbers[bounds[:-1]].tolist():
                    descriptors.append(os.open(self._file(number).path, flags))
                requests["descriptor"] = np.repeat(descriptors, np.diff(bounds))
                self._sent += queue.submit(requests)
            except OSError:
                self.refused |= self._sent < self._direct
                self._sent = stop
            finally:
                for descriptor in descriptors:  # a request that has started holds its file
                    os.close(descriptor)
            if self._sent < bounds[-1]:
                return

    def _reap(self, queue: aio.Queue, least: int) -> None:
        tags, results = queue.reap(least)
        self._done[tags] = results >= self._needed[tags]

    def _submit_all(self, queue: aio.Queue, stop: int) -> None:
        while self._sent < stop:
            self._submit(queue, stop)
            if self._sent < stop:
                self._reap(queue, (queue.in_flight + 1) // 2)

    def _announce(self) -> None:
        """Have the disk start on the ranges that go through the cache, which come one by one."""
        offsets, sizes = self._offsets.tolist(), self._sizes.tolist()
        for start, stop in pairwise(self._stretches(self._direct, len(sizes))):
            with suppress(OSError):
                descriptor = os.open(self._file(self._numbers.item(start)).path, os.O_RDONLY)
                try:
                    for at in range(start, stop):
                        os.posix_fadvise(descriptor, offsets[at], sizes[at], os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)

    def _drain(self, queue: aio.Queue, cold: bool) -> int:
        """Submit and reap all. Returns the bytes that came from the disk into the cache."""
        self._submit_all(queue, self._direct)
        missed = 0
        if self._direct < len(self._sizes):
            before = bytes_from_disk()
            if cold:
                self._announce()
            self._submit_all(queue, len(self._sizes))
            missed = bytes_from_disk() - before
        while queue.in_flight:
            self._reap(queue, queue.in_flight)
        return missed

    def wait(self, cold: bool = False) -> int:
        """See the reads through, once. With `cold`, the disk hears of all before any is awaited.

        Returns how many pages had to come from the disk into the cache.
        """
        missed = 0
        if self._queue and self._process == os.getpid():
            with suppress(OSError):
                missed = self._drain(self._queue, cold)
            self.refused |= not self._done[: self._direct].all()
        if len(left := np.flatnonzero(~self._done)):
            before = bytes_from_disk()
            self._read_plainly(left, cold or self.refused)
            missed += bytes_from_disk() - before
        return missed // mmap.PAGESIZE

    def _read_plainly(self, left: Array, cold: bool) -> None:
        data, requests = self.buffer.data, []
        ranges = np.stack([self._offsets, self.places, self.places + self._sizes], 1)[left]
        for number, own in group(self._numbers[left]):
            targets = [(offset, data[start:stop]) for offset, start, stop in ranges[own].tolist()]
            requests.append((self._file(number), targets))
        requests[0][0].read_many(requests, cold=cold)
