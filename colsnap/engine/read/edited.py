"""A table in which rows have been deleted or replaced.

It is a plain table over a group's shards and then its patch's, with a `Remap` before it. So a batch
is still one gather, and what lies between two edits is still read in place.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from colsnap.codecs import splicing
from colsnap.codecs.aliases import FlatBatch
from colsnap.codecs.chunk import Chunk, expand, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.forms import rows as batches
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.group import NO_SHARDS, Group
from colsnap.engine.catalog.lists import Entries
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.items import Items
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.shards import GroupShards
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError
from colsnap.index.picks import Picks, as_array, consecutive
from colsnap.index.remap import Remap
from colsnap.index.runs import Runs, group
from colsnap.lazy import cached_property

NUMBERS = {"": Column("int64")}
"""The columns of a shard that holds the numbers of rows."""

_LONG_RUN = 1 << 18  # bytes, which take longer to copy than to serve as a chunk of their own
_FEW_RUNS = 16  # so many short runs in a row are served in place too
_STEP = 1 << 14  # rows in one gather


def as_group(entries: Entries) -> Group:
    """Shards that hold the numbers of rows, as a group of `NUMBERS`."""
    sizes = dict.fromkeys(NUMBERS, 8 * entries.rows)
    return Group(sizes, sizes, entries)


def read_numbers(root: Location, entries: Entries, limit: int) -> Array:
    """The numbers of rows that some shards hold, each checked to be below `limit`."""
    shards = GroupShards(root, as_group(entries), NUMBERS, mmap=False)
    found: list[Array] = [np.empty(0, np.int64)]
    if root.is_remote and entries:
        files = list(map(shards.file, range(len(entries))))
        files[0].fill_cache([(file, [(0, file.size())]) for file in files])
    for number in range(len(entries)):
        shard, segments = shards.open(number)
        found.append(np.asarray(segments[""].batch(0, shard.rows, False)))
        if not 0 <= found[-1].min() <= found[-1].max() < limit:
            raise CorruptError(f"{shard.file} names a row that the dataset does not have")
    return np.concatenate(found)


def remap_of(root: Location, base: Group, patch: Group | None) -> Remap:
    """The way from elements to the rows of a group, which those of a patch follow."""
    lists = base.deleted, patch.replaced if patch else NO_SHARDS
    remap = Remap(base.rows, *(read_numbers(root, one, base.rows) for one in lists))
    if remap.runs.total != base.count:
        raise CorruptError(f"{root} is damaged: it lists a row as deleted twice")
    return remap


def by_patch(
    base: Group, columns: dict[str, Column]
) -> Iterator[tuple[Group | None, dict[str, Column]]]:
    """Some columns of a group, sorted by the patch that has new values for them, if any."""
    for patch in base.patches:
        if own := {name: column for name, column in columns.items() if name in patch.sizes}:
            columns = {name: column for name, column in columns.items() if name not in own}
            yield patch, own
    if columns:
        yield None, columns


def tables_of(root: Location, base: Group, columns: dict[str, Column], mmap: bool) -> list[Table]:
    """The tables that read some columns of a group."""
    tables: list[Table] = []
    for patch, own in by_patch(base, columns):
        groups = [GroupShards(root, one, own, mmap) for one in (base, patch) if one]
        if patch or base.deleted:
            tables.append(EditedTable(groups, own, remap_of(root, base, patch)))
        else:
            tables.append(Table(groups, own))
    return tables


class EditedTable(Table):
    """Its reads take the numbers of elements. `runs` and `shards` still count rows."""

    def __init__(self, groups: list[GroupShards], columns: dict[str, Column], remap: Remap) -> None:
        super().__init__(groups, columns)
        self.remap, self._first_patched = remap, groups[0].group.rows

    def row_of(self, index: int) -> int:
        return self.remap.row_of(index)

    def rows_of(self, picks: Picks) -> Picks:
        if span := consecutive(picks):
            return expand(*self.remap.ranges(span.start, span.stop))
        return self.remap.rows_of(as_array(picks))

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        return super().take(self.remap.rows_of(indices), copy)

    def announce(self, indices: Array, need: Need) -> None:
        rows = self.remap.rows_of(indices)
        if need != "next":  # a block is one stretch of the shards, which a patch is no part of
            rows = rows[rows < self._first_patched]
        if len(rows):
            super().announce(rows, need)

    def _in_one_run(self, start: int, stop: int) -> range | None:
        """The rows of some elements, if they are consecutive."""
        run = self.remap.run_of(start)
        first = self.remap.rows.item(run) + start - self.remap.runs.starts.item(run)
        return range(first, first + stop - start) if stop <= self.remap.runs.ends[run] else None

    def _scanning(self, starts: Array, sizes: Array) -> None:
        """Tell the scanner of the stretch that some ranges of rows lie in, a patch aside."""
        if len(own := np.flatnonzero(starts < self._first_patched)):
            stop = starts.item(own[-1]) + sizes.item(own[-1])
            self.scanner.reading(starts.item(own[0]), stop, gaps=True)

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        if rows := self._in_one_run(start, stop):
            return super().read_range(rows.start, rows.stop, copy)
        if stop - start > _STEP:
            steps = (
                self.read_range(a, min(stop, a + _STEP), copy) for a in range(start, stop, _STEP)
            )
            return batches.collect(steps, stop - start, self.columns.values())
        starts, sizes = self.remap.ranges(start, stop)
        if self.shards.remote or starts.max() >= self._first_patched:  # no gather sees such a scan
            self._scanning(starts, sizes)
        return super().take(expand(starts, sizes), copy)

    @cached_property
    def _long_runs(self) -> Array:
        """Each run that is worth a chunk of its own, and then the number of runs."""
        runs, rows = self.remap.runs, _LONG_RUN * self.runs.total // max(1, self.shards.size)
        return np.append(np.flatnonzero(runs.ends - runs.starts >= rows), len(runs.ends))

    def reach(self, start: int, stop: int, step: int) -> int:
        run, ends, long = self.remap.run_of(start), self.remap.runs.ends, self._long_runs
        following = long.item(long.searchsorted(run))
        if following - run > _FEW_RUNS:
            return min(stop, start + step, ends.item(following - 1))
        row = self.remap.row_of(start)
        return start - row + super().reach(row, row + min(stop, ends.item(run)) - start, step)

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        starts, sizes = self.remap.ranges(start, stop)
        self._scanning(starts, sizes)
        shards, starts, sizes = self.runs.split(starts, sizes)
        by_shard = group(shards)
        self.shards.expect(number for number, _ in by_shard)
        opened = [(self.shards.open(n).segments, starts[own], sizes[own]) for n, own in by_shard]
        chunks = [
            splicing.joined([fit.conform(_cut(one[name], *rows), column) for one, *rows in opened])
            for name, column in self.columns.items()
        ]
        if np.count_nonzero(shards[1:] < shards[:-1]):  # a patch's rows go between the others
            order = np.concatenate([own for _, own in by_shard])
            starts[order] = offsets_of(sizes[order])[:-1]
            chunks = [splicing.picked(chunk, starts, sizes) for chunk in chunks]
        return chunks


def _cut(segment: Segment, starts: Array, sizes: Array) -> Chunk:
    """Some ranges of a segment's rows, end to end. A single one stays in place."""
    first, stops = int(starts.min()), starts + sizes
    if len(starts) == 1:
        return segment.chunk(first, stops.item(0))
    try:
        return splicing.picked(segment.chunk(first, int(stops.max())), starts - first, sizes)
    except CorruptError:  # perhaps only in rows between, which were deleted for that
        return splicing.joined(list(map(segment.chunk, starts.tolist(), stops.tolist())))


class EditedItems:
    """`Items` of the elements, from those of the rows.

    Attributes:
        runs: which items each run of the remap has.
    """

    def __init__(self, stored: Items, remap: Remap) -> None:
        self._stored, self._remap = stored, remap
        self._firsts = stored.bounds(remap.rows)[:, 0]
        lasts = remap.rows + (remap.runs.ends - remap.runs.starts) - 1
        self.runs = Runs(stored.bounds(lasts)[:, 1] - self._firsts)

    def bounds(self, indices: Array) -> Array:
        """Where each of some elements starts and stops."""
        runs, places = self._remap.runs.find(indices)
        shifts = self.runs.starts[runs] - self._firsts[runs]
        bounds: Array = self._stored.bounds(self._remap.rows[runs] + places) + shifts[:, None]
        return bounds

    def _ranges(self, starts: Array, sizes: Array) -> tuple[Array, Array]:
        runs, starts, sizes = self.runs.split(starts, sizes)
        return starts + self._firsts[runs], sizes

    def is_cold(self) -> bool:
        """As for `Items`."""
        return self._stored.is_cold()

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        """As for `Items`."""
        self._stored.announce(*self._ranges(starts, sizes), need)

    def gather(self, starts: Array, sizes: Array) -> Array:
        """As for `Items`."""
        return self._stored.gather(*self._ranges(starts, sizes))

    def read_exactly(self, starts: Array, sizes: Array) -> Array:
        """As for `Items`."""
        return self._stored.read_exactly(*self._ranges(starts, sizes))
