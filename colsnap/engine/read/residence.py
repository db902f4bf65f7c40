"""Which parts of a table stay in the page cache, and so how each is best read.

Caching a part saves one disk request for each row that is read, however large its rows are. So of
all the parts that the process is reading at random, the smallest stay, as far as memory goes:

    smallest parts --> |   safe: mapped   | tight: fetched while they miss |  outside: direct
                       0               3/4 of the room                 1.5 times the room

A tight part is not left to page faults, since each reads hundreds of pages around it. Those push
out rows that were just announced, which then fault in their turn.

A part counts only for the share of it that reads keep to, since a view or a sampler may want
little of a large dataset. That share is estimated as fish are in a lake: mark a sample of what is
read, and see how soon the marks come back.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from time import perf_counter
from typing import TypeAlias

import numpy as np

from colsnap.codecs.column import Column
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.read.shards import Shards
from colsnap.engine.storage import allowance
from colsnap.engine.storage.transfers import is_cached

PartName: TypeAlias = tuple[str, bool]
"""A column's name, and True for its values or False for its indexes."""

_SAFE = 0.75
_FETCH_FROM, _DIRECT_FROM = 1 / 8, 1 / 3  # rates of misses; one costs about three direct reads
_MAX_TRIAL = 1 << 30  # bytes that are read through the cache before a table is taken as a whole
_MARKS = 1024  # for as much data as the cache has room for
_RECAPTURES = 16  # for one estimate
_IDLE = 10.0  # seconds after which a table that is not read counts no more
_RETRY = 30.0  # seconds
_REVIEWS = 8  # in a second
_PROBED = 128  # one row in this many is looked for in the cache
_MAX_PROBES = 4  # in one read
_MEMORY = 16  # about how many of those the rate of misses goes by
_ODD = np.uint64(0x9E3779B97F4A7C15)

_living: set[weakref.ref[Residence]] = set()


class Way(IntEnum):
    """How to get at the rows of a part."""

    MAPPED = 0
    FETCHED = 1  # into a buffer, through the page cache
    DIRECT = 2  # into a buffer, past it


@lru_cache(maxsize=1)
def _limits(review: int) -> list[float]:
    """The sizes from which parts are tight, and outside."""
    claims: dict[object, float] = {}
    for reference in _living.copy():
        for key, size in residence.claims() if (residence := reference()) else ():
            claims[key] = max(size, claims.get(key, 0))
    sizes = np.sort([*claims.values(), np.inf])
    rooms = np.multiply((_SAFE, allowance.OVERFULL), allowance.cache_room())
    return list(sizes[sizes.cumsum().searchsorted(rooms, "right")])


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
        self._size = max(1, sum(self._sizes.values()))
        self._identity = shards.file(0), len(shards)  # the same data may be open twice
        self._marks: set[int] = set()
        self._chances = self._recaptures = self._review = 0
        self._rows = dict.fromkeys(self._sizes, 0)  # how many have been read
        self._share, self._on_trial = 0.0, True
        self.tight: dict[PartName, float] = {}
        self._outside: set[PartName] = set()
        self._refused_until = 0.0
        _living.add(weakref.ref(self, _living.discard))

    def claims(self) -> Iterator[tuple[object, float]]:
        """Each part that is in use, and how much memory it would take."""
        if self._shards.advice.idle_time() < _IDLE:
            for part, size in self._sizes.items():
                yield (self._identity, part), size * self._share

    def note(self, places: Array, total: int, length: int = 1) -> None:
        """Take in reads of `length` from some `places`, in a table that is `total` long."""
        room = allowance.cache_room()
        stretch = max(length, BLOCK_BYTES * total // self._size)  # what one read brings in
        # A power of two, so that the same stretches are marked while the room changes a little.
        rarity = (room * total // (_MARKS * stretch * self._size)).bit_length()
        stretches = (places // stretch).view(np.uint64)
        marked = stretches[stretches * _ODD >> 32 & (1 << rarity) - 1 == 0]
        self._estimate(marked.tolist(), (stretch << rarity) / total, room / self._size)
        if (review := int(perf_counter() * _REVIEWS)) != self._review:
            self._review, (tight, outside) = review, _limits(review)
            sizes = [(part, size * self._share) for part, size in self._sizes.items() if size]
            self.tight = {part: self.tight.get(part, 1) for part, size in sizes if size >= tight}
            self._outside = {part for part, size in sizes if size >= outside}

    def is_missing(self) -> bool:
        """Whether any tight part has lately missed the cache."""
        return any(rate > 1 / _MEMORY / 2 for rate in list(self.tight.values()))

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
        elif (
            touched > allowance.OVERFULL * room
        ):  # old marks would hide a later turn to a smaller share
            marks.clear()
            self._share, self._chances, self._recaptures = 1, 0, 0
        self._share = min(1, max(self._share, touched))

    def note_refusal(self) -> None:
        """Take in that the system has turned a direct read down, as it may for a passing cause."""
        self._refused_until = perf_counter() + _RETRY

    def way(self, part: PartName, shards: Array, offsets: Array) -> Way:
        """How to read rows of a tight part, given where they start in their shards' files.

        It looks for a few of them in the cache. A block shuffle, for one, has loaded them already.
        """
        tight, first = self.tight, -self._rows[part] % _PROBED
        misses, self._rows[part] = tight.get(part, 0), self._rows[part] + len(shards)
        for at in range(first, len(shards), _PROBED)[:_MAX_PROBES]:
            missed = not is_cached(self._shards.file(shards.item(at)), offsets.item(at))
            misses = tight[part] = misses + (missed - misses) / _MEMORY
        if misses > _DIRECT_FROM and part in self._outside and perf_counter() > self._refused_until:
            return Way.DIRECT
        return Way.FETCHED if misses > _FETCH_FROM else Way.MAPPED
