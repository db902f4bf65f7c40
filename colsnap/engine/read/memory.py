"""Reads by address, which lets one NumPy call fetch rows from many mappings.

It works through read-only views of the whole address space, gaps included. Printing one would
touch a gap and kill the process, so no variable holds one: only their bound methods are kept.
Callers pass only addresses inside buffers that they hold a reference to.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.storage.mapping import Region

MIN_TOUCHED = 32  # for fewer rows, touching costs more than it saves
MAX_TOUCHED = 1 << 13  # more would push each other out of the cache

_ORIGIN = mmap.PAGESIZE  # NumPy takes address 0 for "no data"
_SPAN = 1 << 48
_MAX_GATHERED = 1 << 14  # NumPy needs _SPAN times the item size to fit in 63 bits

_PROCESS_MADVISE, _PIDFD_SELF, _MAX_RANGES = 440, -10000, 1024  # from Linux's headers

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _indexer(itemtype: str) -> Callable[[Any], Array]:
    """What gives the item of this type at each of some addresses."""
    return np.asarray(Region(_ORIGIN, _SPAN, itemtype)).__getitem__


_bytes_at = _indexer("|u1")
_buffer: Any = np.asarray(Region(_ORIGIN, _SPAN)).data  # a memoryview prints only its own address
_copy_of: Any = (ctypes.c_char * _SPAN).from_address(_ORIGIN).__getitem__


def address_of(buffer: Array) -> int:
    """Where a buffer starts, as the functions here count addresses."""
    return int(buffer.__array_interface__["data"][0]) - _ORIGIN


@lru_cache(maxsize=4096)
def gatherer(dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> Callable[[Array], Array]:
    """A function that copies an array of this dtype and shape from each address, stacked."""
    size = dtype.itemsize * math.prod(shape)
    if 0 < size <= _MAX_GATHERED:
        items_at, row, frombuffer = _indexer(f"|V{size}"), np.dtype((dtype, shape)), np.frombuffer
        return lambda addresses: frombuffer(items_at(addresses), row)

    def gather_large(addresses: Array) -> Array:
        rows = np.empty((len(addresses), size), np.uint8)
        for row, address in enumerate(addresses.tolist() if size else ()):
            rows[row] = _bytes_at(slice(address, address + size))
        return np.ndarray((len(addresses), *shape), dtype, rows)

    return gather_large


def taker(dtype: np.dtype[Any], shape: tuple[int, ...], skew: int = 0) -> Callable[[Array], Array]:
    """`gatherer` for rows that lie whole rows apart: it takes `(address - skew) // size`.

    This view is contiguous, so NumPy's `take` reads it in place, several times quicker.
    """
    rows = (_SPAN - skew) // (dtype.itemsize * math.prod(shape))
    take = np.ndarray((rows, *shape), dtype, _buffer, skew).take
    return lambda places: take(places, 0)


_LINE_TAKERS = {shift: taker(np.dtype(np.uint8), (1 << shift,)) for shift in range(4, 13)}


def lines(addresses: Array, sizes: Array) -> tuple[Array, Array]:
    """One copy of some ranges, made with no work for each, and where each starts in it.

    It copies whole aligned lines, which never leave a page. So there are gaps between the ranges.
    """
    shift = min(12, max(4, (int(sizes.sum()) // (4 * len(sizes))).bit_length()))
    firsts, skews = addresses >> shift, addresses & (1 << shift) - 1
    counts = (skews + sizes + (1 << shift) - 1) >> shift
    ends = counts.cumsum()
    starts = ends - counts
    places = (firsts - starts).repeat(counts)
    places += np.arange(len(places))
    return _LINE_TAKERS[shift](places).ravel(), (starts << shift) + skews


def touch(addresses: Array) -> None:
    """Bring a byte from each address into the processor's cache.

    This loop is tight enough for the processor to wait for many at once. A gather's is not.
    """
    if addresses.shape[-1] >= MIN_TOUCHED:
        _bytes_at(addresses.ravel()[:MAX_TOUCHED])


def advise(address: int, size: int, advice: int) -> None:
    """`madvise` on a mapped range."""
    skew = address % mmap.PAGESIZE
    _libc.madvise(address + _ORIGIN - skew, size + skew, advice)


def advise_all(addresses: Array, sizes: Array, advice: int) -> None:
    """`advise` each range: in one call where Linux allows it, which lets it batch the requests."""
    skews = addresses % mmap.PAGESIZE
    ranges = np.stack([addresses + _ORIGIN - skews, sizes + skews], 1)
    for start in range(0, len(ranges), _MAX_RANGES):
        some = ranges[start : start + _MAX_RANGES]
        call = (_PROCESS_MADVISE, _PIDFD_SELF, some.ctypes.data, len(some), advice, 0)
        if sys.platform != "linux" or _libc.syscall(*map(ctypes.c_long, call)) < 0:
            for address, size in some.tolist():
                _libc.madvise(address, size, advice)


def are_set(addresses: Array) -> Array:
    """The byte at each address, as a bool."""
    return _bytes_at(addresses).view(bool)


def copies(addresses: Array, sizes: Array) -> list[bytes]:
    """A copy of each range."""
    return list(map(_copy_of, map(slice, addresses.tolist(), (addresses + sizes).tolist())))


def in_place(addresses: Array, sizes: Array) -> list[memoryview]:
    """Each range in place. These keep nothing alive, so use them at once and drop them."""
    ends = (addresses + sizes).tolist()
    return [_buffer[start:end] for start, end in zip(addresses.tolist(), ends, strict=True)]
