"""Orders: which element stands at each offset of each epoch, computed and never stored.

Saved states rely on these orders, so no constant and no step here may ever change. All
randomness comes from SHAKE-128 of a label, and none from a library's generator.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.index.runs import group
from colsnap.index.schedule import Run

_MAX_SORTED = 1024  # a Feistel network mixes poorly when its halves have only a few values
_ROUNDS = 6
_MULTIPLIERS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)
_BLOCK_BYTES = 1 << 22
_MAX_BLOCK = 1 << 18
_BLOCKS_MIXED = 16
_LOOKED_AT = 2048
_PIECE = 1 << 15  # numbers permuted at once, so that the work stays in the processor's cache


def noise(label: str, count: int, dtype: str) -> Array:
    """The random integers that `label` names."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(size), dtype)


@lru_cache(maxsize=64)
def _sorted_order(label: str, count: int) -> Array:
    return noise(label, count, "<u8").argsort(kind="stable")


def _scramble(half: Array, key: Any, bits: int) -> Array:
    """A keyed hash of each value, of this many bits."""
    mixed: Array = half ^ key
    mixed *= _MULTIPLIERS[0]
    mixed ^= mixed >> 16
    mixed *= _MULTIPLIERS[1]
    mixed >>= 32 - bits
    return mixed


def _feistel(keys: Array, count: int, numbers: Array) -> Array:
    """A bijection of a grid that is a power of two wide, and just high enough for `count`."""
    bits = (count - 1).bit_length() // 2
    height = -(-count >> bits)
    result = np.empty_like(numbers)
    for at in range(0, len(numbers), _PIECE):
        some, out = numbers[at : at + _PIECE], result[at : at + _PIECE]
        low, high = some.astype(np.uint32), (some >> bits).astype(np.uint32)
        low &= (1 << bits) - 1
        for low_key, high_key in keys.reshape(-1, 2):
            low ^= _scramble(high, low_key, bits)
            high += _scramble(low, high_key, min(31, bits + 8))
            high -= high // height * height  # NumPy vectorises division, but not the remainder
        out[:] = high
        out <<= bits
        out |= low
    return result


def permute(label: str, count: int, offsets: Array) -> Array:
    """Where the permutation of `range(count)` that `label` names sends each offset."""
    if count <= _MAX_SORTED:
        return _sorted_order(label, count).take(offsets)
    keys = noise(label, _ROUNDS, "<u4")
    result = _feistel(keys, count, offsets)
    # Only part of the grid's last row lies outside. From there, walk on until back inside.
    while len(outside := np.flatnonzero(result >= count)):
        result[outside] = _feistel(keys, count, result[outside])
    return result


class Order:
    """Elements as they were written, and the base of the other orders.

    Attributes:
        count: the length of an epoch.
        identity: what a saved state records of the order.
        reach: how many offsets ahead of their use `blocks` are best asked for. 0 if it has none.
        window: about how many bytes those blocks take that are in use at one time.
        lanes: among how many those are divided, so that each rank has its own. Otherwise 0.
    """

    reach = window = lanes = 0

    def __init__(self, count: int, shuffle: bool | str = False, **identity: Any) -> None:
        self.count, self.identity = count, {"shuffle": shuffle, **identity}

    def deal(self, run: Run) -> Array:
        """The offsets that one rank takes in some steps, step after step."""
        return run.offsets()

    def indices(self, epoch: int, offsets: Array) -> Array:
        """The elements at some offsets of an epoch."""
        return offsets

    def lanes_at(self, epoch: int, offsets: Array) -> Array:
        """The lane that each of some offsets belongs to, if the order has `lanes`."""
        raise NotImplementedError

    def blocks(self, epoch: int, offsets: Array) -> list[range]:
        """Stretches around the elements at some offsets, which will soon be needed in full."""
        return []


class Shuffled(Order):
    """A permutation of all elements, new in each epoch."""

    def __init__(self, count: int, seed: int, salt: str) -> None:
        super().__init__(count, True, seed=seed)
        self._label = f"{salt}{seed}"

    def indices(self, epoch: int, offsets: Array) -> Array:
        return permute(f"{self._label}/{epoch}", self.count, offsets)


class BlockShuffled(Order):
    """Blocks of consecutive elements in a shuffled line, which is then shuffled piece by piece."""

    def __init__(self, count: int, seed: int, salt: str, block: int, nbytes: int = 0) -> None:
        super().__init__(count, "blocks", seed=seed, block=block)
        self._label, self._block, self.reach = f"{salt}{seed}", block, block * _BLOCKS_MIXED // 2
        self.window = min(nbytes, nbytes * block * _BLOCKS_MIXED // max(1, count))

    def indices(self, epoch: int, offsets: Array) -> Array:
        label, span = f"{self._label}/{epoch}", self._block * _BLOCKS_MIXED
        last = max(0, self.count // span - 1)  # this piece takes the remainder too
        result = np.empty_like(offsets)
        for piece, places in group(np.minimum(offsets // span, last)):
            start = piece * span
            size = self.count - start if piece == last else span
            mixed = permute(f"{label}/{piece}", size, offsets[places] - start)
            result[places] = self._in_line(label, start + mixed)
        return result

    def _in_line(self, label: str, places: Array) -> Array:
        """The elements at some places in one piece of the line of blocks."""
        block = self._block
        full, short = divmod(self.count, block)
        if not full:
            return places
        gap = noise(f"{label}/short", 1, "<u8").item() % (full + 1) * block  # for the short block
        moved = np.where(places < gap, places, np.maximum(places - short, 0))
        slots = moved // block
        first = int(slots.min())
        numbers = permute(f"{label}/blocks", full, np.arange(first, slots.max() + 1))
        result: Array = (numbers[slots - first] - slots) * block + moved
        in_short = (places >= gap) & (places < gap + short)
        result[in_short] = places[in_short] + (full * block - gap)
        return result

    def blocks(self, epoch: int, offsets: Array) -> list[range]:
        # A block that none of so many is in has too few of the elements to matter.
        indices = self.indices(epoch, offsets[:: len(offsets) // _LOOKED_AT + 1])
        starts = (np.unique(indices // self._block) * self._block).tolist()
        return [range(start, min(start + self._block, self.count)) for start in starts]


def block_length(count: int, nbytes: int) -> int:
    """How many of `count` elements, of `nbytes` in all, make a block for `BlockShuffled`."""
    fitting = min(_MAX_BLOCK, max(1, _BLOCK_BYTES * count // max(1, nbytes)))
    return 1 << (fitting - 1).bit_length()
