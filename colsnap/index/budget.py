"""An order of batches of similar lengths, each of which fits a budget when it is padded.

The elements, longest first, are cut into bands of nearly one length. A band holds a whole number
of batches, sized for its longest element, so any of its elements may share one:

    lengths    90 89 89 88 | 61 60 60 60 59 59 | 45 45 44 44 44 43 43 42      budget 180
    batches    [  2 ][  2 ]  [   2 ][  2 ][  2 ]  [     4    ][     4    ]

An epoch shuffles each band, and then the batches. So it has new batches, but always as many.
Saved states rely on this order, so it may never change.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.tensors import Array
from colsnap.index.shuffle import Order, permute
from colsnap.lazy import cached_property

_NEARLY = 0.98  # of a band's longest, which makes about 1% of padding
_AT_WORST = 0.6  # a band goes down to this to get a second batch, without which none would change
_EVENED = 8  # the last batches, which give up elements so that the very last is not left short
_LEVELS = 16  # costs within this part of the budget count as alike
_GROUP = 8  # batches, as many as a usual machine has ranks


class _Band(NamedTuple):
    """The elements from `start` to `stop` in the falling lengths."""

    start: int
    stop: int
    batches: int


def _bands(lengths: Array, start: int, budget: float) -> list[_Band]:
    """The bands of falling lengths, from `start` on. Only the last may have room to spare."""
    bands, count, rising = [], len(lengths), lengths[::-1].data
    while start < count:
        longest, left = lengths.item(start), count - start
        size = left if longest * left <= budget else int(budget // longest)
        alike = left - bisect_left(rising, longest * _NEARLY)
        batches = -(-left // size) if alike == left else max(1, alike // size)
        if batches == 1 and size < left:
            batches += lengths.item(start + min(left, 2 * size) - 1) >= longest * _AT_WORST
        bands.append(_Band(start, stop := min(count, start + batches * size), batches))
        start = stop
    return bands


def _evened(lengths: Array, bands: list[_Band], budget: float) -> list[_Band]:
    """As many batches, the last few of them cut for about the least budget that allows it."""
    kept, last, batches = list(bands), list[_Band](), 0
    while kept and batches < _EVENED:
        last.insert(0, kept.pop())
        batches += last[0].batches
    start, enough, short = last[0].start, budget, max(budget / 2, lengths.item(last[0].start))
    for _ in range(6):
        tried = _bands(lengths, start, middle := (enough + short) / 2)
        if sum(band.batches for band in tried) <= batches:
            last, enough = tried, middle
        else:
            short = middle
    return kept + last


class _Plan:
    """What all epochs share.

    Attributes:
        bands: each element's band.
        bounds: where each batch starts when the bands are laid end to end, and the end.
        levels: each batch's cost, from 0 to `_LEVELS`.
        digest: names the lengths.
    """

    def __init__(self, lengths: Array, budget: float) -> None:
        self.digest = xxh3_128_hexdigest(lengths.astype("<f8").data)
        if lengths.dtype.kind != "f":  # small integers sort several times as fast
            lengths = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        ranked = lengths.argsort(kind="stable")[::-1]
        falling = lengths[ranked]
        bands = _bands(falling, 0, budget)
        bands = bands and _evened(falling, bands, budget)
        starts, stops, batches = np.array(bands, np.int64).reshape(-1, 3).T
        numbers = np.arange(len(bands), dtype=np.min_scalar_type(len(bands)))
        self.bands = np.empty(len(lengths), numbers.dtype)
        self.bands[ranked] = numbers.repeat(stops - starts)
        own, within = numbers.repeat(batches), expand(np.zeros_like(batches), batches)
        size, extra = np.divmod(stops - starts, batches)
        sizes = size[own] + (within < extra[own])
        self.bounds = offsets_of(sizes)
        costs = sizes * falling[starts][own].astype(np.float64)
        self.levels = np.ceil(costs / budget * _LEVELS).astype(np.int64)


def _in_groups(label: str, levels: Array) -> Array:
    """The batches in a random order, but in groups whose costs are alike.

    A step is consecutive batches, so the ranks that share a group get similar costs. Larger groups
    would even out more ranks, but show a single rank long runs of similar rows.
    """
    count, groups = len(levels), len(levels) // _GROUP
    batches = permute(f"{label}/batches", count, np.arange(count))
    places = levels[batches[: groups * _GROUP]].argsort(kind="stable").reshape(groups, _GROUP)
    places.sort()  # within each group, back into the random order
    places = places[permute(f"{label}/groups", groups, np.arange(groups))]
    return np.append(batches[places], batches[groups * _GROUP :])


class _Epoch:
    """One epoch's batches, which are unshuffled if it has no `label`.

    Attributes:
        bounds: the offset at which each batch starts, and the end.
    """

    def __init__(self, plan: _Plan, label: str | None) -> None:
        self._plan, self.label = plan, label
        self._batches = slice(None) if label is None else _in_groups(label, plan.levels)
        self.bounds = offsets_of(np.diff(plan.bounds)[self._batches])

    @cached_property
    def elements(self) -> Array:
        """The element at each offset."""
        plan = self._plan
        if self.label is None:
            return plan.bands.argsort(kind="stable")
        shuffled = permute(f"{self.label}/elements", len(plan.bands), np.arange(len(plan.bands)))
        banded = shuffled.take(plan.bands.take(shuffled).argsort(kind="stable"))
        return banded.take(expand(plan.bounds[:-1][self._batches], np.diff(self.bounds)))


class Budgeted(Order):
    """Batches within a budget. `measure` gives the lengths, which all fit, and pickles small."""

    def __init__(
        self, order: Order, budget: float, measure: Callable[[], Array], **identity: Any
    ) -> None:
        self._seed, self._budget, self._measure = order.identity.get("seed"), budget, measure
        self._latest: _Epoch | None = None
        self.batches = len(self._plan.levels)
        identity = {**order.identity, "budget": budget, **identity, "lengths": self._plan.digest}
        super().__init__(order.count, **identity)

    @cached_property
    def _plan(self) -> _Plan:
        return _Plan(self._measure(), self._budget)

    def __getstate__(self) -> dict[str, Any]:
        small = {name: value for name, value in vars(self).items() if name != "_plan"}
        return {**small, "_latest": None}

    def _epoch(self, epoch: int) -> _Epoch:
        label = None if self._seed is None else f"budget/{self._seed}/{epoch}"
        if (found := self._latest) is None or found.label != label:
            self._latest = found = _Epoch(self._plan, label)
        return found

    def bounds(self, epoch: int) -> Array:
        """The offset at which each batch of an epoch starts, and the epoch's end."""
        return self._epoch(epoch).bounds

    def indices(self, epoch: int, offsets: Array) -> Array:
        return self._epoch(epoch).elements.take(offsets)
