"""Finds many byte ranges in many shards at once, and checks the blocks under them.

A Python loop over shards or rows would cost more than the copying does, so all of this is
arithmetic on arrays with a row for each part and a column for each element asked for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.forms.rows import SHORT_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory
from colsnap.engine.read.readahead import ReadAhead
from colsnap.engine.read.shard import Shard
from colsnap.engine.read.shards import Shards
from colsnap.index.runs import group

_CHECKSUM = np.dtype(np.uint64)


class Pick(NamedTuple):
    """The shards that a batch comes from, and what is known of them."""

    shards: Array  # the shard of each element
    unchecked: bool  # whether any of them has blocks left to check
    cold: ReadAhead | None  # where to announce ranges first, if that is worth it
    opener: Shards
    later: bool = False  # whether this only announces a read to come


class _Blocks(NamedTuple):
    keys: Array
    parts: Array
    shards: Array
    starts: Array
    sizes: Array
    sums: Array


class Parts:
    """Where some parts lie in each shard: at addresses if `mapped`, else at offsets in files."""

    def __init__(self, roles: list[tuple[str, str]], blocks: list[int], shards: int, mapped: bool):
        self.roles, self._mapped = roles, mapped
        self._block = np.array(blocks, np.int64).reshape(-1, 1)
        self._tables = np.zeros((4, len(roles), shards), np.int64)
        # A block's key is its part's plus its number: the address of its flag in `Shard.seen`.
        # Sizes are written last, so a thread that finds one can rely on the rest.
        self.starts, _, self._keys, self.sizes = self._tables

    def add(self, number: int, shard: Shard) -> None:
        """Record where the parts of a shard lie."""
        base = shard.address if self._mapped else 0
        sums = base + shard.sums_offset
        keys = (
            memory.address_of(np.frombuffer(shard.seen, np.uint8)) if self._mapped else number << 32
        )
        parts = [shard.parts[name][role] for name, role in self.roles]
        self._tables[:3, :, number] = (
            [base + part.offset for part in parts],
            [sums + 8 * part.first_block for part in parts],
            [keys + part.first_block for part in parts],
        )
        self.sizes[:, number] = [part.size for part in parts]

    def locate(self, pick: Pick, starts: Array, sizes: Array) -> tuple[Array, Any]:
        """The address of checked bytes for each range, and what keeps those addresses valid.

        The ranges must lie inside their parts.
        """
        if not self._mapped:
            return self._read(pick, starts, sizes)
        addresses = self.starts.take(pick.shards, 1)
        addresses += starts
        blocks = self._unseen(pick, starts, sizes) if pick.unchecked else None
        if pick.cold:
            ranges = [(addresses.ravel(), np.broadcast_to(sizes, starts.shape).ravel())]
            if blocks:
                ranges += (blocks.starts, blocks.sizes), (blocks.sums, np.full_like(blocks.sums, 8))
            pick.cold.announce_all(*np.concatenate(ranges, axis=1))
        if blocks and not pick.later:
            self._check(pick, blocks)
        return addresses, None

    def _unseen(self, pick: Pick, starts: Array, sizes: Array) -> _Blocks | None:
        _, keys, owners = self._under(pick, starts, sizes)
        seen = memory.are_set(keys)
        if np.count_nonzero(seen) == len(seen):
            return None
        new = np.flatnonzero(~seen)
        return self._distinct(pick, keys[new], new if owners is None else owners[new])

    def _under(self, pick: Pick, starts: Array, sizes: Array) -> tuple[Array, Array, Array | None]:
        """Each range's first block; every block under one; and whose, unless each has just one."""
        first, within = np.divmod(starts, self._block)
        first += self._keys.take(pick.shards, 1)
        within += sizes
        if not np.count_nonzero(within > self._block) and np.count_nonzero(sizes) == sizes.size:
            return first, first.ravel(), None
        counts = ((within + self._block - 1) // self._block * (sizes > 0)).ravel()
        return first, expand(first.ravel(), counts), np.arange(len(counts)).repeat(counts)

    def _distinct(self, pick: Pick, keys: Array, owners: Array) -> _Blocks:
        order = keys.argsort()
        keys = keys[order]
        fresh = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=fresh[1:])
        keys = keys[fresh]
        parts, elements = np.divmod(owners[order[fresh]], len(pick.shards))
        shards, block = pick.shards[elements], self._block.ravel()[parts]
        start, sums, first, size = self._tables[:, parts, shards]
        numbers = keys - first
        skipped = numbers * block
        sizes = np.minimum(block, size - skipped)
        return _Blocks(keys, parts, shards, start + skipped, sizes, sums + 8 * numbers)

    def _check(self, pick: Pick, blocks: _Blocks) -> None:
        self._compare(pick, blocks, blocks.starts, memory.gatherer(_CHECKSUM)(blocks.sums))
        memory.mark(blocks.keys)
        for number in set(blocks.shards.tolist()):
            pick.opener.shard(number).note_checked()
        if not pick.cold:
            pick.opener.shard(blocks.shards.item(-1)).sweep()

    def _compare(self, pick: Pick, blocks: _Blocks, addresses: Array, expected: Array) -> None:
        found = list(map(xxh3_64_intdigest, memory.windows(addresses, blocks.sizes)))
        if found != expected.tolist():
            bad = int(np.argmax(np.array(found, np.uint64) != expected))
            shard = pick.opener.shard(blocks.shards.item(bad))
            name, role = self.roles[blocks.parts[bad]]
            start = blocks.starts.item(bad) - (shard.address if self._mapped else 0)
            raise shard.mismatch(shard.parts[name][role], start, expected[bad], found[bad])

    def _read(self, pick: Pick, starts: Array, sizes: Array) -> tuple[Array, Any]:
        """Read the blocks under the ranges into one buffer, neighbours in one request."""
        first, keys, owners = self._under(pick, starts, sizes)
        blocks = self._distinct(pick, keys, np.arange(len(keys)) if owners is None else owners)
        places = offsets_of(blocks.sizes)
        buffer, sums = (
            np.empty(places[-1] + SHORT_BYTES, np.uint8),
            np.empty(len(blocks.keys), _CHECKSUM),
        )
        apart = (np.diff(blocks.keys, prepend=-2) != 1) | (np.diff(blocks.parts, prepend=-1) != 0)
        heads = np.flatnonzero(apart)
        tails = np.append(heads[1:], len(apart))[: len(heads)]
        runs = np.stack(
            [blocks.starts[heads], places[heads], places[tails], blocks.sums[heads], heads, tails],
            1,
        )
        data, table = buffer.data, sums.view(np.uint8).data
        requests = []
        for number, which in group(blocks.shards[heads]):
            ranges: list[tuple[int, memoryview]] = []
            for start, begin, end, sum_start, head, tail in runs[which].tolist():
                ranges += (start, data[begin:end]), (sum_start, table[8 * head : 8 * tail])
            requests.append((pick.opener.file(number), ranges))
        if requests:
            requests[0][0].read_many(requests, cold=bool(pick.cold))
        places += memory.address_of(buffer)
        self._compare(pick, blocks, places[:-1], sums)
        return places[blocks.keys.searchsorted(first)] + starts % self._block * (sizes > 0), buffer
