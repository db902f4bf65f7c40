"""Read-only mappings of files, within what the process can afford."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import sys
import weakref

import numpy as np

from colsnap.codecs.tensors import Array

MAX_MAPPINGS = 30_000  # Linux allows a process 65,530, and its other libraries need some

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_sizes: dict[int, int] = {}  # of each mapping, by its address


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


def map_file(descriptor: int, size: int) -> Array | None:
    """A mapping that holds no descriptor, or None if there should be no more.

    `mmap.mmap` would keep a descriptor open before Python 3.13.
    """
    if not size or len(_sizes) >= MAX_MAPPINGS or not _has_room(size):
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        code = ctypes.get_errno()
        if code in (errno.ENOMEM, errno.ENODEV):
            return None
        raise OSError(code, os.strerror(code))
    region = Region(address, size)
    _sizes[address] = size
    weakref.finalize(region, _unmap, address, size).atexit = False
    return np.asarray(region)


def _has_room(size: int) -> bool:
    """Under `ulimit -v`, mappings take at most a quarter of what the program has left free."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY or sys.platform != "linux":
        return True
    with open("/proc/self/statm", "rb") as status:
        used = int(status.read().split()[0]) * mmap.PAGESIZE
    mapped = sum(_sizes.values())
    return 4 * (mapped + size) <= limit - (used - mapped)


def _unmap(address: int, size: int) -> None:
    _sizes.pop(address, None)
    _libc.munmap(address, size)
