"""A column of numbers as one long sequence, which is what windows are cut from."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from colsnap.codecs.chunk import end_to_end
from colsnap.codecs.forms.rows import merge_items
from colsnap.codecs.tensors import Array
from colsnap.engine.read.scanning import download
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.table import Table
from colsnap.index.runs import Runs, group


class Items:
    """A one-dimensional column of numbers, as the items of all its rows end to end.

    Attributes:
        runs: which items each shard has.
    """

    def __init__(self, table: Table, name: str) -> None:
        groups, self._name, self._column = table.shards.groups, name, table.columns[name]
        self._table = Table(groups, {name: self._column})
        self._shards = self._table.shards
        counts = (one.group.item_counts(name, one.columns[name]) for one in groups)
        self.runs = Runs(list(chain.from_iterable(counts)))

    def _segment(self, shard: int) -> Segment:
        return self._shards.open(shard).segments[self._name]

    def bounds(self, indices: Array) -> Array:
        """Where each of some rows starts and stops."""
        shards, rows = self._shards.runs.find(indices)
        bounds = np.empty((len(indices), 2), np.int64)
        for number, places in group(shards):
            found = self._segment(number).item_bounds(rows[places])
            bounds[places] = found + self.runs.starts[number]
        return bounds

    def _pieces(self, *pieces: Array) -> Iterator[tuple[Segment, int, int]]:
        for shard, start, size in zip(*(part.tolist() for part in pieces), strict=True):
            yield self._segment(shard), start, start + size

    def announce(self, starts: Array, sizes: Array, *, wait: bool = False) -> None:
        """Have the disk, or the bucket, start on ranges of items."""
        order = starts.argsort()
        starts, stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
        apart = np.flatnonzero(starts[1:] > stops[:-1])
        starts, stops = starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]
        pieces = self.runs.split(starts, stops - starts)
        self._shards.expect(set(pieces[0].tolist()))
        wanted = [(one.shard, one.item_spans(a, b)) for one, a, b in self._pieces(*pieces)]
        download(wanted, wait=wait)
        mapped = [
            (shard.address + offset, size)
            for shard, spans in wanted
            for offset, size in spans
            if shard.data is not None
        ]
        if mapped:
            self._shards.advice.announce_all(*np.array(mapped).T)

    def gather(self, starts: Array, sizes: Array) -> Array:
        """A copy of some ranges of items, none of them empty, end to end."""
        shards, local, counts = self.runs.split(starts, sizes)
        requests, flats = self._table.requests(shards), []
        for gather, request, own in requests:
            if (flat := gather.items(request, local[own], counts[own])) is None:
                if self._shards.remote and not gather.mapped:
                    self.announce(starts, sizes, wait=True)
                pieces = self._pieces(shards[own], local[own], counts[own])
                rows = [segment.items_from_rows(a, b) for segment, a, b in pieces]
                flat = end_to_end(rows, self._column.item_dtype)
            flats.append(flat)
        return merge_items(flats, [own for _, _, own in requests], counts)
