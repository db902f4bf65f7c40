"""Rows as they are stored, wherever they lie: what a form rebuilds a batch from."""

from __future__ import annotations

from functools import cache
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from colsnap.codecs.chunk import end_to_end, offsets_of, split
from colsnap.codecs.tensors import Array

SHORT_BYTES = 64  # a shard's footer is longer, so this much can be read from wherever a row starts
_MIN_SHORT_ROWS = 48


class StoredRows(Protocol):
    """Checked rows, in whichever of three shapes a form wants them."""

    def __len__(self) -> int: ...

    def items(self) -> Array:
        """All rows end to end, as one flat array of the column's items."""

    def arrays(self) -> list[Array]:
        """Each row as a flat array."""

    def strings(self, text: bool) -> list[Any]:
        """Each row as `str` if `text`, or else as `bytes`."""


class Contiguous:
    """Rows that lie end to end in `values`, between `offsets` if they differ in size."""

    def __init__(self, count: int, values: Array, offsets: Any = None) -> None:
        self._count, self._values, self._offsets = count, values, offsets

    def __len__(self) -> int:
        return self._count

    def items(self) -> Array:
        return self._values

    def arrays(self) -> list[Array]:
        return split(self._values, self._offsets)

    def strings(self, text: bool) -> list[Any]:
        values, offsets = self._values, self._offsets
        sizes = offsets[1:] - offsets[:-1]
        if width := short_width(sizes):
            data = b"".join((values.data, bytes(width)))
            windows = np.ndarray(len(values) + 1, f"V{width}", data, 0, (1,))
            padded = windows[offsets[:-1]].view(np.uint8).reshape(-1, width)
            if (found := short_strings(padded, sizes, text)) is not None:
                return found
        if len(values) < len(sizes) << 10:  # short rows are quicker to cut from one copy
            found = split(values.tobytes(), offsets)
        else:
            found = list(map(memoryview.tobytes, split(values.data, offsets)))
        return list(map(bytes.decode, found)) if text else found


class Scattered:
    """Rows that each have a buffer of `sizes` bytes. All that it gives is a copy.

    The buffers hold items of `stored`, which may be narrower than the column's `dtype`.
    """

    def __init__(
        self, buffers: Any, sizes: Array, stored: np.dtype[Any], dtype: np.dtype[Any]
    ) -> None:
        self._buffers, self._sizes, self._stored, self._dtype = buffers, sizes, stored, dtype

    def __len__(self) -> int:
        return len(self._sizes)

    def buffers(self) -> Any:
        """Each row's stored bytes, in place."""
        return self._buffers

    def items(self) -> Array:
        return end_to_end(self.buffers(), self._stored).astype(self._dtype, copy=False)

    def arrays(self) -> list[Array]:
        return split(self.items(), offsets_of(self._sizes // self._stored.itemsize))

    def strings(self, text: bool) -> list[Any]:
        buffers = self.buffers()
        return list(map(str, buffers, repeat("utf-8")) if text else map(bytes, buffers))


def short_width(sizes: Array) -> int:
    """How many bytes of each row `short_strings` needs, or 0 where it would not pay."""
    width = sizes.item(sizes.argmax()) if len(sizes) >= _MIN_SHORT_ROWS else 0
    return width if width <= SHORT_BYTES else 0


def short_strings(padded: Array, sizes: Array, text: bool) -> list[Any] | None:
    """Rows of `bytes` or `str`, from a row of `padded` that starts with each. This overwrites it.

    NumPy makes them all in one call, but takes a NUL for padding, so rows with one give None.
    """
    width, kind = padded.shape[1], "S"
    padded &= _masks(width).take(sizes, 0)
    if np.count_nonzero(padded) != sum(sizes.tolist()):
        return None
    if text and padded.item(padded.argmax()) < 128:
        padded, kind, text = padded.astype(np.uint32), "U", False
    found: list[Any] = padded.view(f"{kind}{width}").ravel().tolist()
    return list(map(bytes.decode, found)) if text else found


@cache
def _masks(width: int) -> Array:
    """Row `n` keeps the first `n` of `width` bytes."""
    return np.tri(width + 1, width, -1, np.uint8) * np.uint8(255)
