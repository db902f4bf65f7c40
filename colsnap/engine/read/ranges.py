"""Checked bytes for many ranges in many shards at once.

A Python loop over shards or rows would cost more than the copying does. So all of this is
arithmetic on arrays that have a row for each part and a column for each element asked for.

Every block has a key: one number, which rises by one from each block of a part to the next. In a
mapped shard it is the address of the block's flag in `Shard.seen`, so one gather finds all flags.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.chunk import expand
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.shard import Part
from colsnap.engine.read import memory
from colsnap.engine.read.checked import Shard, compare, read_blocks
from colsnap.engine.read.paging import DiskAdvice
from colsnap.engine.read.shards import Shards

Check: TypeAlias = Callable[[], object]
"""Raises `CorruptError` unless some located bytes are right, and keeps their addresses valid.

Call it before the bytes are used for anything but a copy. After a copy of large rows it is
quicker, since that has brought them into the processor's cache.
"""

_CHECKSUM = np.dtype(np.uint64)


def nothing_to_check() -> None:
    """The `Check` of bytes that have been checked before."""


class Request(NamedTuple):
    """The shards that a batch comes from, and what is known of them."""

    shards: Array  # the number of each element's shard
    source: Shards  # what opens them
    unchecked: bool = False  # whether any has blocks left to check
    advice: DiskAdvice | None = None  # where to announce ranges first, if they may be on the disk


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
        self._open: dict[int, Shard] = {}  # keeps mappings alive for as long as their addresses

    def add(self, number: int, shard: Shard) -> None:
        """Record where the parts of a shard lie."""
        if self._mapped:
            shard = self._open.setdefault(number, shard)
        base = shard.address
        keys = shard.seen_address if self._mapped else number << 32
        parts = [shard.parts[name][role] for name, role in self._names]
        self._tables[:, :, number] = (
            [base + part.offset for part in parts],
            [base + shard.sums_offset + 8 * part.first_block for part in parts],
            [keys + part.first_block for part in parts],
            [part.size for part in parts],
        )

    def locate(self, request: Request, starts: Array, sizes: Array) -> tuple[Array, Check]:
        """The address of each range, which must lie inside its part, and their `Check`."""
        if not self._mapped:
            addresses, buffer = self._read(request, starts, sizes)
            return addresses, lambda: buffer
        addresses = self.starts.take(request.shards, 1)
        addresses += starts
        looks = request.unchecked or request.advice
        blocks = self._announced(request, addresses, starts, sizes) if looks else None
        return addresses, partial(self._check, request, blocks) if blocks else nothing_to_check

    def announce(self, request: Request, starts: Array, sizes: Array) -> Array:
        """Have the disk start on mapped ranges. Returns their addresses, with nothing checked."""
        addresses: Array = self.starts.take(request.shards, 1) + starts
        self._announced(request, addresses, starts, sizes)
        return addresses

    def _announced(
        self, request: Request, addresses: Array, starts: Array, sizes: Array
    ) -> _Blocks | None:
        """The unseen blocks under mapped ranges, once any `advice` has heard of all to be read."""
        blocks = self._unseen(request, starts, sizes) if request.unchecked else None
        if request.advice:
            ranges = [(addresses.ravel(), np.broadcast_to(sizes, starts.shape).ravel())]
            if blocks:
                ranges += (blocks.starts, blocks.sizes), (blocks.sums, np.full_like(blocks.sums, 8))
            request.advice.announce_all(*np.concatenate(ranges, axis=1))
        return blocks

    def _unseen(self, request: Request, starts: Array, sizes: Array) -> _Blocks | None:
        _, keys, ranges = self._keys_under(request, starts, sizes)
        seen = memory.are_set(keys)
        if np.count_nonzero(seen) == len(seen):
            return None
        new = np.flatnonzero(~seen)
        return self._distinct(request, keys[new], new if ranges is None else ranges[new])

    def _keys_under(
        self, request: Request, starts: Array, sizes: Array
    ) -> tuple[Array, Array, Array | None]:
        """The keys of the blocks that ranges touch.

        Returns the first key of each range, all the keys, and the number of each key's range. The
        last is None if every range touches exactly one block.
        """
        first, ends = np.divmod(starts, self._block)
        first += self._keys.take(request.shards, 1)
        ends += sizes
        if not np.count_nonzero(ends > self._block) and np.count_nonzero(sizes) == sizes.size:
            return first, first.ravel(), None
        counts = ((ends + self._block - 1) // self._block * (sizes > 0)).ravel()
        return first, expand(first.ravel(), counts), np.arange(len(counts)).repeat(counts)

    def _distinct(self, request: Request, keys: Array, ranges: Array) -> _Blocks:
        order = keys.argsort()
        keys = keys[order]
        fresh = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=fresh[1:])
        keys = keys[fresh]
        parts, elements = np.divmod(ranges[order[fresh]], len(request.shards))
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

    def _check(self, request: Request, blocks: _Blocks) -> None:
        expected = memory.gatherer(_CHECKSUM)(blocks.sums).tolist()
        found = memory.in_place(blocks.starts, blocks.sizes)
        compare(found, expected, lambda at: self._place(request, blocks, at))
        # Keys are sorted, so each shard's are together.
        cuts = np.flatnonzero(blocks.shards[1:] != blocks.shards[:-1]) + 1
        start = 0
        for stop in (*cuts.tolist(), len(blocks.keys)):
            shard = self._open[blocks.shards.item(start)]
            shard.mark(blocks.keys[start:stop])
            start = stop
        if not request.advice:
            shard.sweep()

    def _read(self, request: Request, starts: Array, sizes: Array) -> tuple[Array, Array]:
        """Read the blocks under the ranges into one buffer, neighbours in one request."""
        first, keys, ranges = self._keys_under(request, starts, sizes)
        blocks = self._distinct(request, keys, np.arange(len(keys)) if ranges is None else ranges)
        apart = (np.diff(blocks.keys, prepend=-2) != 1) | (np.diff(blocks.parts, prepend=-1) != 0)
        heads, run_of = np.flatnonzero(apart), apart.cumsum() - 1
        shards = blocks.shards[heads].tolist()
        files = {number: request.source.file(number) for number in set(shards)}
        runs = zip(
            map(files.__getitem__, shards),
            blocks.starts[heads].tolist(),
            np.add.reduceat(blocks.sizes, heads).tolist(),
            self._block.ravel()[blocks.parts[heads]].tolist(),
            blocks.sums[heads].tolist(),
            strict=True,
        )
        buffer, places = read_blocks(
            list(runs), lambda at: self._place(request, blocks, at), bool(request.advice)
        )
        # An empty range has no block, and any address in the buffer serves it.
        in_buffer = (
            np.array(places, np.int64)[run_of] + blocks.starts - blocks.starts[heads][run_of]
        )
        addresses = np.append(in_buffer, 0)[blocks.keys.searchsorted(first)]
        return addresses + memory.address_of(buffer) + starts % self._block * (sizes > 0), buffer
