"""Checked bytes from one shard, whether it is mapped, on a disk or in a bucket.

A mapped shard checks a block the first time that it is used, and remembers that. Any other reads
whole blocks with their checksums, and checks them every time. `compare` is the only place that
checks, here and for the many shards of a gather in `ranges`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from colsnap.codecs.column import Column
from colsnap.codecs.forms.stored_rows import SHORT_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.group import ShardEntry
from colsnap.engine.catalog.shard import ALIGNMENT, Part, ShardFile
from colsnap.engine.read import memory
from colsnap.engine.read.paging import DiskAdvice
from colsnap.engine.storage import Location, Span
from colsnap.errors import CorruptError

Blame: TypeAlias = Callable[[int], tuple[ShardFile, Part, int]]
"""For the n-th of some blocks: its shard, its part, and its number in that part."""

BlockRun: TypeAlias = tuple[Location, int, int, int, int]
"""Consecutive blocks of a part: the file, their offset and size, a block's size, and the offset of
their checksums."""

_SCAN_BLOCKS = 64  # a read of this many is left to the kernel's own read-ahead
_SWEPT_ROWS = 4  # to a block, at least


def compare(blocks: Iterable[memoryview], expected: list[int], blame: Blame) -> None:
    """Raise `CorruptError` unless each block has its checksum."""
    if (found := list(map(xxh3_64_intdigest, blocks))) != expected:
        bad = next(at for at, checksum in enumerate(found) if checksum != expected[at])
        shard, part, number = blame(bad)
        raise shard.damaged(
            f"is damaged in the {part.role} of column {part.column!r}, in the block at byte "
            f"{part.offset + number * part.block}: expected checksum {expected[bad]:016x}, "
            f"found {found[bad]:016x}"
        )


def _cut(data: memoryview, block: int) -> list[memoryview]:
    return [data[at : at + block] for at in range(0, len(data), block)]


def read_blocks(
    runs: Sequence[BlockRun], blame: Blame, cold: bool = False
) -> tuple[Array, list[int]]:
    """Read and check runs of blocks. Returns one buffer, and where each run starts in it.

    Runs of one file should be neighbours, so that it is opened once.
    """
    starts, size, count = [], 0, 0
    for _, _, length, block, _ in runs:
        starts.append(size)
        size, count = size + length + -length % ALIGNMENT, count - -length // block
    buffer = np.empty(size + ALIGNMENT + SHORT_BYTES, np.uint8)
    buffer = buffer[-memory.address_of(buffer) % ALIGNMENT :]  # as parts are in a mapping
    data, sums = buffer.data, memoryview(bytearray(8 * count))
    requests: list[tuple[Location, list[tuple[int, memoryview]]]] = []
    blocks: list[memoryview] = []
    for (file, offset, length, block, sums_offset), start in zip(runs, starts, strict=True):
        if not requests or requests[-1][0] is not file:
            requests.append((file, []))
        first, target = len(blocks), data[start : start + length]
        blocks += (target,) if length <= block else _cut(target, block)
        requests[-1][1].extend(((offset, target), (sums_offset, sums[8 * first : 8 * len(blocks)])))
    if requests:
        requests[0][0].read_many(requests, cold=cold)
        compare(blocks, sums.cast("Q").tolist(), blame)
    return buffer, starts


class Shard(ShardFile):
    """An open shard. Safe to share between threads.

    Attributes:
        data: the mapped file, or None. No byte of it is to be used before its `check`.
        seen: for each block of a mapped shard, whether it needs no check.
        clean: whether no block does, and reads need no advice either.
        fleeting: whether its data outgrows memory, so that a block once read may be gone again.
    """

    def __init__(
        self,
        file: Location,
        entry: ShardEntry,
        columns: dict[str, Column],
        names: dict[str, str],
        mapped: bool,
        advice: DiskAdvice | None = None,
        fleeting: bool = False,
    ) -> None:
        super().__init__(file, entry, columns, names)
        self.clean, self._advice = False, advice or DiskAdvice()
        self.fleeting, self._cold = fleeting, False
        self.data = file.map(self.spans) if mapped else None
        self.address = 0 if self.data is None else memory.address_of(self.data)
        if self.data is None:
            return
        if len(self.data) != entry.size:
            raise self.damaged("has just changed in size")
        self._view = self.data.data
        self._reached: dict[int, int] = {}  # for each part's first block, the last that was read
        self._sums = self._view[self.sums_offset : self.sums_offset + 8 * self.blocks].cast("Q")
        self.seen = bytearray(b"\1") * self.blocks  # other columns' blocks are never read
        for part in self.all_parts:
            self.seen[part.first_block : part.first_block + part.blocks] = bytes(part.blocks)
        self._flags = np.frombuffer(self.seen, np.uint8)
        self.seen_address, unseen = memory.address_of(self._flags), self._unseen()
        self._sweep_at = unseen // 2 if unseen * _SWEPT_ROWS <= self.rows and not fleeting else 0
        self._note_checked()

    def spans_under(self, part: Part, start: int, stop: int) -> list[Span]:
        """Where the blocks lie that hold some bytes of a part, and then their checksums."""
        first, last = max(0, start) // part.block, min(part.blocks, -(-stop // part.block))
        if first >= last or start >= stop:
            return []
        at, end = first * part.block, min(part.size, last * part.block)
        sums = self.sums_offset + 8 * (part.first_block + first)
        return [(part.offset + at, end - at), (sums, 8 * (last - first))]

    def read(self, part: Part, start: int, stop: int, spare: bool = False) -> Array:
        """Some bytes of a part, checked: a read-only view if it is mapped, and else a new array.

        With `spare`, a gather may read a little before and after them, as it may in a mapping.
        """
        if not 0 <= start <= stop <= part.size:
            raise ValueError(f"an offset lies outside the {part.role}")
        if self.data is not None:
            if not self.clean:
                self.check(part, start, stop)
            return self.data[part.offset + start : part.offset + stop]
        first, skipped = divmod(start, part.block)
        spans = self.spans_under(part, start, stop)
        runs = [(self.file, *spans[0], part.block, spans[1][0])] if spans else []
        buffer, _ = read_blocks(runs, lambda n: (self, part, first + n))
        data = buffer[skipped if spans else 0 :][: stop - start]
        # A short row would pin its blocks.
        return data.copy() if stop - start < part.block and not spare else data

    def check(self, part: Part, start: int, stop: int) -> None:
        """Check the blocks under some bytes of a mapped part, unless that has been done."""
        seen, block, first = self.seen, part.block, part.first_block
        number, last = first + start // block, first + (stop - 1) // block + 1
        if start == stop:
            return
        if self.fleeting:
            follows = 0 <= number - self._reached.get(first, -2) <= 1
            self._reached[first] = last - 1
            if not follows:
                self._foresee(part, number, last)
        if (number := seen.find(0, number, last)) < 0:
            return
        # Where the block before was just read, the kernel's own read-ahead does better.
        if not self.fleeting and not (number > first and seen[number - 1]):
            self._foresee(part, number, last)
        at = part.offset + (number - first) * block
        end = min(part.offset + part.size, at + (last - number) * block)
        blocks, expected = _cut(self._view[at:end], block), self._sums[number:last].tolist()
        compare(blocks, expected, lambda n: (self, part, number - first + n))
        seen[number:last] = b"\1" * (last - number)
        self._note_checked()

    def _foresee(self, part: Part, number: int, last: int) -> None:
        """Announce a few blocks and their checksums, if reads have been going to the disk."""
        peek = self.fleeting  # or the parts that stay cached would each count as a warm read
        if last - number < _SCAN_BLOCKS and (self._cold or self._advice.is_cold(peek)):
            bounds = ((at - part.first_block) * part.block for at in (number, last))
            for offset, size in self.spans_under(part, *bounds):
                self._advice.announce(self.address + offset, size)

    def is_cold(self) -> bool:
        """Whether to announce the next element of a fleeting shard. It holds for all its parts."""
        self._cold = self._advice.is_cold()
        return self._cold

    def mark(self, keys: Array) -> None:
        """Take in that blocks have been checked, given the addresses of their flags in `seen`."""
        self._flags[keys - self.seen_address] = 1
        self._note_checked()

    def _note_checked(self) -> None:
        """Take in that more blocks are marked as seen."""
        self.clean = not self.fleeting and 0 not in self.seen

    def _unseen(self) -> int:
        return len(self.seen) - int(np.count_nonzero(self._flags))

    def sweep(self) -> None:
        """Check the other blocks, once random reads of small rows have met half of them.

        Such reads take most of a pass to meet the last, and until then each must look for it.
        """
        if self._sweep_at and self._unseen() <= self._sweep_at:
            self._sweep_at = 0
            for part in self.all_parts:
                with suppress(CorruptError):  # that is for a read of the block to report
                    self._sweep(part)
            self._note_checked()

    def _sweep(self, part: Part) -> None:
        block, first = part.block, part.first_block
        seen = self._flags[first : first + part.blocks]
        numbers = np.flatnonzero(seen == 0)
        view = self._view[part.offset : part.offset + part.size]
        blocks = (view[at : at + block] for at in (numbers * block).tolist())
        expected = np.asarray(self._sums)[first + numbers].tolist()
        compare(blocks, expected, lambda n: (self, part, numbers.item(n)))
        seen[numbers] = 1
