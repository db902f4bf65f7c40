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

MAX_PIECES, MAX_CAPACITY = 1 << 16, 1 << 30

# A piece's key is its stretch, `capacity - size` and its number. An open bin's has its room there.
_NUMBER_BITS, _STRETCH_SHIFT = 16, 47
_NUMBER, _SLACK = MAX_PIECES - 1, (1 << _STRETCH_SHIFT - _NUMBER_BITS) - 1


def _slack(keys: Array) -> Array:
    """`capacity` less each piece's size. For a bin, how full it is."""
    slack: Array = keys >> _NUMBER_BITS & _SLACK
    return slack


def fit(stretches: Array, sizes: Array, numbers: Array, capacity: int) -> tuple[Array, Array]:
    """Pieces' numbers, and the bin of each. Bins are numbered from 0, across all stretches.

    Sizes are from 1 to `capacity`. Numbers are distinct and below `MAX_PIECES`, and break ties.
    """
    free = stretches << _STRETCH_SHIFT | capacity - sizes << _NUMBER_BITS | numbers
    free.sort()
    edges = np.arange(int(stretches.max(initial=0)) + 2) << _STRETCH_SHIFT
    bins, opened = free[:0], 0
    placed, homes = [bins], [bins]
    while len(free):
        bounds = free.searchsorted(edges)
        smallest_room = np.where(bounds[1:] > bounds[:-1], _slack(free[bounds[1:] - 1]), -1)
        bins = bins[_slack(bins) <= smallest_room[bins >> _STRETCH_SHIFT]]
        bins.sort()
        new = edges[:-1].repeat(_bins_to_open(free, bins, edges, bounds, capacity))
        bins = np.concatenate([bins, new + np.arange(opened, opened + len(new))])
        bins.sort()
        opened += len(new)

        starts, counts = _runs(free, bins, bounds, capacity)
        places = expand(starts, counts)
        taken = free[places]
        filled = np.append(0, (capacity - _slack(taken)).cumsum())[np.append(0, counts.cumsum())]
        placed.append(taken)
        homes.append(bins.repeat(counts))
        bins = bins + (filled[1:] - filled[:-1] << _NUMBER_BITS)
        left = np.ones(len(free), bool)
        left[places] = False
        free = free[left]
    return np.concatenate(placed) & _NUMBER, np.concatenate(homes) & _NUMBER


def _bins_to_open(free: Array, bins: Array, edges: Array, bounds: Array, capacity: int) -> Array:
    """For each stretch: enough for its pieces that are near its largest and fit no open bin."""
    largest = capacity - _slack(free.take(bounds[:-1], mode="clip"))
    near = np.minimum(capacity // (capacity // largest + 1), largest * 2 // 3)
    each = capacity // (near + 1)
    limits = edges[:-1] | capacity - near << _NUMBER_BITS
    if len(bins):
        emptiest = np.append(bins, edges[-1])[bins.searchsorted(edges[:-1])]
        limits = np.minimum(limits, emptiest & ~_NUMBER)
    homeless = free.searchsorted(limits) - bounds[:-1]
    found: Array = np.maximum(homeless // each, homeless > 0)
    return found


def _runs(free: Array, bins: Array, bounds: Array, capacity: int) -> tuple[Array, Array]:
    """Where each bin's run of free pieces starts, and how many it has. No two overlap."""
    stretches = bins >> _STRETCH_SHIFT
    firsts = free.searchsorted(bins & ~_NUMBER)
    counts = (capacity - _slack(bins)) // (capacity - _slack(free[firsts]))
    # Runs may overshoot their stretch, so each stretch is lifted clear of those before it.
    before = counts.cumsum() - counts - (stretches << _STRETCH_SHIFT)
    starts = np.maximum.accumulate(firsts - before) + before
    return starts, np.clip(bounds[stretches + 1] - starts, 0, counts)
