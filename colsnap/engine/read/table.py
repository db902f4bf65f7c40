"""Some columns, read over any list of shards. Like `Shards`, it takes no lock."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from colsnap.codecs.aliases import FlatBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows as batches
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Ahead, Need, in_turn
from colsnap.engine.read.gather import Gather
from colsnap.engine.read.held import Held, Stretch
from colsnap.engine.read.ranges import Request
from colsnap.engine.read.residence import Residence
from colsnap.engine.read.scanning import Scanner
from colsnap.engine.read.segment import impossible
from colsnap.engine.read.settled import Settled
from colsnap.engine.read.shards import GroupShards, OpenShard, Shards
from colsnap.engine.storage import allowance
from colsnap.index.picks import Picks
from colsnap.index.runs import group

_MAX_STEP_BYTES = 1 << 25
_STEPS_IN_MEMORY = 12  # a few are under way at once, in each of several processes
_WORTH_A_STRETCH = 2  # a view's block is loaded with the gaps in it, up to this many times its size
_WORTH_A_FETCH, _AMPLE = 12, 256  # the same from a bucket, if the cache has room for so many


class Table:
    """Reads `columns`, which may be wider than what the shards of `groups` hold."""

    crowded = False  # whether parts that may not stay in the page cache have lately missed it

    def __init__(self, groups: Sequence[GroupShards], columns: dict[str, Column]) -> None:
        self.columns, self.shards = columns, Shards(groups)
        self.runs, self.scanner = self.shards.runs, Scanner(self.shards, columns)
        # Shards with the same layouts share a gather. Gathers are numbered from 1.
        self._gathers: dict[int, Gather] = {}
        self._gather_numbers: dict[Hashable, int] = {}
        self._counter = itertools.count(1)
        self._gather_of = np.zeros(len(self.shards), np.int64)
        self._clean = np.zeros(len(self.shards), bool)  # known to have no block left to check
        self._alike = 0  # how many shards, from the first, are clean and share its gather
        self.settled: tuple[Gather, Settled] | None = None  # once they all are
        self._residence: Residence | None = None  # once a random read has gone to the disk
        self._ahead, self._held = Ahead[FlatBatch](), Held(self.shards)

    def row_of(self, index: int) -> int:
        """Where an element is among the rows of the shards. Only edits make the two differ."""
        return index

    def rows_of(self, picks: Picks) -> Picks:
        """`row_of` for several."""
        return picks

    def _enrol(self, number: int) -> tuple[OpenShard, Gather]:
        """Add a shard to the gather for its layouts, unless it is there."""
        opened = self.shards.open(number)
        shard, mapped = opened.shard, opened.shard.data is not None
        if (known := self._gathers.get(self._gather_of.item(number))) and known.mapped == mapped:
            return opened, known
        key = (mapped, *map(shard.layouts.__getitem__, self.columns))
        if (found := self._gather_numbers.get(key)) is None:
            found = next(self._counter)
            self._gathers[found] = Gather(self.columns, shard.layouts, len(self.shards), mapped)
            found = self._gather_numbers.setdefault(key, found)
        try:
            self._gathers[found].add(number, opened)
        except ValueError as error:
            raise impossible(shard.file, "", error) from None
        self._gather_of[number], self._clean[number] = found, shard.clean
        return opened, self._gathers[found]

    def _has_unchecked(self, shards: Array) -> bool:
        """Whether any of these shards has blocks left to check. Any read may have checked them."""
        clean, gathers = self._clean, self._gather_of
        unknown = shards[~clean[shards]]
        if len(unknown) and not self.shards.shard(unknown.item(0)).clean:
            return True  # the usual case, which needs no list
        for number in dict.fromkeys(unknown.tolist()):
            if not (self._gathers[gathers.item(number)].mapped and self.shards.shard(number).clean):
                return True
            clean[number] = True
        alike = self._alike
        while alike < len(clean) and clean[alike] and gathers[alike] == gathers[0]:
            alike += 1
        self._alike = alike
        if alike == len(clean) and not self.settled:
            gather = self._gathers[gathers.item(0)]
            self.settled = gather, gather.settle(self.runs.starts)
        return False

    def _is_scan(self, places: Array, total: int, length: int) -> bool:
        """Whether reads rise with such short gaps that they need most of the blocks between."""
        span = places.item(-1) - places.item(0)
        each = length + BLOCK_BYTES * total / max(1, self.shards.size)
        dense = 0 < span < _WORTH_A_STRETCH * each * len(places)
        return dense and not np.count_nonzero(places[1:] < places[:-1])

    def _residence_for(self, places: Array, total: int, length: int) -> Residence | None:
        """Take in reads that may be cold. Gives the residence if some parts may not stay."""
        may_miss = self.shards.advice.has_missed or allowance.exceeds(self.shards.size)
        if self.shards.remote or not may_miss or self._is_scan(places, total, length):
            return None
        residence = self._residence = self._residence or Residence(self.shards, self.columns)
        residence.note(places, total, length)
        self.crowded = residence.is_missing()
        return residence if residence.tight else None

    def requests(
        self, shards: Array, places: Array, total: int, length: int = 1
    ) -> list[tuple[Gather, Request, Array | slice]]:
        """The gathers for reads in these shards, each with which of the reads are its own.

        The reads are of about `length` from `places`, in any unit of which the table has `total`.
        """
        numbers = self._gather_of[shards]
        # A remote shard moves to another gather once it has arrived and is mapped.
        if self.shards.remote or np.count_nonzero(numbers) < len(numbers):
            new = set((shards if self.shards.remote else shards[numbers == 0]).tolist())
            self.shards.expect(new)
            for number in sorted(new):
                self._enrol(number)
            numbers = self._gather_of[shards]
        advice = self.shards.advice
        cold = advice.is_cold()
        residence = self._residence_for(places, total, length) if cold or self.crowded else None
        unchecked = self._has_unchecked(shards)
        request = Request(shards, self.shards, unchecked, advice if cold else None, residence)
        gather, step = self._gathers[numbers.item(0)], len(shards)
        alike = len(self._gathers) == 1 or not np.count_nonzero(numbers != numbers[0])
        if residence or not (alike and gather.mapped):
            step = self._step(length / total)
        if alike and len(shards) <= step:
            return [(gather, request, slice(None))]
        found: list[tuple[Gather, Request, Array | slice]] = []
        for number, own in group(numbers):
            gather = self._gathers[number]
            most = len(own) if gather.mapped and not residence else step
            for start in range(0, len(own), most):
                some = own[start : start + most]
                found.append((gather, request._replace(shards=shards[some]), some))
        return found

    def _step(self, share: float) -> int:
        """How many reads of a share of the table to fetch at once. Each brings whole blocks."""
        each = share * self.shards.size + BLOCK_BYTES * len(self.columns)
        return max(1, int(min(_MAX_STEP_BYTES, allowance.cache_room() / _STEPS_IN_MEMORY) / each))

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        """A batch for each column. There must be an index, and all must be in range."""
        advice = self.shards.advice
        if self.settled and not (advice.is_cold(peek=True) or self.crowded):
            (gather, settled), shards = self.settled, self.runs.which(indices)
            found, rows = settled.find(shards, indices)
            if gather.plain:
                return found
            return gather.second_round(found, Request(shards, self.shards), rows, copy)()
        if self._held:
            return self._held.take(indices, copy, self._fetch)
        return self._fetch(indices, copy)

    def _fetch(self, indices: Array, copy: bool) -> FlatBatch:
        return (self._ahead.claim(indices) or self._begin(indices, copy))()

    def _begin(self, indices: Array, copy: bool) -> Callable[[], FlatBatch]:
        from_disk = self.shards.advice.has_missed and not self.shards.remote
        if from_disk and self._is_scan(indices, self.runs.total, 1):
            self.scanner.reading(indices.item(0), indices.item(-1) + 1, gaps=True)
        shards, rows = self.runs.find(indices)
        requests = self.requests(shards, indices, self.runs.total)
        if len(requests) == 1:
            return requests[0][0].begin(requests[0][1], rows, copy)
        finish = in_turn(
            gather.begin(request, rows[own], copy) for gather, request, own in requests
        )
        columns = self.columns.values()
        return lambda: batches.merge(finish(), [own for _, _, own in requests], columns)

    def announce(self, indices: Array, need: Need) -> None:
        """Have the disk, or the bucket, start on elements."""
        rows = range(int(indices.min()), int(indices.max()) + 1)
        is_stretch = self._is_worth_a_stretch(len(rows), len(indices))
        if need == "drop":
            if self._held.drop(rows):
                self.scanner.leave_block(rows)
        elif need in ("now", "hold"):
            self.scanner.wait(rows)
            # A view has not counted its gaps among the memory that its blocks take.
            has_gaps = len(rows) > _WORTH_A_STRETCH * len(indices)
            fits = not (has_gaps and allowance.exceeds(self._bytes_of(len(rows)) * _AMPLE))
            if need == "hold" and is_stretch and fits and not self.settled:
                self._held.add(rows, self._stretches(rows))
        elif need == "later" and is_stretch:
            self.scanner.load_block(rows)
        elif self.shards.remote:
            self.shards.expect(set(self.runs.which(indices).tolist()))
        elif need == "next":
            self._ahead.keep(indices, self._begin(indices, copy=True))

    def _is_worth_a_stretch(self, rows: int, wanted: int) -> bool:
        """Whether a view's block is loaded with the gaps in it."""
        if rows <= _WORTH_A_STRETCH * wanted:
            return True
        if not self.shards.remote or rows > _WORTH_A_FETCH * wanted:
            return False
        return self._bytes_of(rows) * _AMPLE <= self.shards.groups[0].root.cache_room()

    def _bytes_of(self, rows: int) -> int:
        return self.shards.size * rows // self.runs.total

    def _stretches(self, rows: range) -> Iterator[Stretch]:
        for number, start, stop in self.runs.cover(rows.start, rows.stop):
            first = self.runs.starts.item(number)
            yield Stretch.read(range(start, stop), first, number, *self._enrol(number))
            self._has_unchecked(np.array([number]))  # the table may now be settled

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk, or may wait for a bucket."""
        fetching = self.shards.remote and not self.settled
        return self.shards.advice.is_cold(peek=True) or self.crowded or fetching

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        """A batch for each column. Without `copy`, it is in place where one shard holds it all."""
        self.scanner.reading(start, stop)
        found = []
        for number, first, last in self.runs.cover(start, stop):
            segments, flat = self.shards.open(number).segments, []
            copy_stacks = copy and last - first == stop - start  # or else joining them copies
            for name, column in self.columns.items():
                segment = segments[name]
                if column.stacks and segment.column.stacks:
                    flat.append(segment.batch(first, last, copy_stacks))
                else:
                    batch = segment.batch(first, last, copy)
                    flat.append(batches.widen(batch, segment.column, column))
            found.append(flat)
        return batches.join(found, self.columns.values())

    def reach(self, start: int, stop: int, step: int) -> int:
        """How far one `chunks` may go: within a shard, and by `step` if it has to copy."""
        (_, segments), first, last = next(self.shards.cover(start, stop))
        in_place = all(
            segments[name].items is not None and segments[name].column == column
            for name, column in self.columns.items()
        )
        return start + (last - first if in_place else min(step, last - first))

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        """Some elements of one shard, with a chunk of each of that shard's own columns."""
        self.scanner.reading(start, stop)
        (_, segments), first, last = next(self.shards.cover(start, stop))
        return [segments[name].chunk(first, last) for name in self.columns]
