"""Mappings, and reads by address across many of them at once.

The views here span the whole address space, gaps included, so they never leave this module.
Callers pass only addresses inside buffers that they hold a reference to.
"""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import resource
import time
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array

MAX_MAPPINGS = 30_000  # Linux allows a process 65,530, and its other libraries need some

_ORIGIN = mmap.PAGESIZE  # NumPy takes address 0 for "no data"
_SPAN = 1 << 48
_MAX_GATHERED = 1 << 14  # NumPy needs _SPAN times the item size to fit in 63 bits
_MAX_ANNOUNCED = 1 << 17  # Linux cuts a longer request down to the device's read-ahead

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_mapped: set[int] = set()


class _Region:
    """Memory that NumPy can view, and that lives as long as any such view."""

    def __init__(self, address: int, count: int, itemtype: str = "|u1") -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (count,),
            "strides": (1,),
            "typestr": itemtype,
        }


def map_file(descriptor: int, size: int) -> Array | None:
    """A read-only mapping that holds no descriptor, or None if there should be no more.

    `mmap.mmap` would keep a descriptor open before Python 3.13.
    """
    if not size or len(_mapped) >= MAX_MAPPINGS:
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        code = ctypes.get_errno()
        if code in (errno.ENOMEM, errno.ENODEV):
            return None
        raise OSError(code, os.strerror(code))
    region = _Region(address, size)
    _mapped.add(address)
    weakref.finalize(region, _unmap, address, size).atexit = False
    return np.asarray(region)


def _unmap(address: int, size: int) -> None:
    _mapped.discard(address)
    _libc.munmap(address, size)


_bytes = np.asarray(_Region(_ORIGIN, _SPAN))
_view = _bytes.data
_text: Any = (ctypes.c_char * _SPAN).from_address(_ORIGIN)
_writable = np.ndarray(_SPAN, np.uint8, _text)


def address_of(buffer: Array) -> int:
    """Where a buffer starts, as the functions here count addresses."""
    return int(buffer.__array_interface__["data"][0]) - _ORIGIN


@lru_cache(maxsize=4096)
def gatherer(dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> Callable[[Array], Array]:
    """A function that copies an array of this dtype and shape from each address, stacked."""
    size = dtype.itemsize * math.prod(shape)
    if 0 < size <= _MAX_GATHERED:
        items = np.asarray(_Region(_ORIGIN, _SPAN, f"|V{size}"))
        row, frombuffer = np.dtype((dtype, shape)), np.frombuffer
        return lambda addresses: frombuffer(items[addresses], row)

    def gather_large(addresses: Array) -> Array:
        rows = np.empty((len(addresses), size), np.uint8)
        for row, address in enumerate(addresses.tolist() if size else ()):
            rows[row] = _bytes[address : address + size]
        return np.ndarray((len(addresses), *shape), dtype, rows)

    return gather_large


def are_set(addresses: Array) -> Array:
    """The byte at each address, as a bool."""
    return _bytes[addresses].view(bool)


def mark(addresses: Array) -> None:
    """Set the byte at each address."""
    _writable[addresses] = 1


def copies(addresses: Array, sizes: Array) -> list[bytes]:
    """A copy of each range."""
    ends = (addresses + sizes).tolist()
    return [_text[start:end] for start, end in zip(addresses.tolist(), ends, strict=True)]


def windows(addresses: Array, sizes: Array) -> list[memoryview]:
    """Each range in place. These keep nothing alive, so use them at once and drop them."""
    ends = (addresses + sizes).tolist()
    return [_view[start:end] for start, end in zip(addresses.tolist(), ends, strict=True)]


def announce(address: int, size: int) -> None:
    """Start reading a mapped range from disk, without waiting for it."""
    end = address + _ORIGIN + size
    for start in range(address + _ORIGIN - address % mmap.PAGESIZE, end, _MAX_ANNOUNCED):
        _libc.madvise(start, min(_MAX_ANNOUNCED, end - start), mmap.MADV_WILLNEED)


def announce_all(addresses: Array, sizes: Array) -> None:
    """`announce` each range, merging those that touch the same page."""
    if not addresses.size:
        return
    order = addresses.argsort()
    starts = addresses[order]
    ends = np.maximum.accumulate(starts + sizes[order])
    apart = np.flatnonzero(starts[1:] - ends[:-1] >= mmap.PAGESIZE)
    starts, ends = starts[np.append(0, apart + 1)], ends[np.append(apart, -1)]
    for start, size in zip(starts.tolist(), (ends - starts).tolist(), strict=True):
        announce(start, size)


class DiskWatch:
    """Tells whether reads are waiting for the disk, at next to no cost while they are not.

    Asking the kernel about each page would cost as much as reading it. So this watches the
    process's own count of disk reads, which announcing raises too if pages were missing.
    """

    _PATIENCE = 32
    _INTERVAL = 0.002

    def __init__(self) -> None:
        self._usage = resource.getrusage(resource.RUSAGE_SELF)
        self._patience = 2  # the first read assumes the worst
        self._next_look = 0.0

    def is_cold(self) -> bool:
        """Whether the next read should announce its ranges first."""
        if self._patience <= 0 and time.perf_counter() < self._next_look:
            return False
        before, now = self._usage, resource.getrusage(resource.RUSAGE_SELF)
        self._usage, self._next_look = now, time.perf_counter() + self._INTERVAL
        if now.ru_majflt != before.ru_majflt or now.ru_inblock != before.ru_inblock:
            self._patience = self._PATIENCE
        else:
            self._patience -= 1
        return self._patience > 0
