"""Which parts of a table stay in the page cache, and so how each is best read.

Caching a part saves one disk request for each row that is read, however large its rows are. So of
all the parts that the process is reading at random, the smallest stay, as far as memory goes:

    smallest parts --> |   safe: mapped   | tight: fetched while they miss |  outside: direct
                       0               3/4 of the room                 1.5 times the room

A tight part is not left to page faults, since each reads hundreds of pages around it. Those push
out rows that were just announced, which then fault in their turn. Other processes may want the same
room, so once such faults show, every part is tight for as long as it misses.

A part counts only for the share of it that reads keep to, since a view or a sampler may want
little of a large dataset. That share is estimated as fish are in a lake: mark a sample of what is
read, and see how soon the marks come back.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from time import perf_counter
from typing import TypeAlias

import numpy as np

from colsnap.codecs.column import Column
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.read.shards import Shards
from colsnap.engine.storage import allowance
from colsnap.engine.storage.transfers import is_cached, major_faults

PartName: TypeAlias = tuple[str, bool]
"""A column's name, and True for its values or False for its indexes."""

_SAFE = 0.75
_FETCH_FROM, _DIRECT_FROM = 1 / 8, 1 / 3  # rates of misses; one costs about three direct reads
_STAYS_BELOW = 1 / 32  # the rate under which a part is taken to stay in the cache
_STRAY_FAULTS, _THRASHING = 16, 1 / 4  # faults in a read, and for a row; warming up causes fewer
_MAX_TRIAL = 1 << 30  # bytes that are read through the cache before a table is taken as a whole
_MARKS = 1024  # for as much data as the cache has room for
_RECAPTURES = 16  # for one estimate
_IDLE = 10.0  # seconds after which a table that is not read counts no more
_RETRY = 30.0  # seconds
_REVIEWS = 8  # in a second
_PROBED, _PROBED_BYTES = 128, 1 << 21  # a row is looked for in the cache once in this many
_MAX_PROBES = 4  # in one read
_MEMORY = 16  # about how many of those the rate of misses goes by
_ODD = np.uint64(0x9E3779B97F4A7C15)

_living: set[weakref.ref[Residence]] = set()


class Way(IntEnum):
    """How to get at the rows of a part."""

    MAPPED = 0
    FETCHED = 1  # into a buffer, through the page cache
    DIRECT = 2  # into a buffer, past it


class _Claims:
    """How much memory each part that the process is reading would take."""

    def __init__(self) -> None:
        self._sizes: dict[object, float] = {}
        for reference in _living.copy():
            for key, size in residence.claims() if (residence := reference()) else ():
                self._sizes[key] = max(size, self._sizes.get(key, 0))
        self._rising = sorted(self._sizes.values())
        self._sums = list(accumulate(self._rising, initial=0.0))

    def up_to(self, key: object, size: float) -> float:
        """What a part takes, at the `size` that it has now, with all that are no larger."""
        counted = self._sizes.get(key, 0)
        others = self._sums[bisect_right(self._rising, size)] - (counted if counted <= size else 0)
        return others + size


@lru_cache(maxsize=1)
def _claims_at(review: int) -> _Claims:
    return _Claims()


class Residence:
    """Follows the random reads of a table that has had to wait for the disk. It only advises.

    Attributes:
        tight: for each part that is not safe, how often its rows have lately missed the cache.
    """

    def __init__(self, shards: Shards, columns: dict[str, Column]) -> None:
        self._shards, self._sizes = shards, dict[PartName, int]()
        for name, column in columns.items():
            size = sum(one.group.sizes[name] for one in shards.groups)
            index = 8 * shards.runs.total if column.row_items is None else 0
            self._sizes.update({(name, True): max(0, size - index), (name, False): index})
        self._size, self._largest = max(1, sum(self._sizes.values())), max(1, *self._sizes.values())
        self._probed = max(1, min(_PROBED, _PROBED_BYTES * shards.runs.total // self._size))
        self._identity = shards.file(0), len(shards)  # the same data may be open twice
        self._marks: set[int] = set()
        self._chances = self._recaptures = self._review = 0
        self._rows = dict.fromkeys(self._sizes, 0)  # how many have been read
        self._probes = self._rows.copy()  # and how many of those were looked for in the cache
        self._share, self._on_trial = 0.0, True
        self.tight: dict[PartName, float] = {}
        self._outside: set[PartName] = set()
        self._refused_until, self._faults = 0.0, major_faults()
        _living.add(weakref.ref(self, _living.discard))

    def claims(self) -> Iterator[tuple[object, float]]:
        """Each part that is in use, and how much memory it would take."""
        if self._shards.advice.idle_time() < _IDLE:
            for part, size in self._sizes.items():
                yield (self._identity, part), size * self._share

    def note(self, places: Array, total: int, length: int = 1) -> None:
        """Take in reads of `length` from some `places`, in a table that is `total` long."""
        room = allowance.cache_room()
        # What one read brings in: a block of each part, of which the largest's has fewest rows.
        stretch = max(length, BLOCK_BYTES * total // self._largest)
        # A power of two, so that the same stretches are marked while the room changes a little.
        rarity = (room * total // (_MARKS * stretch * self._size)).bit_length()
        stretches = (places // stretch).view(np.uint64)
        marked = stretches[stretches * _ODD >> 32 & (1 << rarity) - 1 == 0]
        on_trial, faults, self._faults = self._on_trial, self._faults, major_faults()
        self._estimate(marked.tolist(), (stretch << rarity) / total, room / self._size)
        thrashing = self._faults - faults > max(_STRAY_FAULTS, len(places) * _THRASHING)
        review = int(perf_counter() * _REVIEWS)
        if review != self._review or thrashing or on_trial != self._on_trial:
            self._review = review
            self._sort(room, thrashing)

    def _sort(self, room: int, thrashing: bool) -> None:
        """Decide which parts are tight, and which outside."""
        up_to, before = _claims_at(self._review).up_to, self.tight
        loads = {
            part: up_to((self._identity, part), size * self._share) / room
            for part, size in self._sizes.items()
            if size
        }
        self.tight = {
            part: before.get(part, 1)
            for part, load in loads.items()
            if load > _SAFE or thrashing or before.get(part, 0) > _STAYS_BELOW
        }
        self._outside = {part for part, load in loads.items() if load > allowance.OVERFULL}

    def is_missing(self) -> bool:
        """Whether any tight part has lately missed the cache."""
        return any(rate > _STAYS_BELOW for rate in list(self.tight.values()))

    def _estimate(self, marked: list[int], weight: float, room: float) -> None:
        """Update the share in use. One mark stands for `weight` of the table, and so on."""
        marks = self._marks
        for mark in marked:
            self._chances += len(marks)
            self._recaptures += mark in marks
            marks.add(mark)
        touched = len(marks) * weight
        if self._recaptures >= _RECAPTURES:
            self._share = min(1, self._chances / self._recaptures * weight)
            self._chances = self._recaptures = 0
            self._on_trial = False
        elif self._on_trial:
            self._on_trial = touched < min(room / 2, _MAX_TRIAL / self._size)
            self._share = touched if self._on_trial else 1
        elif touched > allowance.OVERFULL * room:
            marks.clear()  # old ones would hide a later turn to a smaller share
            self._share, self._chances, self._recaptures = 1, 0, 0
        self._share = min(1, max(self._share, touched))

    def note_refusal(self) -> None:
        """Take in that the system has turned a direct read down, as it may for a passing cause."""
        self._refused_until = perf_counter() + _RETRY

    def way(self, part: PartName, shards: Array, offsets: Array) -> Way:
        """How to read rows of a tight part, given where they start in their shards' files.

        It looks for a few of them in the cache. A block shuffle, for one, has loaded them already.
        """
        tight, first = self.tight, -self._rows[part] % self._probed
        misses, self._rows[part] = tight.get(part, 0), self._rows[part] + len(shards)
        for at in range(first, len(shards), self._probed)[:_MAX_PROBES]:
            missed = not is_cached(self._shards.file(shards.item(at)), offsets.item(at))
            probes = self._probes[part] = self._probes[part] + 1  # the first outweigh the guess
            misses = tight[part] = misses + (missed - misses) / min(probes, _MEMORY)
        if misses > _DIRECT_FROM and part in self._outside and perf_counter() > self._refused_until:
            return Way.DIRECT
        return Way.FETCHED if misses > _FETCH_FROM else Way.MAPPED
