"""One value of one element, to be read in parts: what `Source.leaf` gives.

A source that can reach the value's items by the range gives `Ranged`, which reads nothing until it
is asked. Any other gives `Loaded`. A view of whole elements passes on the leaf of its source.
"""

from __future__ import annotations

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.forms import form_of
from colsnap.codecs.tensors import Array, Ragged, Sparse
from colsnap.engine.read.leaf_file import open_ranges
from colsnap.errors import CorruptError, RangeError, UsageError
from colsnap.index import keys
from colsnap.index.picks import Picks, as_array

Bounds: TypeAlias = tuple[int, int]  # a start and a stop


class Leaf(ABC):
    """A value that may not have been read yet."""

    @abstractmethod
    def whole(self, copy: bool) -> Any:
        """The value."""

    def part(self, key: object, copy: bool) -> Any:
        """`value[key]`, along the first dimension. A part of None is None."""
        if (value := self.whole(False)) is None:
            return None
        return _part_of(value, _rows(key, _length_of(value)))

    @abstractmethod
    def open(self) -> BinaryIO | None:
        """A file over a value that is stored as bytes or text. None for None."""


class Loaded(Leaf):
    """A value of `column` that is in memory, and the caller's own."""

    def __init__(self, value: Any, column: Column) -> None:
        self._value, self._column = value, column

    def whole(self, copy: bool) -> Any:
        return self._value

    def open(self) -> BinaryIO | None:
        value = self._value
        return None if value is None else io.BytesIO(form_of(self._column).encode(value))


class Ranged(Leaf):
    """A value of `column` whose items, in the given `shape`, can be read by the range.

    Args:
        items: reads ranges of items, none of them empty. Its arrays are read-only or new.
        grain: how many items a read brings at least, so that a smaller gap is not worth leaving.
    """

    def __init__(
        self,
        column: Column,
        shape: tuple[int, ...],
        items: Callable[[Sequence[Bounds]], list[Array]],
        grain: int,
    ) -> None:
        self._column, self._shape, self._items, self._grain = column, shape, items, grain
        self._width = math.prod(shape[1:])

    def whole(self, copy: bool) -> Any:
        rows = self._span(0, self._shape[0] if self._shape else 1)
        if self._column.stored_as == "numbers":
            return _owned(rows if self._shape else rows[0], copy)
        try:
            return form_of(self._column).row(rows.data)
        except ValueError as error:
            raise CorruptError(f"a stored value is no {self._column}: {error}") from None

    def part(self, key: object, copy: bool) -> Any:
        # Only a whole text tells where a character is, and only a whole blob where a row is.
        if self._column.stored_as not in ("numbers", "bytes") or not self._shape:
            return super().part(key, copy)
        rows = _rows(key, self._shape[0])
        if isinstance(rows, range):
            found = self._sliced(rows)
        elif rows.ndim:
            found = self._picked(rows.ravel()).reshape(rows.shape + self._shape[1:])
        else:
            found = self._span(int(rows), int(rows) + 1)[0]
        if self._column.stored_as == "bytes":
            return found.tobytes() if found.ndim else int(found)
        return _owned(found, copy)

    def open(self) -> BinaryIO:
        return open_ranges(self._span, self._shape[0])

    def _span(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self._shape[1:])
        if start == stop or not self._width:
            return np.empty(shape, self._column.item_dtype)
        return self._items([(start * self._width, stop * self._width)])[0].reshape(shape)

    def _sliced(self, rows: range) -> Array:
        if rows.step == 1:
            return self._span(rows.start, rows.stop)
        if (abs(rows.step) - 1) * self._width >= self._grain:
            return self._picked(as_array(rows))
        low, high = sorted((rows[0], rows[-1]))
        return self._span(low, high + 1)[:: rows.step].copy()

    def _picked(self, rows: Array) -> Array:
        width, dtype = self._width, self._column.item_dtype
        found = np.empty((len(rows), width), dtype)
        if found.size:
            order = rows.argsort()
            rows = rows[order]
            apart = np.flatnonzero((rows[1:] - rows[:-1] - 1) * width >= self._grain) + 1
            runs = list(pairwise([0, *apart.tolist(), len(rows)]))
            bounds = [(rows.item(a) * width, (rows.item(b - 1) + 1) * width) for a, b in runs]
            for (a, b), items in zip(runs, self._items(bounds), strict=True):
                if b - a == 1:
                    found[order.item(a)] = items
                else:
                    found[order[a:b]] = items.reshape(-1, width)[rows[a:b] - rows.item(a)]
        return found.reshape(len(rows), *self._shape[1:])


def _owned(found: Any, copy: bool) -> Any:
    if found.ndim and (not found.flags.aligned or (copy and not found.flags.writeable)):
        return found.copy()  # a raw row among compressed ones may start at any byte
    return found


def stored_length(value: Any) -> int:
    """A value's entry in `lengths`: the first dimension, a text's bytes, and 0 for a None."""
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass"))  # which JSON may hold
    return 0 if value is None else _length_of(value)


def _length_of(value: Any) -> int:
    """The size of a value's first dimension."""
    if isinstance(value, bytes | str | list):
        return len(value)
    if isinstance(value, np.ndarray | Ragged | Sparse) and value.shape:
        return int(value.shape[0] or 0)
    raise UsageError(f"the value {value!r:.80} has no first dimension")


def _rows(key: object, length: int) -> Picks:
    """The rows that a key picks: a range for a slice, and else an array of the key's shape."""
    if type(key) is slice:
        return keys.as_range(key, length)
    try:
        return keys.as_indices(key, length)
    except RangeError:
        raise RangeError(
            f"{key!r:.80} picks no rows of a value of length {length}: give a slice, or "
            "integers in range, or a mask of that length, for the first dimension alone"
        ) from None


def _part_of(value: Any, rows: Picks) -> Any:
    """Some rows of a value in memory, as a copy, so that the rest can be freed."""
    if isinstance(value, str) and isinstance(rows, range) and rows.step == 1:
        return value[rows.start : rows.stop]
    rows = as_array(rows)
    if isinstance(value, np.ndarray):
        return value[rows]
    if rows.ndim > 1:
        raise RangeError(f"only an array takes rows of shape {rows.shape}")
    if isinstance(value, Ragged):
        starts = value.row_splits[rows.ravel()]
        counts = value.row_splits[rows.ravel() + 1] - starts
        values = _part_of(value.values, expand(starts, counts))
        splits = offsets_of(counts).astype(value.row_splits.dtype)
        return Ragged(values, splits) if rows.ndim else values
    if isinstance(value, Sparse):
        return _part_of_sparse(value, rows)
    if not rows.ndim:
        return value[int(rows)]
    picked = [value[row] for row in rows.tolist()]
    return "".join(picked) if isinstance(value, str) else type(value)(picked)


def _part_of_sparse(value: Sparse, rows: Array) -> Sparse:
    order = value.indices[:, 0].argsort(kind="stable")
    firsts, flat = value.indices[order, 0], rows.ravel()
    starts = firsts.searchsorted(flat)
    counts = firsts.searchsorted(flat, "right") - starts
    kept = order[expand(starts, counts)]
    indices = value.indices[kept]
    indices[:, 0] = np.arange(len(flat)).repeat(counts)
    dropped = 1 - rows.ndim  # an integer drops the dimension
    return Sparse(indices[:, dropped:], value.values[kept], (*rows.shape, *value.shape[1:]))
