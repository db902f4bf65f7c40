"""Stretches of rows that a shuffle is going through, each read and checked in one piece.

A small row would otherwise cost a look at the blocks under it, and where its shard is not mapped,
a read and a check of those. A held stretch is a view of its shard's mapping, or else a copy, and a
gather finds its rows by address as it does in a settled table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.aliases import FlatBatch
from colsnap.codecs.forms import rows as batches
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory
from colsnap.engine.read.gather import Gather
from colsnap.engine.read.ranges import Request
from colsnap.engine.read.settled import Settled
from colsnap.engine.read.shards import OpenShard, Shards
from colsnap.index.runs import group

Read: TypeAlias = Callable[[Array, bool], FlatBatch]


class Stretch(NamedTuple):
    """Some rows of one shard, in memory and checked.

    Attributes:
        origins: for each of the gather's parts, the address at which its byte 0 would lie.
        buffers: what keeps those addresses valid.
    """

    start: int
    stop: int
    shard: int
    gather: Gather
    origins: list[int]
    buffers: list[Array]

    @classmethod
    def read(
        cls, rows: range, first: int, number: int, opened: OpenShard, gather: Gather
    ) -> Stretch:
        """Some `rows` of a shard, whose own first is the table's row `first`."""
        found = {
            (name, role): piece
            for name in gather.names
            for role, piece in opened.segments[name].held(rows.start, rows.stop).items()
        }
        pieces = [found[part] for part in gather.parts]
        origins = [memory.address_of(data) - start for start, data in pieces]
        buffers = [data for _, data in pieces]
        return cls(first + rows.start, first + rows.stop, number, gather, origins, buffers)


class _Table:
    """Stretches that do not change, arranged for a gather."""

    def __init__(self, stretches: list[Stretch], shards: Shards) -> None:
        self._stretches, self._shards = sorted(stretches, key=lambda one: one[:2]), shards
        self._starts, self._stops, self._numbers = np.array(
            [s[:3] for s in self._stretches]
        ).T.copy()
        gathers = list(dict.fromkeys(one.gather for one in self._stretches))
        self._kinds = np.array([gathers.index(one.gather) for one in self._stretches])
        self._rounds: list[tuple[Gather, Settled, Array]] = []
        for gather in gathers:
            blank = [0] * len(gather.parts)
            origins = [one.origins if one.gather is gather else blank for one in self._stretches]
            first, second = gather.by_round(np.array(origins, np.int64).T)
            settled = gather.settle(shards.runs.starts[self._numbers], first)
            self._rounds.append((gather, settled, second))

    def take(self, indices: Array, copy: bool, otherwise: Read) -> FlatBatch:
        which = self._starts.searchsorted(indices, "right") - 1
        if np.count_nonzero(absent := (which < 0) | (indices >= self._stops.take(which))):
            if absent.all():
                return otherwise(indices, copy)
            places = [np.flatnonzero(absent), np.flatnonzero(~absent)]
            found = [self.take(indices[own], copy, otherwise) for own in places]
            return batches.merge(found, places, self._rounds[0][0].columns)
        if len(self._rounds) == 1:
            return self._gather(0, which, indices, copy)
        kinds = group(self._kinds.take(which))
        found = [self._gather(kind, which[own], indices[own], copy) for kind, own in kinds]
        return batches.merge(found, [own for _, own in kinds], self._rounds[0][0].columns)

    def _gather(self, kind: int, which: Array, indices: Array, copy: bool) -> FlatBatch:
        gather, settled, values = self._rounds[kind]
        found, rows = settled.find(which, indices)
        if gather.plain:
            return found
        request = Request(self._numbers.take(which), self._shards, held=values.take(which, 1))
        return gather.second_round(found, request, rows, copy)()


class Held:
    """A table's stretches. Threads may share it."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._stretches: dict[range, list[Stretch]] = {}
        self._holders: dict[range, int] = {}
        self._table: _Table | None = None

    def __bool__(self) -> bool:
        return bool(self._stretches)

    def add(self, rows: range, stretches: Iterable[Stretch]) -> None:
        """Keep the stretches that make up some rows. They are not drawn if those are here."""
        if rows not in self._stretches:
            self._stretches[rows], self._table = list(stretches), None
        self._holders[rows] = self._holders.get(rows, 0) + 1

    def drop(self, rows: range) -> bool:
        """Undo one `add`. Says whether that was the last."""
        if (left := self._holders.pop(rows, 0) - 1) > 0:
            self._holders[rows] = left
        elif self._stretches.pop(rows, None):
            self._table = None
        return left <= 0

    def take(self, indices: Array, copy: bool, otherwise: Read) -> FlatBatch:
        """A batch for each column. Rows that are not here are read `otherwise`."""
        if (table := self._table) is None:
            if not (stretches := [one for own in list(self._stretches.values()) for one in own]):
                return otherwise(indices, copy)
            table = self._table = _Table(stretches, self._shards)
        return table.take(indices, copy, otherwise)
