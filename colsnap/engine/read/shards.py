"""Lists of shards, each opened when it is first needed.

There are no locks, so a fork can come at any moment. Where two threads open the same shard,
`setdefault` picks one result for both.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any, NamedTuple

from colsnap.codecs.column import Column
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.group import Group
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.paging import DiskAdvice
from colsnap.engine.read.segment import Segment
from colsnap.engine.storage import Location, allowance
from colsnap.index.runs import Runs

_MAX_KEPT_PATHS = 1 << 13
_MAX_UNMAPPED_SEGMENTS = 1 << 15  # whose footers are kept though their shards are not mapped


class OpenShard(NamedTuple):
    """A shard, and its segment for each column."""

    shard: Shard
    segments: dict[str, Segment]


class GroupShards:
    """Opens `columns` in the shards of one group of a stored dataset.

    Attributes:
        size: the bytes that those columns take.
    """

    def __init__(self, root: Location, group: Group, columns: dict[str, Column], mmap: bool):
        self.root, self.group, self.columns, self.advice = root, group, columns, DiskAdvice()
        self.size = sum(group.sizes[name] for name in columns)
        self._mmap = mmap and root.can_map(self.size)
        self._mapped: dict[int, OpenShard] = {}  # never dropped, since checks would be lost
        self._unmapped: dict[int, OpenShard] = {}
        self._pages: dict[Any, Any] = {}

    def file(self, number: int) -> Location:
        """Where a shard is."""
        shards = self.group.shards
        file = versions.shard_file(self.root, shards["name"][number])
        return file.immutable(shards["size"][number], shards["checksum"][number])

    def is_open(self, number: int) -> bool:
        """Whether `open` has no footer to read."""
        return number in self._mapped or number in self._unmapped

    def open(self, number: int) -> OpenShard:
        """One shard."""
        if found := self._mapped.get(number):
            return found
        if found := self._unmapped.get(number):
            shard = found.shard
            if not (self.root.is_remote and self._mmap and shard.file.map(shard.spans) is not None):
                return found  # otherwise it has all been downloaded since, and is opened anew
        entry, fleeting = self.group.entry(number), allowance.exceeds(self.size)
        file, names = self.file(number), self.group.stored_names(number)
        shard = Shard(file, entry, self.columns, names, self._mmap, self.advice, fleeting)
        found = OpenShard(shard, {name: Segment(shard, name, self._pages) for name in self.columns})
        if shard.data is not None:
            return self._mapped.setdefault(number, found)
        if len(self._unmapped) * len(self.columns) >= _MAX_UNMAPPED_SEGMENTS:
            with suppress(KeyError):  # another thread may have emptied it
                self._unmapped.popitem()  # the newest, so that the rest keep being of use
        return self._unmapped.setdefault(number, found)


class Shards:
    """The shards of any groups, end to end and numbered from 0. All lie in one kind of storage.

    Attributes:
        runs: which elements each shard has.
        size: the bytes that the columns take.
    """

    def __init__(self, groups: Sequence[GroupShards]) -> None:
        self.groups, self.remote, self.advice = groups, groups[0].root.is_remote, groups[0].advice
        rows = [one.group.shards["rows"] for one in groups]
        self.runs = Runs(rows[0] if len(rows) == 1 else list(chain.from_iterable(rows)))
        self.size = sum(one.size for one in groups)
        self._files: dict[int, Location] = {}
        self._firsts = list(accumulate(map(len, rows), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def owner(self, number: int) -> tuple[GroupShards, int]:
        """The group that has a shard, and its number there."""
        place = bisect_right(self._firsts, number) - 1
        return self.groups[place], number - self._firsts[place]

    def file(self, number: int) -> Location:
        """Where a shard is."""
        if (file := self._files.get(number)) is None:
            file = GroupShards.file(*self.owner(number))
            if len(self._files) < _MAX_KEPT_PATHS:
                self._files[number] = file
        return file

    def open(self, number: int) -> OpenShard:
        """One shard."""
        if len(self.groups) == 1:
            return self.groups[0].open(number)
        return GroupShards.open(*self.owner(number))

    def shard(self, number: int) -> Shard:
        """One shard, without its segments."""
        return self.open(number).shard

    def cover(self, start: int, stop: int) -> Iterator[tuple[OpenShard, int, int]]:
        """The shards that hold a range of elements, with where it starts and stops in them."""
        for number, first, last in self.runs.cover(start, stop):
            yield self.open(number), first, last

    def expect(self, numbers: Iterable[int]) -> None:
        """Fetch the footers and indexes of remote shards together, before each is opened."""
        if self.remote and (
            requests := [
                (owner.file(own), [owner.group.entry(own).tail_span])
                for owner, own in map(self.owner, numbers)
                if not owner.is_open(own)
            ]
        ):
            requests[0][0].fill_cache(requests)
