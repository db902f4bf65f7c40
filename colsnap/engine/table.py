"""The columns of one group, over all of its shards. Shards are opened when first needed.

There are no locks, so a fork can come at any moment. Where two threads open the same shard,
`setdefault` picks one result for both.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from colsnap.codecs import rows
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine import memory, versions
from colsnap.engine.blocks import Pick
from colsnap.engine.gather import Plan
from colsnap.engine.manifest import Group
from colsnap.engine.readahead import ReadAhead, load_in_background
from colsnap.engine.segment import Segment, impossible
from colsnap.engine.shard import Shard
from colsnap.engine.storage import Location
from colsnap.errors import Error
from colsnap.index.runs import Runs, group

_WINDOW_BYTES = 1 << 24
_MAX_UNMAPPED = 4096  # shards whose footers are kept though they are not mapped
_UNMAPPED_STEP = 4096  # rows read at once from those, since each brings whole blocks


class Table:
    """Reads `columns` from the shards of `stored`."""

    def __init__(self, root: Location, stored: Group, columns: dict[str, Column], mmap: bool):
        self.columns, self.runs = columns, Runs(stored.shards["rows"])
        self._root, self._stored, self._mmap = root, stored, mmap
        self._ahead = ReadAhead()
        self._mapped: dict[int, list[Segment]] = {}  # never dropped: plans hold their addresses
        self._unmapped: dict[int, list[Segment]] = {}
        self._plans: dict[int, Plan] = {}
        self._plan_numbers: dict[Any, int] = {}
        self._counter = itertools.count(1)
        self._plan_of = np.zeros(len(self.runs.ends), np.int64)
        self._clean = np.zeros(len(self.runs.ends), bool)
        self._scanned = self._loaded = -1 << 62
        size = sum(stored.sizes[name] for name in columns)
        self._window = max(4, _WINDOW_BYTES * self.runs.total // max(size, self.runs.total, 1))
        self._settled: Plan | None = None  # the one plan of all shards, once all are clean
        self._item_runs: dict[str, Runs] = {}

    def file(self, number: int) -> Location:
        """Where a shard is."""
        return versions.shard_file(self._root, self._stored.shards["name"][number])

    def segments(self, number: int) -> list[Segment]:
        """A shard's segment for each column."""
        if segments := self._mapped.get(number) or self._unmapped.get(number):
            return segments
        plan = self._plans.get(self._plan_of.item(number))
        shard = Shard(
            self.file(number),
            self._stored.entry(number),
            self.columns,
            self._mmap and plan is None,
            self._ahead,
            partial(self._clean.__setitem__, number, True),
        )
        segments = [Segment(shard, name, column) for name, column in self.columns.items()]
        if shard.data is not None:
            return self._mapped.setdefault(number, segments)
        if len(self._unmapped) >= _MAX_UNMAPPED:
            self._unmapped.clear()
        return self._unmapped.setdefault(number, segments)

    def _shard(self, number: int) -> Shard:
        return self.segments(number)[0].shard

    def _enrol(self, number: int) -> None:
        """Add a shard to the plan for its layouts."""
        segments = self.segments(number)
        shard = segments[0].shard
        mapped = shard.data is not None
        key = (mapped, *shard.layouts.values())
        if (plan := self._plan_numbers.get(key)) is None:
            plan = next(self._counter)
            self._plans[plan] = Plan(self.columns, shard.layouts, len(self._plan_of), mapped)
            plan = self._plan_numbers.setdefault(key, plan)
        try:
            self._plans[plan].add(number, segments)
        except ValueError as error:
            raise impossible(shard.file, "", error) from None
        self._plan_of[number] = plan

    def _pick(self, shards: Array, unchecked: bool) -> Pick:
        cold = self._ahead if self._ahead.is_cold() else None
        return Pick(shards, unchecked, cold, self._shard, self.file)

    def _picks(self, shards: Array) -> list[tuple[Plan, Pick, Array | None]]:
        """The elements by plan, with their places unless one plan has them all."""
        numbers = self._plan_of[shards]
        if np.count_nonzero(numbers) < len(numbers):
            for number in sorted(set(shards[numbers == 0].tolist())):
                self._enrol(number)
            numbers = self._plan_of[shards]
        unchecked = int(np.count_nonzero(self._clean[shards])) < len(shards)
        pick = self._pick(shards, unchecked)
        plan = self._plans[numbers.item(0)]
        alike = len(self._plans) == 1 or not np.count_nonzero(numbers != numbers[0])
        if alike and (plan.mapped or len(shards) <= _UNMAPPED_STEP):
            if not unchecked and len(self._plans) == 1 and self._is_settled():
                self._settled = plan
            return [(plan, pick, None)]
        picks: list[tuple[Plan, Pick, Array | None]] = []
        for number, places in group(numbers):
            plan = self._plans[number]
            step = len(places) if plan.mapped else _UNMAPPED_STEP
            for start in range(0, len(places), step):
                some = places[start : start + step]
                picks.append((plan, pick._replace(shards=shards[some]), some))
        return picks

    def _is_settled(self) -> bool:
        return bool(
            self._clean[self._clean.argmin()]
            and np.count_nonzero(self._plan_of) == len(self._clean)
        )

    def take(self, indices: Array) -> list[Any]:
        """A batch for each column. There must be an index, and all must be in range."""
        shards, local = self.runs.find(indices)
        if self._settled:
            return self._settled.take(self._pick(shards, False), local)
        results, places = [], []
        for plan, pick, where in self._picks(shards):
            if where is None:
                return plan.take(pick, local)
            results.append(plan.take(pick, local[where]))
            places.append(where)
        batches = zip(self.columns.values(), *results, strict=True)
        return [rows.merge(parts, places, column) for column, *parts in batches]

    def announce(self, indices: Array) -> None:
        """Have the disk start on elements that will be taken soon."""
        shards, local = self.runs.find(indices)
        for plan, pick, where in self._picks(shards):
            if plan.mapped:
                hint = pick._replace(cold=self._ahead, later=True)
                plan.announce(hint, local if where is None else local[where])

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk."""
        return self._ahead.is_cold()

    def cover(self, start: int, stop: int) -> Iterator[tuple[list[Segment], int, int]]:
        """The segments that hold a range of elements, with where it starts and stops in them."""
        for number, first, last in self.runs.cover(start, stop):
            yield self.segments(number), first, last

    def _read_ahead(self, start: int, stop: int) -> None:
        """Once reads follow one another, keep a window of what comes next on its way in."""
        follows, self._scanned = 0 <= start - self._scanned < self._window // 4, stop
        if not follows:
            self._loaded = stop
        elif self._loaded < min(stop + self._window, self.runs.total):
            first, stretches = max(self._loaded, start), []
            self._loaded = min(max(first, stop) + self._window, self.runs.total)
            with suppress(Error):  # the read itself will report it
                for segments, begin, end in self.cover(first, self._loaded):
                    stretches += segments[0].shard.stretches(begin, end)
            load_in_background(stretches)

    def range(self, start: int, stop: int) -> list[Any]:
        """A batch for each column, in place where one shard holds it all."""
        self._read_ahead(start, stop)
        results = [[s.batch(a, b) for s in segments] for segments, a, b in self.cover(start, stop)]
        if len(results) == 1:
            return results[0]
        batches = zip(self.columns.values(), *results, strict=True)
        return [rows.join(parts, column) for column, *parts in batches]

    def item_runs(self, name: str) -> Runs:
        """How the items of a one-dimensional column are spread over the shards."""
        if name not in self._item_runs:
            self._item_runs[name] = Runs(self._stored.item_counts(name, self.columns[name]))
        return self._item_runs[name]

    def item_spans(self, name: str, indices: Array) -> Array:
        """Where each of some rows starts and stops, counting items over all rows end to end."""
        shards, local = self.runs.find(indices)
        column, spans = list(self.columns).index(name), np.empty((len(indices), 2), np.int64)
        for number, places in group(shards):
            found = self.segments(number)[column].item_spans(local[places])
            spans[places] = found + self.item_runs(name).starts[number]
        return spans

    def announce_stretches(self, name: str, starts: Array, length: int) -> None:
        """Have the disk start on stretches, as far as they lie raw in the shard they begin in."""
        shards, local = self.item_runs(name).find(starts)
        column = list(self.columns).index(name)
        for number, places in group(shards):
            if (items := self.segments(number)[column].items) is not None:
                sizes = (len(items) - local[places]).clip(0, length) * items.itemsize
                addresses = memory.address_of(items) + local[places] * items.itemsize
                self._ahead.announce_all(addresses, sizes)

    def stretches(self, name: str, starts: Array, length: int) -> Array:
        """`length` items from each of `starts`, counting over all rows of a column end to end."""
        runs, dtype = self.item_runs(name), self.columns[name].item_dtype
        shards, local = runs.find(starts)
        left = starts + length > runs.ends[shards]
        inside = np.flatnonzero(~left)
        result = np.empty((len(starts), length), dtype)
        for plan, pick, where in self._picks(shards[inside]) if len(inside) else ():
            places = inside if where is None else inside[where]
            found = plan.stretches(name, pick, local[places], length)
            if found is None:
                left[places] = True
            elif len(found) == len(starts):
                return found.astype(dtype, copy=False)
            else:
                result[places] = found
        column = list(self.columns).index(name)
        for place in np.flatnonzero(left).tolist():
            spans = runs.cover(starts.item(place), starts.item(place) + length)
            pieces = [self.segments(number)[column].stretch(a, b) for number, a, b in spans]
            np.concatenate(pieces, out=result[place])
        return result
