"""An order that draws elements with replacement, each in proportion to its weight.

The weights become whole numbers, laid end to end. A hash of an offset is a point on that line,
and the element under it is drawn. Saved states rely on this, so it may never change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.tensors import Array
from colsnap.index.shuffle import Order, noise
from colsnap.lazy import cached_property

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_STEPS = 4  # along the line from where the guide points, before a search is quicker
_PIECE = 1 << 14  # draws made at once, so that the work stays in the processor's cache


class _Line:
    """Weights end to end, with a guide to where each equal stretch of them begins."""

    def __init__(self, weights: Array) -> None:
        bits = len(weights).bit_length()
        scaled = weights / weights.max(initial=0)
        scaled *= 1 << (62 - bits)
        self.ends = np.ceil(scaled, out=scaled).astype("<i8").cumsum()  # so none rounds to 0
        self.length = int(self.ends.max(initial=0))
        self._shift = max(0, self.length.bit_length() - bits - 1)
        self._guide = offsets_of(np.bincount(self.ends >> self._shift))

    def under(self, points: Array) -> Array:
        """`ends.searchsorted(points, "right")`, which would miss the cache at most of its steps."""
        found: Array = self._guide.take(points >> self._shift)
        found += self.ends.take(found) <= points
        further = np.flatnonzero(self.ends.take(found) <= points)
        for _ in range(_STEPS):
            found[further] = stepped = found.take(further) + 1
            further = further[self.ends.take(stepped) <= points.take(further)]
        found[further] = self.ends.searchsorted(points[further], "right")
        return found


class Draws(Order):
    """Epochs of `count` independent draws. `weigh` gives the weights, and pickles small."""

    def __init__(self, count: int, seed: int, weigh: Callable[[], Array]) -> None:
        self._seed, self._weigh = seed, weigh
        super().__init__(count, True, seed=seed, weights=xxh3_128_hexdigest(self._line.ends.data))

    @cached_property
    def _line(self) -> _Line:
        return _Line(self._weigh())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_line"}

    def indices(self, epoch: int, offsets: Array) -> Array:
        keys, line = noise(f"draws/{self._seed}/{epoch}", len(_MULTIPLIERS), "<u8"), self._line
        result = np.empty_like(offsets)
        for at in range(0, len(offsets), _PIECE):
            mixed = offsets[at : at + _PIECE].astype(np.uint64)
            for key, multiplier in zip(keys, _MULTIPLIERS, strict=True):
                mixed += key
                mixed *= multiplier
                mixed ^= mixed >> 32
            points = ((mixed >> 11).view(np.int64) * (line.length / (1 << 53))).astype(np.int64)
            result[at : at + _PIECE] = line.under(np.minimum(points, line.length - 1))
        return result
