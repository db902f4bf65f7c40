"""Fits pieces into bins of one capacity, in many independent stretches at once.

This is first-fit decreasing, done in a few dozen rounds of array operations in place of a step
for each piece. Pieces are sorted by stretch, and there from the largest down. In each round:

1. Bins are opened for the largest pieces that no open bin has room for.
2. Every open bin, the emptiest first, takes a run of pieces, which starts with the largest that
   fits and is still free. A running maximum settles all those starts at once.
3. A bin closes when it has no room for its stretch's smallest piece.

Saved states rely on the result, so no constant and no step here may ever change. All of it is
integer arithmetic, and every sort has distinct keys.
"""

from __future__ import annotations

import numpy as np

from colsnap.codecs.chunk import expand
from colsnap.codecs.tensors import Array

MAX_CAPACITY = 1 << 30
NUMBER_BITS = 17
NUMBER = (1 << NUMBER_BITS) - 1

# A piece's key is its stretch, `capacity - size` and its number. An open bin's key is its stretch,
# how full it is and its number. So the first piece whose key is no lower is the largest that fits.
_STRETCH_SHIFT, _MIDDLE = NUMBER_BITS + 31, (1 << 31) - 1


def _middle(keys: Array) -> Array:
    middle: Array = keys >> NUMBER_BITS & _MIDDLE
    return middle


def fit(stretches: Array, sizes: Array, numbers: Array, capacity: int) -> tuple[Array, Array]:
    """Pieces' numbers, and the bin of each. Bins are numbered from 0, across all stretches.

    Sizes are from 1 to `capacity`. Numbers are distinct and at most `NUMBER`, and break ties.
    """
    free = stretches << _STRETCH_SHIFT | capacity - sizes << NUMBER_BITS | numbers
    free.sort()
    edges = np.arange(int(stretches.max(initial=0)) + 2) << _STRETCH_SHIFT
    bins, opened = free[:0], 0
    placed, homes = [bins], [bins]
    while len(free):
        bounds = free.searchsorted(edges)
        smallest = np.where(bounds[1:] > bounds[:-1], free[bounds[1:] - 1] | NUMBER, -1)
        bins = bins.compress(bins <= smallest[bins >> _STRETCH_SHIFT])
        new = edges[:-1].repeat(_bins_to_open(free, bins, edges[:-1], bounds[:-1], capacity))
        bins = np.concatenate([bins, new + np.arange(opened, opened + len(new))])
        bins.sort()
        opened += len(new)

        starts, counts = _runs(free, bins, bounds[1:], capacity)
        places, takers = expand(starts, counts), np.arange(len(bins)).repeat(counts)
        placed.append(free[places])
        homes.append(bins[takers])
        np.add.at(bins, takers, capacity - _middle(placed[-1]) << NUMBER_BITS)
        left = np.ones(len(free), bool)
        left[places] = False
        free = free[left]
    return np.concatenate(placed) & NUMBER, np.concatenate(homes) & NUMBER


def _bins_to_open(free: Array, bins: Array, edges: Array, firsts: Array, capacity: int) -> Array:
    """For each stretch: enough for its pieces that are near its largest and fit no open bin."""
    largest = capacity - _middle(free.take(firsts, mode="clip"))
    near = np.minimum(capacity // (capacity // largest + 1), largest * 2 // 3)
    limits = edges | capacity - near << NUMBER_BITS
    np.minimum.at(limits, bins >> _STRETCH_SHIFT, bins)
    homeless = free.searchsorted(limits & ~NUMBER) - firsts
    found: Array = np.maximum(homeless // (capacity // (near + 1)), homeless > 0)
    return found


def _runs(free: Array, bins: Array, ends: Array, capacity: int) -> tuple[Array, Array]:
    """Where each bin's run of free pieces starts, and how many it has. No two overlap."""
    stretches, firsts = bins >> _STRETCH_SHIFT, free.searchsorted(bins & ~NUMBER)
    counts = (capacity - _middle(bins)) // (capacity - _middle(free[firsts]))
    # Runs may overshoot their stretch, so each stretch is lifted clear of those before it.
    before = counts.cumsum() - counts - (stretches << _STRETCH_SHIFT)
    starts = np.maximum.accumulate(firsts - before) + before
    return starts, np.minimum(np.maximum(ends[stretches] - starts, 0), counts)
