"""Round 1 of a gather in the fewest array operations, once every shard is mapped and checked.

A row's address is then `origin[shard] + index * stride`, where the origin is where element 0 would
lie. And if a part's origins are whole rows apart in all shards, the address space is one array of
its rows, which NumPy's `take` reads about twice as fast as it gathers from byte addresses.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.forms.layout import Layout
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)


class Lookup(NamedTuple):
    """What a row has in a part of round 1: an array at byte `(row >> shift) * stride`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    stride: int
    shift: int = 0

    @classmethod
    def of(cls, layout: Layout, role: str) -> Lookup | None:
        """The lookup in a part, unless a row's number says nothing of its place there."""
        stride = layout.strides[role]
        if role == "values" and layout.row_bytes and not layout.codec:
            return cls(layout.dtype, layout.column.dims, stride)
        if role in ("offsets", "frames"):
            return cls(_INT64, (2,), stride, layout.page_shift)
        if role == "shapes":
            return cls(_INT64, (len(layout.column.dims),), stride)
        return cls(_BYTE, (), stride, 3) if role == "valid" else None

    @property
    def size(self) -> int:
        """The array's bytes."""
        return self.dtype.itemsize * math.prod(self.shape)


class Settled:
    """Does `lookups`, whose parts lie at `starts` in shards that begin at the elements `firsts`.

    With `by_row`, which any lookup with a shift needs, it counts from each shard's first row.
    """

    def __init__(self, lookups: list[Lookup], starts: Array, firsts: Array, by_row: bool) -> None:
        strides, shifts = np.array([x[2:] for x in lookups], np.int64).reshape(-1, 2).T[:, :, None]
        self._firsts = firsts if by_row else None
        origins = starts if by_row else starts - firsts * strides
        skews = origins[:, :1] % strides
        in_rows = ~((origins - skews) % strides).any(1)
        in_rows &= np.array([x.size == x.stride and not x.shift for x in lookups], bool)
        # Parts that are counted in rows come first, and those counted in bytes after them.
        order = np.argsort(~in_rows, kind="stable")
        self._split, in_bytes = int(in_rows.sum()), ~in_rows
        self._origins = np.where(in_rows[:, None], origins // strides, origins)[order]
        self._strides, self._shifts = strides[in_bytes], shifts[in_bytes] if shifts.any() else None
        self._readers = [
            (memory.taker(*x[:2], skews.item(n)) if in_rows[n] else memory.gatherer(*x[:2]), place)
            for n, (x, place) in enumerate(zip(lookups, order.argsort().tolist(), strict=True))
        ]

    def find(self, shards: Array, indices: Array) -> tuple[list[Any], Array]:
        """What each lookup finds for some elements in these shards, and their rows if `by_row`."""
        if self._firsts is not None:
            indices = indices - self._firsts[shards]
        places = self._origins.take(shards, 1)
        if self._split == len(places):
            places += indices
        else:
            in_rows, in_bytes = places[: self._split], places[self._split :]
            in_rows += indices
            entries = indices if self._shifts is None else indices >> self._shifts
            in_bytes += entries * self._strides
            memory.touch(in_bytes)
        return [read(places[at]) for read, at in self._readers], indices
