"""Checked bytes for many ranges in many shards at once.

A Python loop over shards or rows would cost more than the copying does. So all of this is
arithmetic on arrays that have a row for each part and a column for each element asked for.

Every block has a key: one number, which rises by one from each block of a part to the next. In a
mapped shard it is the address of the block's flag in `Shard.seen`, so one gather finds all flags.

Blocks are fetched into a buffer if their shard is not mapped, or if `Residence` says that their
part would not stay in the page cache. Those are checked every time.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.chunk import expand
from colsnap.codecs.forms.stored_rows import SHORT_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.shard import Part
from colsnap.engine.read import memory
from colsnap.engine.read.checked import Shard, compare
from colsnap.engine.read.paging import DiskAdvice
from colsnap.engine.read.residence import Residence, Way
from colsnap.engine.read.shards import Shards
from colsnap.engine.storage.transfers import Transfer

Check: TypeAlias = Callable[[], object]

_Some: TypeAlias = "Array | slice"  # the numbers of some parts, or all

_CHECKSUM = np.dtype(np.uint64)
_FEW_MISSES = 32  # with fewer than one in this many, announcing costs more than it saves
_BLANK = np.zeros(2 * mmap.PAGESIZE + SHORT_BYTES, np.uint8)
_NOWHERE = memory.address_of(_BLANK) + mmap.PAGESIZE & -mmap.PAGESIZE  # serves empty ranges


def _nothing() -> None:
    pass


class Located(NamedTuple):
    """Ranges in memory. Their addresses are valid for as long as this lives.

    Both functions raise `CorruptError` unless the bytes are right, and are called once.

    Attributes:
        arrive: to be called before any byte is read. It waits for those that are being fetched.
        check: to be called before the bytes are used for anything but a copy. After a copy of
            large rows it is quicker, since that has brought them into the processor's cache.
        fetched: whether any lie in a buffer, and not in a mapping.
    """

    addresses: Array
    check: Check = _nothing
    arrive: Check = _nothing
    fetched: bool = False


class Request(NamedTuple):
    """The shards that a batch comes from, and what is known of them."""

    shards: Array  # the number of each element's shard
    source: Shards  # what opens them
    unchecked: bool = False  # whether any has blocks left to check
    advice: DiskAdvice | None = None  # where to announce ranges first, if they may be on the disk
    residence: Residence | None = None  # if some parts may not stay in the page cache
    held: Array | None = None  # for each part and element, its origin in a checked stretch


class _Blocks(NamedTuple):
    """Distinct blocks, in the order of their keys."""

    keys: Array
    parts: Array
    shards: Array
    numbers: Array  # in their parts
    starts: Array
    sizes: Array
    sums: Array  # where their checksums are


class Ranges:
    """Finds ranges in some parts of each shard: at addresses if `mapped`, else at offsets in files.

    `parts` names each by its column and role, with the size of its blocks.
    """

    def __init__(self, parts: list[tuple[str, str, int]], shards: int, mapped: bool) -> None:
        self._names, self._mapped = [part[:2] for part in parts], mapped
        self._block = np.array([part[2] for part in parts], np.int64).reshape(-1, 1)
        # For each part in each shard: its start, its first checksum, its first key and its size.
        self._tables = np.zeros((4, len(parts), shards), np.int64)
        self.starts, _, self._keys, self.sizes = self._tables
        self._bases = np.zeros(shards, np.int64)  # the address of each file
        self._open: dict[int, Shard] = {}  # keeps mappings alive for as long as their addresses

    def add(self, number: int, shard: Shard) -> None:
        """Record where the parts of a shard lie."""
        if self._mapped:
            shard = self._open.setdefault(number, shard)
        base = self._bases[number] = shard.address
        keys = shard.seen_address if self._mapped else number << 32
        parts = [shard.parts[name][role] for name, role in self._names]
        self._tables[:, :, number] = (
            [base + part.offset for part in parts],
            [base + shard.sums_offset + 8 * part.first_block for part in parts],
            [keys + part.first_block for part in parts],
            [part.size for part in parts],
        )

    def locate(self, request: Request, starts: Array, sizes: Array) -> Located:
        """Find ranges, which must lie inside their parts, and have the disk start on them."""
        if request.held is not None:
            return Located(request.held + starts, fetched=not self._mapped)
        addresses = self.starts.take(request.shards, 1)
        addresses += starts
        quiet = self._mapped and not (request.unchecked or request.advice or request.residence)
        if quiet or not self._names:
            return Located(addresses)
        ways = np.full(len(self._names), Way.MAPPED if self._mapped else Way.FETCHED)
        if residence := request.residence:
            offsets = addresses - self._bases[request.shards]
            for at, (name, role) in enumerate(self._names):
                if (part := (name, role == "values")) in residence.tight:
                    ways[at] = max(ways[at], residence.way(part, request.shards, offsets[at]))
        fetches = np.count_nonzero(ways)
        found = self._fetch(request, ways, starts, sizes, addresses) if fetches else None
        if found is None:
            return Located(addresses, self._in_mapping(request, slice(None), starts, sizes))
        if fetches == len(ways):
            return found
        rest = np.flatnonzero(ways == Way.MAPPED)
        return found._replace(check=self._in_mapping(request, rest, starts, sizes))

    def _in_mapping(self, request: Request, parts: _Some, starts: Array, sizes: Array) -> Check:
        """Tell any `advice` of all that is to be read in some parts, and plan its check."""
        starts, sizes = starts[parts], sizes[parts]
        blocks = self._unseen(request, parts, starts, sizes) if request.unchecked else None
        if request.advice:
            addresses = self.starts[parts].take(request.shards, 1) + starts
            ranges = [(addresses.ravel(), np.broadcast_to(sizes, starts.shape).ravel())]
            if blocks:
                ranges += (blocks.starts, blocks.sizes), (blocks.sums, np.full_like(blocks.sums, 8))
            firsts, lengths = np.concatenate(ranges, axis=1)
            # Where memory is short, a fault that a sample let through pushes out the next rows.
            every = bool(request.residence and request.residence.is_missing())
            request.advice.announce_all(firsts, lengths, every=every)
        return partial(self._check, request, blocks) if blocks else _nothing

    def _unseen(
        self, request: Request, parts: _Some, starts: Array, sizes: Array
    ) -> _Blocks | None:
        _, keys, ranges = self._keys_under(request, parts, starts, sizes)
        seen = memory.are_set(keys)
        if np.count_nonzero(seen) == len(seen):
            return None
        new = np.flatnonzero(~seen)
        return self._distinct(request, parts, keys[new], new if ranges is None else ranges[new])

    def _keys_under(
        self, request: Request, parts: _Some, starts: Array, sizes: Array
    ) -> tuple[Array, Array, Array | None]:
        """The keys of the blocks that ranges touch.

        Returns the first key of each range, all the keys, and the number of each key's range. The
        last is None if every range touches exactly one block.
        """
        block = self._block[parts]
        first, ends = np.divmod(starts, block)
        first += self._keys[parts].take(request.shards, 1)
        ends += sizes
        if not np.count_nonzero(ends > block) and np.count_nonzero(sizes) == sizes.size:
            return first, first.ravel(), None
        counts = ((ends + block - 1) // block * (sizes > 0)).ravel()
        return first, expand(first.ravel(), counts), np.arange(len(counts)).repeat(counts)

    def _distinct(self, request: Request, among: _Some, keys: Array, ranges: Array) -> _Blocks:
        order = keys.argsort()
        keys = keys[order]
        fresh = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=fresh[1:])
        keys = keys[fresh]
        parts, elements = np.divmod(ranges[order[fresh]], len(request.shards))
        parts = parts if isinstance(among, slice) else among[parts]
        shards, block = request.shards[elements], self._block.ravel()[parts]
        start, sums, first, size = self._tables[:, parts, shards]
        numbers = keys - first
        skipped = numbers * block
        sizes = np.minimum(block, size - skipped)
        return _Blocks(keys, parts, shards, numbers, start + skipped, sizes, sums + 8 * numbers)

    def _place(self, request: Request, blocks: _Blocks, at: int) -> tuple[Shard, Part, int]:
        shard = request.source.shard(blocks.shards.item(at))
        name, role = self._names[blocks.parts.item(at)]
        return shard, shard.parts[name][role], blocks.numbers.item(at)

    def _compare(self, request: Request, blocks: _Blocks) -> None:
        expected = memory.gatherer(_CHECKSUM)(blocks.sums).tolist()
        found = memory.in_place(blocks.starts, blocks.sizes)
        compare(found, expected, lambda at: self._place(request, blocks, at))

    def _check(self, request: Request, blocks: _Blocks) -> None:
        self._compare(request, blocks)
        # Keys are sorted, so each shard's are together.
        cuts = np.flatnonzero(blocks.shards[1:] != blocks.shards[:-1]) + 1
        start = 0
        for stop in (*cuts.tolist(), len(blocks.keys)):
            shard = self._open[blocks.shards.item(start)]
            shard.mark(blocks.keys[start:stop])
            start = stop
        if not (request.advice or request.residence):
            shard.sweep()

    def _fetch(
        self, request: Request, ways: Array, starts: Array, sizes: Array, addresses: Array
    ) -> Located | None:
        """Start reading the blocks under the ranges, neighbours in one request.

        Ranges in mapped parts keep their `addresses`. None if a file lives on only as a mapping.
        """
        parts = np.flatnonzero(ways)
        starts, sizes, addresses = starts[parts], sizes[parts], addresses.copy()
        first, keys, ranges = self._keys_under(request, parts, starts, sizes)
        if not len(keys):
            addresses[parts] = _NOWHERE
            return Located(addresses, fetched=True)
        ranges = np.arange(len(keys)) if ranges is None else ranges
        blocks = self._distinct(request, parts, keys, ranges)
        apart = np.ones(len(blocks.keys), bool)
        apart[1:] = blocks.keys[1:] - blocks.keys[:-1] != 1
        apart[1:] |= blocks.parts[1:] != blocks.parts[:-1]
        heads, run_of = np.flatnonzero(apart), apart.cumsum() - 1
        transfer, runs, sums = self._transfer(request, blocks, heads, ways)
        _heed_refusal(request, transfer)
        if transfer.lost and self._mapped:
            return None
        base = memory.address_of(transfer.buffer)
        places = (base + runs - blocks.starts[heads])[run_of] + blocks.starts
        if sums is not None:
            blocks = blocks._replace(sums=(base + sums - blocks.sums[heads])[run_of] + blocks.sums)
        # An empty range has no block, and any address in the buffer serves it.
        found = places.take(blocks.keys.searchsorted(first), mode="clip")
        addresses[parts] = found + starts % self._block[parts] * (sizes > 0)
        arrive = partial(self._arrive, request, transfer, blocks._replace(starts=places))
        return Located(addresses, arrive=arrive, fetched=True)

    def _transfer(
        self, request: Request, blocks: _Blocks, heads: Array, ways: Array
    ) -> tuple[Transfer, Array, Array | None]:
        """Start on runs of blocks. Gives each one's place, and that of its unmapped checksums."""
        shards, sizes = blocks.shards[heads], np.add.reduceat(blocks.sizes, heads)
        offsets, file = blocks.starts[heads] - self._bases[shards], request.source.file
        cached, count = ways[blocks.parts[heads]] != Way.DIRECT, len(heads)
        if not self._mapped:
            shards, offsets = np.tile(shards, 2), np.append(offsets, blocks.sums[heads])
            sizes = np.append(sizes, 8 * np.diff(heads, append=len(blocks.keys)))
            cached = np.append(cached, np.ones(count, bool))
        order, direct = np.lexsort((shards, cached)), len(cached) - int(np.count_nonzero(cached))
        cold = self._mapped or bool(request.advice)
        ranges = shards[order], offsets[order], sizes[order]
        transfer, places = Transfer(file, *ranges, direct, cold, SHORT_BYTES), np.empty_like(order)
        places[order] = transfer.places
        return transfer, places[:count], None if self._mapped else places[count:]

    def _arrive(self, request: Request, transfer: Transfer, blocks: _Blocks) -> None:
        if transfer.wait() > len(blocks.keys) // _FEW_MISSES and not self._mapped:
            request.source.advice.missed()
        _heed_refusal(request, transfer)
        self._compare(request, blocks)


def _heed_refusal(request: Request, transfer: Transfer) -> None:
    if transfer.refused and request.residence:
        request.residence.note_refusal()
