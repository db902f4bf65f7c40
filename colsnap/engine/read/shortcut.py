"""The first round of a gather, in the fewest array operations, once nothing is left to check."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory

_MIN_GROUP = 3  # fewer columns are read no quicker together
_MAX_GROUPED_ROWS = 512  # columns that are read together share memory, so keep that small


class Lookup(NamedTuple):
    """What a row has in a part: an array at byte `(row >> shift) * stride`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    stride: int
    shift: int

    @property
    def size(self) -> int:
        """The array's bytes."""
        return self.dtype.itemsize * math.prod(self.shape)


class Shortcut:
    """Reads `lookups`, whose parts lie at `starts` in shards that begin at elements `firsts`.

    Where a part's rows lie whole rows apart in all shards, they are counted in rows, for `taker`.
    The rest are counted in bytes, and come last. With `local`, which any lookup with a shift needs,
    each element's row in its shard is worked out too.
    """

    def __init__(self, lookups: list[Lookup], starts: Array, firsts: Array, local: bool) -> None:
        strides, shifts = np.array([x[2:] for x in lookups], np.int64).reshape(-1, 2).T[:, :, None]
        self._firsts = firsts if local else None
        origins = starts if local else starts - firsts * strides  # of element 0
        skews = origins[:, :1] % strides
        in_step = ~((origins - skews) % strides).any(1)
        in_step &= np.array([x.size == x.stride and not x.shift for x in lookups], bool)
        groups: dict[tuple[Lookup, int], list[int]] = {}
        for slot in np.flatnonzero(in_step).tolist():
            groups.setdefault((lookups[slot], skews.item(slot)), []).append(slot)
        order = [slot for slots in groups.values() for slot in slots]
        self._split, apart = len(order), np.flatnonzero(~in_step).tolist()
        self._origins = np.where(in_step[:, None], origins // strides, origins)[order + apart]
        self._strides, self._shifts = strides[apart], shifts[apart] if shifts.any() else None
        self._count = len(lookups)
        self._groups: list[tuple[Callable[[Array], Array], slice, list[int]]] = []
        self._rest = [
            (memory.gatherer(*lookups[slot][:2]), row, slot)
            for row, slot in enumerate(apart, self._split)
        ]
        self._each, row = self._rest.copy(), 0
        for (lookup, skew), slots in groups.items():
            read = memory.taker(lookup.dtype, lookup.shape, skew)
            reads = [(read, at, slot) for at, slot in enumerate(slots, row)]
            self._each += reads
            if len(slots) >= _MIN_GROUP and not lookup.shape:
                self._groups.append((read, slice(row, row + len(slots)), slots))
            else:
                self._rest += reads
            row += len(slots)

    def take(self, shards: Array, indices: Array) -> tuple[list[Any], Array]:
        """What each lookup finds for some elements, which must be in these shards.

        With it come their rows in the shards if `local`, and otherwise `indices`.
        """
        if self._firsts is not None:
            indices = indices - self._firsts[shards]
        places = self._origins.take(shards, 1)
        if self._split == self._count:
            places += indices
        else:
            in_step, apart = places[: self._split], places[self._split :]
            in_step += indices
            apart += (indices if self._shifts is None else indices >> self._shifts) * self._strides
            memory.touch(apart)
        found: list[Any] = [None] * self._count
        grouped = self._groups and len(indices) <= _MAX_GROUPED_ROWS
        for read, row, slot in self._rest if grouped else self._each:
            found[slot] = read(places[row])
        for read, rows, slots in self._groups if grouped else ():
            for slot, batch in zip(slots, read(places[rows]), strict=False):
                found[slot] = batch
        return found, indices
