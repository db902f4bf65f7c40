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
    file should be neighbours. With `cold`, the disk hears of the rest at once too, since they will
    be read one after another. `spare` bytes after the last may be read from the buffer.

    Attributes:
        buffer: valid for as long as this object lives.
        places: where each range lies in it.
        refused: whether the system has turned a direct read down.
        lost: whether a file has failed to open.
    """

    def __init__(
        self,
        file: Callable[[int], Location],
        numbers: Array,
        offsets: Array,
        sizes: Array,
        direct: int = 0,
        cold: bool = False,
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
        self.places, self.refused, self.lost = starts + skews, False, False
        self._done, self._sent, self._missed = np.zeros(len(sizes), bool), 0, 0
        self._queue: aio.Queue | None = None
        local = not file(numbers.item(0)).is_remote
        if local:
            with suppress(OSError):
                self._queue = aio.Queue.borrow(self, len(sizes))
        if self._queue:
            self.buffer = self._queue.buffer(size)
            self._requests = requests = np.zeros(len(sizes), aio.REQUEST)
            requests["tag"], requests["offset"] = np.arange(len(sizes)), offsets - skews
            requests["address"], requests["size"] = starts + self.buffer.ctypes.data, lengths
            self._submit(self._queue, direct)
        else:
            self.buffer = np.empty(size + _LINE, np.uint8)
            self.buffer = self.buffer[-self.buffer.ctypes.data % _LINE :]
            self.refused = bool(direct)
        if local and (cold or self.refused):
            self._announce(0 if self.refused else direct)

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

    def _announce(self, first: int) -> None:
        """Have the page cache start on the ranges from `first` on."""
        if first == len(self._sizes) or not hasattr(os, "posix_fadvise"):
            return
        offsets, sizes, before = self._offsets.tolist(), self._sizes.tolist(), bytes_from_disk()
        for start, stop in pairwise(self._stretches(first, len(sizes))):
            try:
                descriptor = os.open(self._file(self._numbers.item(start)).path, os.O_RDONLY)
                try:
                    for at in range(start, stop):
                        os.posix_fadvise(descriptor, offsets[at], sizes[at], os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)
            except OSError:
                self.lost = True
        self._missed += bytes_from_disk() - before

    def wait(self) -> int:
        """See the reads through, once. Returns how many pages the cache had to get for them."""
        before, queue = bytes_from_disk(), self._queue
        if queue and self._process == os.getpid():
            with suppress(OSError):
                self._submit_all(queue, self._direct)
                before = bytes_from_disk()
                self._submit_all(queue, len(self._sizes))
                while queue.in_flight:
                    self._reap(queue, queue.in_flight)
            self.refused |= not self._done[: self._direct].all()
        if len(left := np.flatnonzero(~self._done)):
            self._read_plainly(left)
        return (self._missed + bytes_from_disk() - before) // mmap.PAGESIZE

    def _read_plainly(self, left: Array) -> None:
        data, requests = self.buffer.data, []
        ranges = np.stack([self._offsets, self.places, self.places + self._sizes], 1)[left]
        for number, own in group(self._numbers[left]):
            targets = [(offset, data[start:stop]) for offset, start, stop in ranges[own].tolist()]
            requests.append((self._file(number), targets))
        requests[0][0].read_many(requests)
