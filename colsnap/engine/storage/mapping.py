"""Read-only mappings of files, within what the process can afford."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import sys
import weakref
from functools import partial

import numpy as np

from colsnap.codecs.tensors import Array

MAX_MAPPINGS = 30_000  # Linux allows a process 65,530, and its other libraries need some
MAX_COPIED = 1 << 26  # past those mappings, this many bytes of small files are held in memory
_SMALL_FILE = 1 << 15

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
# For each mapping, a weak reference that forgets it, with one that unmaps it and its size.
_mapped: dict[object, tuple[object, int]] = {}
_copied = [0]
_mapped_at_most = [0]  # bytes; only `_has_room` ever lowers it


class Region:
    """Memory that NumPy can view and not write to, and that lives as long as any such view."""

    def __init__(self, address: int, count: int, itemtype: str = "|u1") -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (count,),
            "strides": (1,),
            "typestr": itemtype,
        }


class _Reference(weakref.ref[Region]):
    _as_parameter_ = 0  # a callback is given its reference, which ctypes must be able to pass


def map_file(descriptor: int, size: int) -> Array | None:
    """A mapping that holds no descriptor, or None if there should be no more.

    `mmap.mmap` would keep a descriptor open before Python 3.13.
    """
    if not size or not _has_room(size):
        return None
    if len(_mapped) >= MAX_MAPPINGS:
        return _copy(descriptor, size)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        code = ctypes.get_errno()
        if code in (errno.ENOMEM, errno.ENODEV):
            return None
        raise OSError(code, os.strerror(code))
    region = Region(address, size)
    # Both callbacks are C functions, so a Ctrl-C cannot land in one and be lost with the mapping.
    unmapper = _Reference(region, partial(_libc.munmap, address, size))
    _mapped[_Reference(region, _mapped.pop)] = unmapper, size
    _mapped_at_most[0] += size
    return np.asarray(region)


def _copy(descriptor: int, size: int) -> Array | None:
    """A small file in memory, which serves as a mapping does."""
    if size > _SMALL_FILE or _copied[0] + size > MAX_COPIED:
        return None
    data = np.frombuffer(os.pread(descriptor, size, 0), np.uint8)
    _copied[0] += size
    weakref.finalize(data, _uncount, size).atexit = False
    return data


def _uncount(size: int) -> None:
    _copied[0] -= size


def _has_room(size: int) -> bool:
    """Under `ulimit -v`, mappings take at most a quarter of what the program has left free."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY or sys.platform != "linux":
        return True
    with open("/proc/self/statm", "rb") as status:
        used = int(status.read().split()[0]) * mmap.PAGESIZE
    if 3 * _mapped_at_most[0] + 4 * size > limit - used:  # counting takes long, so only now
        _mapped_at_most[0] = sum(size for _, size in list(_mapped.values()))
    mapped = _mapped_at_most[0]
    return 4 * (mapped + size) <= limit - (used - mapped)
