"""Which documents share each pack, from their lengths alone.

Documents are cut into stretches of consecutive rows, and a stretch's packs are consecutive too:

    rows    | 0 1 2 3 ... 1490 | 1491 ... 3107 |
    packs   | full ...  bins   | full ... bins |

A full pack is `length` items from within one overlong document. Those are counted and not listed,
so a book costs no more than a page. A bin holds whole documents, and the tails of overlong ones.

Saved states rely on these plans, so no constant and no step here may ever change.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.tensors import Array
from colsnap.index.fitting import NUMBER, NUMBER_BITS, fit
from colsnap.index.identity import digest_of
from colsnap.index.shuffle import noise, permute

OVERLONG = ("split", "truncate", "drop", "error")
HUGE_ITEMS = 4096
"""A document is huge if it has more items than this, and than four packs hold."""

# Each stretch leaves about half a pack empty, and needs enough pieces to find exact fits.
_STRETCH_PIECES, _STRETCH_PACKS = 1536, 64
_PERIOD = 4096
_MOST_ROWS = 40_000  # half as many again still fit in two bytes


class Pieces(NamedTuple):
    """What some packs hold, one pack after another.

    Attributes:
        counts: how many pieces each pack has. The others have an entry for each piece.
        starts: where it starts in its row, which counts from the row's end if it is negative.
        huge: whether its document is huge, and so is better not read whole.
    """

    counts: Array
    rows: Array
    starts: Array
    sizes: Array
    huge: Array


class Plan(NamedTuple):
    """Rows are counted from the start of their stretch, so that they fit in two bytes.

    Attributes:
        stretches: the first row, pack, bin and full pack of each stretch, and then their totals.
        bounds: where each bin's pieces start in `rows` and `sizes`, and where the last's end.
        sizes: negative for the tail of a huge document.
        long_bounds: the first full pack of each of `long_rows`, and then their total.
    """

    stretches: Array
    bounds: Array
    rows: Array
    sizes: Array
    long_bounds: Array
    long_rows: Array
    long_huge: Array
    digest: Array

    @property
    def packs(self) -> int:
        """How many there are."""
        return int(self.stretches[1, -1])

    def pieces(self, packs: Array, length: int) -> Pieces:
        """The contents of some packs."""
        stretch = self.stretches[1].searchsorted(packs, "right") - 1
        first_rows, first_packs, first_bins, fulls = self.stretches.take(stretch, 1)
        fulls += packs - first_packs
        beyond = fulls - self.stretches[3].take(stretch + 1)
        is_full = beyond < 0
        bins = first_bins + beyond
        firsts = self.bounds.take(bins, mode="clip").astype(np.int64)
        counts = np.where(is_full, 1, self.bounds.take(bins + 1, mode="clip") - firsts)
        if len(self.rows):  # a full pack gets any piece here, and its own below
            places = expand(firsts, counts)
            rows = self.rows.take(places, mode="clip").astype(np.int64)
            sizes = self.sizes.take(places, mode="clip").astype(np.int64)
        else:
            rows, sizes = np.zeros((2, len(packs)), np.int64)
        huge, sizes = sizes < 0, np.abs(sizes)
        starts = -sizes
        if np.count_nonzero(is_full):
            places, fulls = counts.cumsum()[is_full] - 1, fulls[is_full]
            long = self.long_bounds.searchsorted(fulls.astype(self.long_bounds.dtype), "right") - 1
            rows[places], huge[places] = self.long_rows[long], self.long_huge[long]
            starts[places], sizes[places] = (fulls - self.long_bounds[long]) * length, length
        rows += first_rows.repeat(counts)
        return Pieces(counts, rows, starts, sizes, huge)


def plan(lengths: Array, length: int, overlong: str, seed: int) -> Plan:
    """The packs of documents with these lengths. Empty documents are in none."""
    parts = max(1, -(-len(lengths) // (NUMBER + 1)))
    cuts = [len(lengths) * number // parts for number in range(parts + 1)]
    planner = _Planner(length, overlong, seed, -(-len(lengths) // parts))
    found = [planner.part(lengths[a:b], f"pack/{seed}/{a}") for a, b in pairwise(cuts)]
    stretches, counts, rows, sizes, fulls, long_rows, long_huge = (
        np.concatenate(arrays, axis=-1) for arrays in zip(*found, strict=True)
    )
    stretches = np.array([offsets_of(one) for one in stretches])
    long = _bounds(fulls), long_rows, long_huge
    return Plan(stretches, _bounds(counts), rows, sizes, *long, digest_of(lengths))


def _bounds(counts: Array) -> Array:
    bounds = offsets_of(counts)
    return bounds.astype(np.uint32) if bounds[-1] < 1 << 32 else bounds


class _Planner:
    """Plans at most `rows` rows at a time, few enough to stay in the processor's cache."""

    def __init__(self, length: int, overlong: str, seed: int, rows: int) -> None:
        self._length, self._overlong = length, overlong
        # Distinct numbers in a random order. Only near ones are compared, so the order can repeat.
        high = permute(f"pack/{seed}", _PERIOD, np.arange(_PERIOD)) * ((NUMBER + 1) // _PERIOD)
        self._shuffled = (high + np.arange(-(-rows // _PERIOD))[:, None]).ravel()
        self._unshuffled = np.empty(NUMBER + 1, np.int64)
        self._unshuffled[self._shuffled] = np.arange(len(self._shuffled))

    def _edges(self, sizes: Array, label: str) -> Array:
        """Where stretches start and end: at even distances, each moved by up to a quarter."""
        pieces, items = int(np.count_nonzero(sizes)), int(sizes.sum())
        count = min(pieces // _STRETCH_PIECES, items // (_STRETCH_PACKS * self._length))
        count = max(count, 1 + len(sizes) // _MOST_ROWS)
        edges, reach = np.arange(count + 1) * len(sizes) // count, len(sizes) // (4 * count)
        edges[1:-1] += noise(label, count - 1, "<u4").astype(np.int64) % (2 * reach + 1) - reach
        return edges

    def part(self, lengths: Array, label: str) -> tuple[Array, ...]:
        """`Plan`'s arrays for some rows, with counts in place of bounds."""
        length, sizes = self._length, lengths.copy()
        long = np.flatnonzero(lengths > length)
        fulls, tails = np.divmod(lengths[long], length)
        sizes[long] = tails if self._overlong == "split" else 0
        if self._overlong == "truncate":
            fulls[:] = 1
        elif self._overlong == "drop":
            long, fulls = long[:0], fulls[:0]
        edges = self._edges(sizes, label)
        stretches = np.arange(len(edges) - 1).repeat(np.diff(edges))

        rows = np.flatnonzero(sizes > 0)
        numbers, bins = fit(stretches[rows], sizes[rows], self._shuffled[rows], length)
        rows = self._unshuffled[numbers]
        # Bins were opened from the longest documents to the shortest, which is no order to read in.
        keys = (stretches[rows] << NUMBER_BITS | self._shuffled[bins]) << NUMBER_BITS | rows
        keys.sort()
        rows, homes = keys & NUMBER, keys >> 2 * NUMBER_BITS
        firsts = np.flatnonzero(np.diff(keys >> NUMBER_BITS, prepend=-1) != 0)

        huge = lengths[long] > max(4 * length, HUGE_ITEMS)
        sizes[long[huge]] *= -1
        bins_in = np.bincount(homes[firsts], minlength=len(edges) - 1)
        fulls_in = np.diff(offsets_of(fulls)[long.searchsorted(edges)])
        return (
            np.array([np.diff(edges), bins_in + fulls_in, bins_in, fulls_in]),
            np.diff(firsts, append=len(keys)),
            (rows - edges[homes]).astype(np.uint16),
            sizes[rows].astype(np.min_scalar_type(-length - 1)),
            fulls,
            (long - edges[stretches[long]]).astype(np.uint16),
            huge,
        )
