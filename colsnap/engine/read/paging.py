"""Tells the disk about a batch's ranges before they are read, when that helps.

A page fault waits for the disk, and reads far more than was asked for. Announced ranges are read
together and exactly. But announcing costs more than reading what is in memory, and so would asking
the kernel what is. So a major fault starts the announcing, and it goes on while it causes reads.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import numpy as np

from colsnap.codecs.chunk import expand, merged
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory
from colsnap.engine.storage.transfers import bytes_from_disk, major_faults

T = TypeVar("T")

_MAX_ANNOUNCED = 1 << 17  # Linux cuts a longer request down to the device's read-ahead
_MAX_GAP = 1 << 14  # reading across a gap this small is cheaper than another request
_COLD, _POPULATE_READ = 20, 22  # Linux's numbers, which Python has no names for
_MIN_HUGE = 1 << 22
_SAMPLE = 24  # ranges that are tried first, to see whether the rest are worth announcing
_PATIENCE = 8  # reads that may find everything in memory before announcing stops
_LOOK_INTERVAL = 0.002


def announce_range(address: int, size: int) -> None:
    """Start reading a mapped range from the disk, without waiting for it."""
    end = address + size
    for at in range(address - address % mmap.PAGESIZE, end, _MAX_ANNOUNCED):
        memory.advise(at, min(_MAX_ANNOUNCED, end - at), mmap.MADV_WILLNEED)


def announce_ranges(addresses: Array, sizes: Array) -> None:
    """`announce_range` for several, of which there is at least one."""
    if sizes[sizes.argmax()] > _MAX_ANNOUNCED:
        counts = -(-sizes // _MAX_ANNOUNCED)
        skipped = expand(np.zeros_like(counts), counts) * _MAX_ANNOUNCED
        addresses = addresses.repeat(counts) + skipped
        sizes = np.minimum(sizes.repeat(counts) - skipped, _MAX_ANNOUNCED)
    memory.advise_all(addresses, sizes, mmap.MADV_WILLNEED)


def populate(mapping: Array, offset: int, size: int, huge: bool) -> None:
    """Fault in a stretch of a mapped file. That is twice as fast as announcing its small pages.

    With `huge` pages it takes a third of the time again, and reads up to two of them too many.
    """
    address = memory.address_of(mapping)
    if huge := huge and size >= _MIN_HUGE:
        memory.advise(address, len(mapping), mmap.MADV_HUGEPAGE)
    memory.advise(address + offset, size, _POPULATE_READ)
    if huge:  # or any later fault would read as much
        memory.advise(address, len(mapping), mmap.MADV_NOHUGEPAGE)


def retire(addresses: Array, sizes: Array) -> None:
    """Make mapped ranges the first to go. The kernel would rather drop what is yet to be read."""
    if sys.platform == "linux":
        memory.advise_all(addresses, sizes, _COLD)


class DiskAdvice:
    """Announces the reads of one table while they are cold. Threads may share it: it only hints.

    Attributes:
        has_missed: whether any read has had to go to the disk.
    """

    def __init__(self) -> None:
        self.has_missed = False
        self._faults, self._next_look = major_faults(), 0.0
        self._patience = 2  # the first reads assume the worst

    def is_cold(self, peek: bool = False) -> bool:
        """Whether the next read should announce its ranges first. A `peek` asks for no read."""
        if self._patience > 0:
            self._patience -= not peek
            return True
        if perf_counter() < self._next_look:
            return False
        before, self._faults = self._faults, major_faults()
        self._next_look = perf_counter() + _LOOK_INTERVAL
        self._patience = int(peek and self._faults != before)
        return self._faults != before

    def idle_time(self) -> float:
        """About how many seconds ago the table was last read."""
        return perf_counter() - self._next_look

    def missed(self) -> None:
        """Take in that a read has had to go to the disk."""
        self.has_missed, self._patience = True, _PATIENCE
        self._next_look = perf_counter()

    def announce(self, address: int, size: int) -> None:
        """`announce_range`, and take in whether that had to go to the disk."""
        self._caused_reads(announce_range, address, size)

    def announce_all(self, addresses: Array, sizes: Array, every: bool = False) -> None:
        """`announce` the ranges: `every` one, or else none if a sample of them is in memory."""
        sample = slice(None, None, len(addresses) // _SAMPLE + 1)
        if not len(addresses) or not (
            every or self._caused_reads(announce_ranges, addresses[sample], sizes[sample])
        ):
            return
        self._caused_reads(announce_ranges, *merged(addresses, sizes, _MAX_GAP))

    def _caused_reads(self, announce: Callable[[T, T], None], where: T, size: T) -> bool:
        before = bytes_from_disk()
        announce(where, size)
        if bytes_from_disk() == before:
            return False
        self.missed()
        return True
