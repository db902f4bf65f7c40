"""Mappings, and reads by address across many of them at once.

The views here span the whole address space, gaps included, so they never leave this module.
Callers pass only addresses inside buffers that they hold a reference to.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array

MAX_MAPPINGS = 30_000  # Linux allows a process 65,530, and its other libraries need some

_ORIGIN = mmap.PAGESIZE  # NumPy takes address 0 for "no data"
_SPAN = 1 << 48
_MAX_GATHERED = 1 << 14  # NumPy needs _SPAN times the item size to fit in 63 bits

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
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
