"""The columns of one group, read over all of its shards. Like `Shards`, it takes no lock."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.manifest import Group
from colsnap.engine.read.blocks import Pick
from colsnap.engine.read.gather import Plan
from colsnap.engine.read.segment import impossible
from colsnap.engine.read.shards import Shards
from colsnap.engine.read.shortcut import Shortcut
from colsnap.engine.storage import Location
from colsnap.index.runs import group

_UNMAPPED_STEP = 4096  # rows read at once from unmapped shards, since each brings whole blocks


class Table:
    """Reads `columns` from the shards of `stored`."""

    def __init__(self, root: Location, stored: Group, columns: dict[str, Column], mmap: bool):
        self.columns, self.shards = columns, Shards(root, stored, columns, mmap)
        self.runs = self.shards.runs
        self._plans: dict[int, Plan] = {}
        self._plan_numbers: dict[Any, int] = {}
        self._counter = itertools.count(1)
        self._plan_of = np.zeros(len(self.runs.ends), np.int64)
        self._settled: tuple[Plan, Shortcut] | None = None  # once all shards are alike and clean

    def _enrol(self, number: int) -> None:
        """Add a shard to the plan for its layouts, unless it is there."""
        segments = self.shards.segments(number)
        shard = segments[0].shard
        mapped = shard.data is not None
        if self._plan_of[number] and self._plans[self._plan_of.item(number)].mapped == mapped:
            return
        key = (mapped, *(segment.layout for segment in segments))
        if (plan := self._plan_numbers.get(key)) is None:
            plan = next(self._counter)
            self._plans[plan] = Plan(self.columns, shard.layouts, len(self._plan_of), mapped)
            plan = self._plan_numbers.setdefault(key, plan)
        try:
            self._plans[plan].add(number, segments)
        except ValueError as error:
            raise impossible(shard.file, "", error) from None
        self._plan_of[number] = plan

    def picks(self, shards: Array) -> list[tuple[Plan, Pick, Array | None]]:
        """The elements by plan, with their places unless one plan has them all."""
        numbers, clean = self._plan_of[shards], self.shards.clean
        # A remote shard moves to another plan once it has arrived and is mapped.
        if self.shards.remote or np.count_nonzero(numbers) < len(numbers):
            new = set((shards if self.shards.remote else shards[numbers == 0]).tolist())
            self.shards.expect(new)
            for number in sorted(new):
                self._enrol(number)
            numbers = self._plan_of[shards]
        unchecked, ahead = int(np.count_nonzero(clean[shards])) < len(shards), self.shards.ahead
        if unchecked and self.shards.borrow:
            self.shards.refresh(shards.item(clean[shards].argmin()))
        pick = Pick(shards, unchecked, ahead if ahead.is_cold() else None, self.shards)
        plan = self._plans[numbers.item(0)]
        alike = len(self._plans) == 1 or not np.count_nonzero(numbers != numbers[0])
        if alike and (plan.mapped or len(shards) <= _UNMAPPED_STEP):
            all_clean = not pick.unchecked and clean[clean.argmin()]
            if (
                all_clean
                and not self._settled
                and plan.mapped
                and not np.count_nonzero(self._plan_of != numbers[0])
            ):
                self._settled = plan, plan.shortcut(self.runs.starts)
            return [(plan, pick, None)]
        picks: list[tuple[Plan, Pick, Array | None]] = []
        for number, places in group(numbers):
            plan = self._plans[number]
            step = len(places) if plan.mapped else _UNMAPPED_STEP
            for start in range(0, len(places), step):
                some = places[start : start + step]
                picks.append((plan, pick._replace(shards=shards[some]), some))
        return picks

    def take(self, indices: Array) -> list[Any]:
        """A batch for each column. There must be an index, and all must be in range."""
        if self._settled and not self.shards.ahead.is_cold(peek=True):
            (plan, shortcut), shards = self._settled, self.runs.which(indices)
            found, local = shortcut.take(shards, indices)
            if plan.direct:
                return found
            return plan.finish(found, Pick(shards, False, None, self.shards), local)
        shards, local = self.runs.find(indices)
        results, places = [], []
        for plan, pick, where in self.picks(shards):
            if where is None:
                return plan.take(pick, local)
            results.append(plan.take(pick, local[where]))
            places.append(where)
        batches = zip(self.columns.values(), *results, strict=True)
        return [rows.merge(parts, places, column) for column, *parts in batches]

    def announce(self, indices: Array) -> None:
        """Have the disk, or the bucket, start on elements that will be taken soon."""
        if len(indices) > 1 and not np.count_nonzero(np.diff(indices) != 1):
            self.shards.load(indices.item(0), indices.item(-1) + 1)
            return
        shards, local = self.runs.find(indices)
        for plan, pick, where in self.picks(shards):
            if plan.mapped:
                hint = pick._replace(cold=self.shards.ahead, later=True)
                plan.announce(hint, local if where is None else local[where])

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk, or may wait for a bucket."""
        return self.shards.ahead.is_cold() or (self.shards.remote and not self._settled)

    def range(self, start: int, stop: int) -> list[Any]:
        """A batch for each column, in place where one shard holds it all."""
        self.shards.scan(start, stop)
        results = [
            [s.stacked[a:b] if s.is_plain else s.batch(a, b) for s in segments]
            if segments[0].shard.clean
            else [segment.batch(a, b) for segment in segments]
            for segments, a, b in self.shards.cover(start, stop)
        ]
        if len(results) == 1:
            return results[0]
        batches = zip(self.columns.values(), *results, strict=True)
        return [rows.join(parts, column) for column, *parts in batches]

    def reach(self, start: int, stop: int, step: int) -> int:
        """How far one `chunks` may go: within a shard, and by `step` if it has to copy."""
        segments, first, last = next(self.shards.cover(start, stop))
        in_place = all(s.items is not None and s.layout.column == s.column for s in segments)
        return start + (last - first if in_place else min(step, last - first))

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        """Some elements of one shard, with a chunk of each of its own columns."""
        self.shards.scan(start, stop)
        segments, first, last = next(self.shards.cover(start, stop))
        return [segment.chunk(first, last) for segment in segments]
