"""Arrays that a machine's processes share, though their pickle is a few bytes.

A forked process shares them by itself. For any other, the first pickle moves them into a file in
memory, and names the descriptor that this process holds. Where that cannot be opened, as on another
machine or once the arrays are gone, the pickle loads as None and its owner computes them again.
"""

from __future__ import annotations

import os
import resource
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.storage.mapping import map_file

_MIN_SHARED = 1 << 16  # smaller arrays are not worth a descriptor
_SHARE_OF_DESCRIPTORS = 8  # one in this many at most, since a mix may have a thousand plans
_ALIGNMENT = 8

_descriptors: set[int] = set()


class _Handle(NamedTuple):
    """The path of a descriptor, its file's random name, and each array's place, dtype and shape."""

    path: str
    name: str
    size: int
    layout: list[tuple[int, str, tuple[int, ...]]]

    def _is_at(self, path: str) -> bool:
        return os.readlink(path) == f"/memfd:{self.name} (deleted)"

    def arrays(self) -> list[Array] | None:
        """Read-only mappings of the arrays, if they can be reached from here."""
        with suppress(OSError):
            if self._is_at(self.path):
                with open(self.path, "rb", buffering=0) as file:
                    same = self._is_at(f"/proc/self/fd/{file.fileno()}")  # it may have been reused
                    data = map_file(file.fileno(), self.size) if same else None
                if data is not None:
                    return [np.ndarray(shape, dtype, data, at) for at, dtype, shape in self.layout]
        return None


class Shared:
    """Holds `arrays`, which nobody changes. Look them up at each use, since they may move."""

    def __init__(self, arrays: Iterable[Array], handle: _Handle | None = None) -> None:
        self.arrays, self._handle = list(arrays), handle

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle is None and sum(array.nbytes for array in self.arrays) >= _MIN_SHARED:
            with suppress(OSError):
                self._share()
        return _borrow, (self._handle,)

    def _share(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if sys.platform != "linux" or len(_descriptors) >= limit // _SHARE_OF_DESCRIPTORS:
            return
        if not hasattr(os, "memfd_create"):  # in a Python built for an old C library
            return
        name, layout = f"colsnap-{os.urandom(16).hex()}", []
        descriptor = os.memfd_create(name)
        _descriptors.add(descriptor)
        weakref.finalize(self, _close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            for array in self.arrays:
                layout.append((file.tell(), array.dtype.str, array.shape))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-array.nbytes % _ALIGNMENT))
            size = file.tell()
        self._handle = _Handle(f"/proc/{os.getpid()}/fd/{descriptor}", name, size, layout)
        self.arrays = self._handle.arrays() or self.arrays


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def _borrow(handle: _Handle | None) -> Shared | None:
    arrays = handle and handle.arrays()
    return Shared(arrays, handle) if arrays else None
