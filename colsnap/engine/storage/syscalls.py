"""System calls that Python lacks or leaves half done, for `storage` alone. These raise OSError."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_MAX_PIECES = 1024  # IOV_MAX on Linux and macOS
_MAX_READ = 1 << 30  # macOS refuses 2 GiB
_WRITE_STEP = 4 << 20
# How volumes say that they lack a call: on macOS, SMB has the first, WebDAV EINVAL and ZFS ENOTTY.
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, errno.ENOSYS)
_libc = ctypes.CDLL(None, use_errno=True)


def read_into(descriptor: int, offset: int, buffer: memoryview) -> int:
    """Fill the buffer from an offset, as far as the file goes. Returns how far that was."""
    done = 0
    while done < len(buffer):
        count = os.preadv(descriptor, [buffer[done : done + _MAX_READ]], offset + done)
        if not count:
            break
        done += count
    return done


def write(descriptor: int, pieces: Iterable[Any]) -> None:
    """Write all of some buffers."""
    for group in _groups(pieces):
        while group:
            written = os.writev(descriptor, group)
            while group and written >= len(group[0]):
                written -= len(group.pop(0))
            if written:
                group[0] = group[0][written:]
        _start_writeback(descriptor)


def _groups(pieces: Iterable[Any]) -> Iterator[list[memoryview]]:
    """The pieces, in lists for one `writev` each.

    Lists end on round offsets, so that the kernel can cache the file in huge pages.
    """
    group: list[memoryview] = []
    room = _WRITE_STEP
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest):
            group.append(rest[:room])
            rest, room = rest[room:], room - len(group[-1])
            if not room or len(group) == _MAX_PIECES:
                yield group
                group, room = [], room or _WRITE_STEP
    if group:
        yield group


def _start_writeback(descriptor: int) -> None:
    """Have the disk work while more is copied, instead of all at the sync. Only a hint."""
    if sys.platform == "linux":
        everything, write = ctypes.c_int64(0), 2
        _libc.sync_file_range(descriptor, everything, everything, write)


def allocate(descriptor: int, offset: int, size: int) -> None:
    """Take room on the disk, where the volume can.

    Elsewhere, as on NFS 3, `posix_fallocate` would write zeros over what others are writing.
    """
    span = ctypes.c_int64(offset), ctypes.c_int64(size)
    failed = hasattr(_libc, "fallocate") and _libc.fallocate(descriptor, 0, *span)
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code))


def sync(descriptor: int) -> None:
    """Wait until what was written would survive a power cut, as far as the volume can tell."""
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # after a real failure, fsync could seem to succeed
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network volumes cannot sync a folder. Their server has each name once it is made.
        if error.errno not in _UNSUPPORTED or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise


def exchange(one: str, other: str) -> bool:
    """Swap what two absolute paths name, in one step. False if that did not work here."""
    first, second, swap = os.fsencode(one), os.fsencode(other), 2  # the flag is 2 on both systems
    if hasattr(_libc, "renameat2"):  # Linux; absolute paths need no folder descriptors
        return bool(_libc.renameat2(-1, first, -1, second, swap) == 0)
    return hasattr(_libc, "renamex_np") and _libc.renamex_np(first, second, swap) == 0
