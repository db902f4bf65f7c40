"""A column of numbers as one long sequence, which is what windows are cut from."""

from __future__ import annotations

from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.read.table import Table
from colsnap.index.runs import Runs, group


class Items:
    """A one-dimensional column of numbers, as the items of all its rows end to end."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._shards, self._name = table, table.shards, name
        self._column, self._place = table.columns[name], list(table.columns).index(name)
        self.runs = Runs(table.shards.stored.item_counts(name, self._column))

    def spans(self, indices: Array) -> Array:
        """Where each of some rows starts and stops."""
        shards, local = self._shards.runs.find(indices)
        spans = np.empty((len(indices), 2), np.int64)
        for number, places in group(shards):
            found = self._shards.segments(number)[self._place].item_spans(local[places])
            spans[places] = found + self.runs.starts[number]
        return spans

    def announce(self, starts: Array, length: int, *, wait: bool = False) -> None:
        """Have the disk, or the bucket, start on stretches."""
        starts = np.sort(starts)
        apart = np.flatnonzero(np.diff(starts) > length)
        firsts, lasts = starts[np.append(0, apart + 1)], starts[np.append(apart, -1)] + length
        wanted: dict[int, list[Any]] = {}
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            for number, start, stop in self.runs.cover(first, last):
                wanted.setdefault(number, []).append((start, stop))
        self._shards.expect(wanted)
        remote, mapped = [], []
        for number, stretches in wanted.items():
            segment = self._shards.segments(number)[self._place]
            spans = [span for stretch in stretches for span in segment.stretch_spans(*stretch)]
            if segment.shard.data is None:
                remote.append((segment.shard, spans))
            else:
                mapped += [(segment.shard.address + offset, size) for offset, size in spans]
        self._shards.bring(remote, wait=wait)
        if mapped:
            self._shards.ahead.announce_all(*np.array(mapped).T)

    def stretches(self, starts: Array, length: int) -> Array:
        """`length` items from each of `starts`."""
        dtype = self._column.item_dtype
        shards, local = self.runs.find(starts)
        left = starts + length > self.runs.ends[shards]
        inside = np.flatnonzero(~left)
        result = np.empty((len(starts), length), dtype)
        for plan, pick, where in self._table.picks(shards[inside]) if len(inside) else ():
            places = inside if where is None else inside[where]
            found = plan.stretches(self._name, pick, local[places], length)
            if found is None:
                left[places] = True
            elif len(found) == len(starts):
                return found.astype(dtype, copy=False)
            else:
                result[places] = found
        if self._shards.remote and left.any():
            self.announce(starts[left], length, wait=True)
        for place in np.flatnonzero(left).tolist():
            cover = self.runs.cover(starts.item(place), starts.item(place) + length)
            pieces = [self._shards.segments(n)[self._place].stretch(a, b) for n, a, b in cover]
            np.concatenate(pieces, out=result[place])
        return result
