"""The order of a mix: a table that repeats, and names a source for each position.

A mix that goes on after another keeps the position, so its table may begin anywhere. Each source's
draws are counted from where that source stood there.

Saved states rely on this order, so it may never change.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from colsnap.codecs.chunk import expand
from colsnap.codecs.tensors import Array
from colsnap.errors import UsageError
from colsnap.index.lanes import deal_by_lane
from colsnap.index.progress import ENDLESS, Progress
from colsnap.index.runs import Runs, group
from colsnap.index.schedule import Run
from colsnap.index.shuffle import Order, noise

_PERIOD = 1 << 16
_MAX_PERIOD = 1 << 22
_MIN_TABLE = 1 << 14
_FEWEST_SLOTS = 128  # so that rounding moves no weight by more than 0.4% of itself
_START = Progress()
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which spreads bits well


def slots_of(weights: Any, sources: int) -> list[int]:
    """How often each source comes in one period: exactly in proportion if a short period allows."""
    try:
        given = [float(weight) if isinstance(weight, Real) else -1.0 for weight in weights]
    except TypeError:
        given = []
    if len(given) != sources or not all(0 <= w < math.inf for w in given) or not any(given):
        raise UsageError(
            f"expected a weight for each of {sources} datasets, none negative and not all zero; "
            f"found {weights!r:.200}"
        )
    total = sum(map(Fraction, given))
    shares = [Fraction(weight) / total for weight in given]
    simple = [share.limit_denominator(_PERIOD) for share in shares]
    period = math.lcm(*(share.denominator for share in simple))
    if period <= _PERIOD and all(map(math.isclose, simple, shares)):
        return [int(share * period) for share in simple]
    least = min(filter(None, shares))
    if least * _MAX_PERIOD < 1:
        raise UsageError(f"a weight must be 0 or at least 1/{_MAX_PERIOD} of their sum")
    period = min(_MAX_PERIOD, max(_PERIOD, math.ceil(_FEWEST_SLOTS / least)))
    return [round(share * period) for share in shares]


class Table:
    """One period, over which each source's `slots` are spread evenly.

    A source's turn falls anywhere within its even share of the period, and a short period is laid
    out many times. A regular pattern would beat with the ranks: of two, each would get one source.

    Attributes:
        sources: the source at each place.
        turns: how often that source has come before in the period.
    """

    def __init__(self, slots: Sequence[int]) -> None:
        self._fewest, self.slots = slots, np.array(slots, np.int64)
        self.slots *= -(-_MIN_TABLE // sum(slots)) | 1
        sources = np.arange(len(slots)).repeat(self.slots)
        turns = expand(np.zeros_like(self.slots), self.slots)
        within = noise("mix", len(turns), "<u2") / (1 << 16)
        ranked = ((turns + within) / self.slots[sources]).argsort(kind="stable")
        self.sources = sources[ranked].astype(np.min_scalar_type(len(slots)))  # quickest to sort
        self.turns = turns[ranked]

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._fewest,)

    def drawn(self, position: int) -> Array:
        """How often each source comes before a position."""
        periods, place = divmod(position, len(self.sources))
        return periods * self.slots + np.bincount(self.sources[:place], minlength=len(self.slots))


def _hash(numbers: Array) -> Array:
    """31 random bits for each number."""
    mixed = numbers.view(np.uint64) * _ODD
    mixed ^= mixed >> 32
    mixed *= _ODD
    return (mixed >> 33).view(np.int64)


class Mixed(Order):
    """One endless epoch over sources laid end to end, each going through its own epochs."""

    def __init__(
        self, table: Table, orders: Sequence[Order], begun: Progress = _START, **identity: Any
    ) -> None:
        super().__init__(ENDLESS, **identity)
        self._table, self._orders, self._standings = table, orders, begun.standings
        given = [standing.given for standing in begun.standings[: len(orders)]]
        self._ahead = np.array(given or 0, np.int64) - table.drawn(begun.position)
        # The source that is first to turn to other blocks sets the pace.
        period = len(table.sources)
        paces = zip(orders, table.slots.tolist(), strict=True)
        self.reach = min(order.reach * period // slots for order, slots in paces if slots)
        self.lanes = orders[0].lanes
        self.window = sum(o.window for o, slots in zip(orders, table.slots, strict=True) if slots)
        self._runs = Runs([order.count for order in orders])

    def entries(self, position: int) -> list[dict[str, Any]]:
        """Where each dataset stands at a position, for a state."""
        given = (self._ahead + self._table.drawn(position)).tolist()
        given += [standing.given for standing in self._standings[len(given) :]]
        return [standing.entry(n) for standing, n in zip(self._standings, given, strict=True)]

    def deal(self, run: Run) -> Array:
        """Give each rank every source's share, though the table repeats.

        Picture a step as a row of places for each rank. Each column is rotated by a random amount.
        Steps and table meet again after a cycle, and each of `ranks` cycles in a row rotates one
        further, so that over those every rank has every place exactly once.
        """
        if self.lanes:  # which each source goes through evenly
            starts = run.position + run.stride * np.arange(run.steps)[:, None]
            return (starts + deal_by_lane(run, run.position, partial(self.lanes_at, 0))).ravel()
        ranks = run.stride // run.size
        if ranks == 1:
            return run.offsets()
        cycle = math.lcm(len(self._table.sources), run.stride)
        steps = run.position + run.stride * np.arange(run.steps)[:, None]
        further, places = steps // cycle % ranks, steps + np.arange(run.size)
        rank = (run.offset - run.position) // run.size
        rows = (_hash(places - further * cycle) + further + rank) % ranks
        offsets: Array = places + rows * run.size
        return offsets.ravel()

    def _draws(self, offsets: Array) -> Iterator[tuple[int, int, Array, Array]]:
        """Each source and epoch that some offsets draw from, which those are, and its own."""
        table = self._table
        periods, places = np.divmod(offsets, len(table.sources))
        for source, mine in group(table.sources[places]):
            drawn = periods[mine] * table.slots[source] + table.turns[places[mine]]
            drawn += self._ahead[source]
            epochs = drawn // (count := self._orders[source].count)
            own = drawn - epochs * count
            for number, some in group(epochs):
                yield source, number, mine[some], own[some]

    def indices(self, epoch: int, offsets: Array) -> Array:
        result = np.empty_like(offsets)
        for source, number, some, own in self._draws(offsets):
            result[some] = self._runs.starts[source] + self._orders[source].indices(number, own)
        return result

    def lanes_at(self, epoch: int, offsets: Array) -> Array:
        result = np.empty(len(offsets), np.uint16)
        for source, number, some, own in self._draws(offsets):
            result[some] = self._orders[source].lanes_at(number, own)
        return result

    def blocks(self, epoch: int, offsets: Array) -> list[range]:
        return [
            range(first + block.start, first + block.stop)
            for source, number, _, own in self._draws(offsets)
            for first in [self._runs.starts.item(source)]
            for block in self._orders[source].blocks(number, own)
        ]
