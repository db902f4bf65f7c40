"""A seekable file over bytes that are read by the range."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

from colsnap.codecs.tensors import Array
from colsnap.errors import CorruptError, Error, UsageError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_STEP = 1 << 15  # reads end at multiples of this, as the pieces of compressed rows do
_MAX_AHEAD = 1 << 23


def open_ranges(read: Callable[[int, int], Array], size: int) -> BinaryIO:
    """A buffered file of `size` bytes, which `read(start, stop)` gives."""
    return _File(_RawFile(read, size), 4096)  # a buffer makes the smallest reads quick


class _File(io.BufferedReader):
    """Reports a failed `readinto` a second time, from the next `seek`.

    soundfile can raise nothing from a read, and would return a recording that is cut short. But it
    seeks after each read, and does raise when that fails.
    """

    _failure: Error | None = None

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        try:
            return super().readinto(buffer)
        except Error as error:
            self._failure = error
            raise

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if failure := self._failure:
            self._failure = None
            raise failure
        return super().seek(offset, whence)


class _RawFile(io.RawIOBase):
    """Reads ahead by half of what has been read since the last jump.

    So a few bytes cost little, and playing a file from a bucket takes few requests.
    """

    mode = "rb"

    def __init__(self, read: Callable[[int, int], Array], size: int) -> None:
        self._read, self._size = read, size
        self._position = self._streak_start = self._held_start = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise UsageError(f"whence must be 0, 1 or 2, found {whence}")
        position = operator.index(offset) + (0, self._position, self._size)[whence]
        if position < 0 and whence == os.SEEK_SET:
            raise UsageError(f"cannot seek to {position}, before the start of the file")
        position = max(0, position)  # as BytesIO does
        # Decoders skip a header or step back a little, which is still reading in order.
        if abs(position - self._position) > _STEP:
            self._streak_start = position
        else:
            self._streak_start += position - self._position
        self._position = position
        return position

    def _next(self, count: int) -> memoryview:
        """Up to `count` bytes from the position. Fewer where those that are held end."""
        start, stop = self._position, min(self._size, self._position + count)
        if start >= stop:
            return memoryview(b"")
        if not 0 <= start - self._held_start < len(self._held):
            end = stop + min(_MAX_AHEAD, (start - self._streak_start) // 2)
            try:
                held = self._read(start, min(self._size, end + -end % _STEP))
            except CorruptError:  # the damage may lie in what nobody has asked for
                held = self._read(start, stop)
            self._held, self._held_start = held.data, start
        found = self._held[start - self._held_start : stop - self._held_start]
        self._position += len(found)
        if self._position == self._held_start + len(self._held):
            self._held = memoryview(b"")
        return found

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        found = self._next(len(target))
        target[: len(found)] = found
        return len(found)

    def readall(self) -> bytes:
        return b"".join((self._next(self._size), self._next(self._size)))

    def close(self) -> None:
        self._held = memoryview(b"")
        super().close()
