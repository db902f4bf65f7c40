"""Linux's asynchronous reads, which take many requests in one call. These raise OSError.

Ending a kernel queue takes tens of milliseconds, and a fresh buffer costs a fault for each page.
So both are kept, and serve again once whatever borrowed them has been dropped.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
import sys
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from colsnap.codecs.tensors import Array

# These are `struct iocb` and `struct io_event` of <linux/aio_abi.h>. Zeros ask for a plain read.
REQUEST = np.dtype(
    [
        *[("tag", "i8"), ("flags", "i8"), ("opcode", "u4"), ("descriptor", "u4")],
        *[("address", "i8"), ("size", "i8"), ("offset", "i8"), ("unused", "V16")],
    ]
)
_EVENT = np.dtype([("tag", "i8"), ("request", "i8"), ("result", "i8"), ("unused", "i8")])

# The numbers of io_setup, io_destroy, io_getevents and io_submit, which the C library lacks.
_NUMBERS = {"x86_64": (206, 207, 208, 209), "aarch64": (0, 1, 4, 2)}.get(
    platform.machine() if sys.platform == "linux" else ""
)
_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT = range(4)
_SHALLOW, _DEEP = 32, 256  # by default a machine's queues may be 65,536 deep in all
_MAX_KEPT = 1 << 26
_HUGE_PAGE = 1 << 21

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.argtypes, _libc.syscall.restype = [ctypes.c_long] * 6, ctypes.c_long


def _call(which: int, *arguments: int) -> int:
    if _NUMBERS is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    while (result := _libc.syscall(_NUMBERS[which], *(*arguments, 0, 0, 0, 0)[:5])) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


class Queue:
    """A kernel queue and a buffer, for one borrower at a time.

    Attributes:
        in_flight: how many requests have yet to be reaped.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._context = depth, ctypes.c_ulong()
        self._events = np.empty(4 * depth, _EVENT)
        self._buffer = np.empty(0, np.uint8)
        self._borrower: weakref.ref[object] | None = None
        self._miscounted = True  # while in a call, so that one cut short by a Ctrl-C shows
        self.in_flight = 0

    @staticmethod
    def borrow(borrower: object, requests: int) -> Queue:
        """An idle queue, which is the borrower's for as long as that lives."""
        depth = _SHALLOW if requests <= _SHALLOW else _DEEP
        pool, queue = _pools[depth], None
        with suppress(IndexError):  # other threads are looking at the rest
            for _ in range(len(pool)):
                found = pool.pop()
                if found._borrower is None or found._borrower() is None:
                    queue = found
                    break
                pool.appendleft(found)
        queue = queue or Queue(depth)
        queue._borrower = weakref.ref(borrower)
        pool.append(queue)
        queue._empty()
        return queue

    def _empty(self) -> None:
        """See the end of whatever an earlier borrower left unfinished."""
        if self._miscounted:
            if context := self._context.value:
                self._context.value = 0
                _call(_DESTROY, context)
            _call(_SETUP, self._depth, ctypes.addressof(self._context))
            self.in_flight, self._miscounted = 0, False
        while self.in_flight:
            self.reap(self.in_flight)

    def buffer(self, size: int) -> Array:
        """At least `size` bytes that start on a page.

        They are mapped apart from the heap, so a read that outlives them can overwrite nothing.
        """
        if size <= len(self._buffer):
            return self._buffer
        region = mmap.mmap(-1, 1 << (size - 1).bit_length(), mmap.MAP_PRIVATE)
        if size >= _HUGE_PAGE // 2:
            with suppress(OSError):  # a kernel without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
        buffer = np.frombuffer(region, np.uint8)
        if size <= _MAX_KEPT:
            self._buffer = buffer
        return buffer

    def submit(self, requests: Array) -> int:
        """Start as many of some `REQUEST`s as there is room for. Returns how many that was."""
        first = requests.ctypes.data
        pointers = np.arange(first, first + requests.nbytes, REQUEST.itemsize)
        self._miscounted = True
        try:
            count = _call(_SUBMIT, self._context.value, len(requests), pointers.ctypes.data)
        except OSError as error:
            self._miscounted = False
            if error.errno == errno.EAGAIN and self.in_flight:
                return 0
            raise
        self.in_flight += count
        self._miscounted = False
        return count

    def reap(self, least: int) -> tuple[Array, Array]:
        """Wait for requests to end. Returns their tags, and the bytes read or else a negative."""
        events, most = self._events, len(self._events)
        self._miscounted = True
        count = _call(_GET_EVENTS, self._context.value, min(least, most), most, events.ctypes.data)
        self.in_flight -= count
        self._miscounted = False
        return events["tag"][:count], events["result"][:count]


_pools: dict[int, deque[Queue]] = {_SHALLOW: deque(), _DEEP: deque()}


def _forget_queues() -> None:
    for pool in _pools.values():
        pool.clear()


os.register_at_fork(after_in_child=_forget_queues)  # a child inherits no kernel queue
