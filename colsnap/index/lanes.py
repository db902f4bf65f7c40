"""An order in which each rank keeps to its own part of the data, though all share one position.

The elements are cut into equal blocks, and those are shuffled and dealt out, one to each lane in
each round. Consecutive positions take turns at the lanes, in an order that spreads any run of them
evenly. A step's positions are then sorted by lane, and each rank takes its share of that line:

    position   0 1 2 3 4 5 6 7 | 8 9 ...          rank 0      rank 1
    lane       0 2 1 3 0 2 1 3 | 0 2 ...   -->    0 4 2 6  |  1 5 3 7
                                                  lanes 0, 1  lanes 2, 3

So the step is the same for any number of ranks, and a rank stays on the same few blocks.

Saved states rely on this order, so no constant and no step here may ever change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.index.schedule import Run
from colsnap.index.shuffle import Order, noise, permute

LANES, MAX_LANES = 64, 1 << 16

_PIECE_BYTES = 1 << 20, 1 << 22  # the least and the most
_COLUMN_BYTES = 1 << 16  # the least of a piece that a column should have, for one request
_MAX_PIECE = 1 << 16
_ROUNDS = 32  # in an epoch, where pieces allow it, so that little of the data is open at once
_GRAINS = 8  # in a block, which shares one with each neighbour
_SORTED_AT_ONCE = 1 << 18


class Spread(NamedTuple):
    """How a source's elements lie in storage, counting columns that are not read too.

    Attributes:
        grain: about how many consecutive elements come from the same bytes, as packs do.
    """

    row_bytes: float
    columns: int = 1
    grain: int = 0

    def piece(self, count: int, lanes: int) -> int:
        """How many elements a lane should shuffle at a time."""
        least, most = _PIECE_BYTES
        wanted = max(least, _COLUMN_BYTES * self.columns, self.row_bytes * count / lanes / _ROUNDS)
        rows = min(_MAX_PIECE, min(most, wanted) / max(1, self.row_bytes))
        return 1 << max(0, int(rows * 4 / 3).bit_length() - 1)  # the nearest power of two


@lru_cache(maxsize=8)
def _turns(lanes: int) -> Array:
    """The lanes in the order of their turns: by the reversed bits of each turn's number."""
    numbers = np.arange(lanes)
    backwards = sum((numbers >> bit & 1) << (15 - bit) for bit in range(16))
    return np.argsort(backwards).argsort().astype(np.min_scalar_type(lanes - 1))  # sorts quickest


def _lanes_at(lanes: int, label: str, offsets: Array) -> Array:
    phase = noise(f"{label}/phase", 1, "<u4").item()
    found: Array = _turns(lanes).take((offsets + phase) % lanes)
    return found


def deal_by_lane(run: Run, first: int, lanes_at: Callable[[Array], Array]) -> Array:
    """A rank's places in each step, once that is sorted by lane. The first step is at `first`."""
    taken, own = run.stride - run.dropped, run.offset - first
    if not 0 <= own <= taken - run.size:  # an element that is repeated
        return np.full((1, 1), own)
    found, at_once = [], max(1, _SORTED_AT_ONCE // taken)
    for step in range(0, run.steps, at_once):
        starts = first + run.stride * np.arange(step, min(run.steps, step + at_once))
        lanes = lanes_at((starts[:, None] + np.arange(taken)).ravel()).reshape(-1, taken)
        found.append(lanes.argsort(axis=1, kind="stable")[:, own : own + run.size].copy())
    return np.concatenate(found)


class _Cut(NamedTuple):
    """`rounds` blocks for each lane. Those of `length + 1` lie evenly among those of `length`.

    Whole rounds of the longer ones lie evenly among the rounds too. The rest are in the last round.
    """

    total: int
    lanes: int
    rounds: int
    length: int
    longer: int

    @classmethod
    def of(cls, total: int, lanes: int, most: int) -> _Cut:
        rounds = max(1, -(-total // (lanes * most)))
        return cls(total, lanes, rounds, *divmod(total, lanes * rounds))

    def long_rounds(self, before: int) -> int:
        """How many of the first rounds have only longer blocks."""
        return min(before, self.rounds - 1) * (self.longer // self.lanes) // max(1, self.rounds - 1)

    def turns(self, number: int) -> range:
        """The turns that every lane takes in a round."""
        return range(*(at * self.length + self.long_rounds(at) for at in (number, number + 1)))

    def round_of(self, turn: int) -> int:
        last = self.rounds - 1
        before_last = self.turns(last).start
        return last if turn >= before_last else ((turn + 1) * last - 1) // before_last

    def bounds(self, label: str, number: int) -> Array:
        """Where each block of a round starts and stops."""
        blocks, earlier = self.lanes * self.rounds, self.long_rounds(number)
        longs = self.lanes * (len(self.turns(number)) - self.length)
        if number == self.rounds - 1:
            longs = self.longer % self.lanes
        shorter, found = blocks - self.longer, []
        if longs:
            nth = permute(f"{label}/long", self.longer, earlier * self.lanes + np.arange(longs))
            found.append(((nth + 1) * blocks - 1) // self.longer)
        if longs < self.lanes:
            places = (number - earlier) * self.lanes + np.arange(self.lanes - longs)
            found.append(permute(f"{label}/short", shorter, places) * blocks // shorter)
        ends = np.concatenate(found) + np.arange(2)[:, None]
        bounds: Array = ends * self.length + ends * self.longer // blocks
        return bounds

    def in_line(self, label: str) -> Array:
        """`bounds` for a single round, where neighbouring lanes get neighbouring blocks."""
        slots = np.arange(self.lanes)
        sizes, lanes = self.length + (slots < self.longer), _lanes_at(self.lanes, label, slots)
        stops = sizes[lanes.argsort()].cumsum()[lanes]
        return np.stack([stops - sizes, stops])


class _Round(NamedTuple):
    """The blocks that are open together. They may run past the last element, on to the first."""

    starts: Array
    stops: Array
    shifts: Array  # so that one permutation serves all lanes, and gives each another order


@lru_cache(maxsize=256)
def _round(cut: _Cut, label: str, number: int, in_line: bool) -> _Round:
    turned = noise(f"{label}/turned", 1, "<u8").item() % cut.total  # other blocks in each epoch
    starts, stops = (cut.in_line(label) if in_line else cut.bounds(label, number)) + turned
    return _Round(starts, stops, noise(f"{label}/{number}", cut.lanes, "<u4").astype(np.int64))


class Lanes(Order):
    """Each lane goes through its blocks a `piece` at a time, and shuffles each piece.

    A block is one piece, unless the elements have a `grain` that calls for longer blocks. With too
    few elements for that, blocks lie in the order of their lanes, so a rank's own share grains.
    """

    def __init__(
        self, count: int, seed: int, salt: str, lanes: int, piece: int, nbytes: int, grain: int = 0
    ) -> None:
        super().__init__(count, "lanes", seed=seed, lanes=lanes, block=piece)
        self._label, self._piece, self.lanes = f"{salt}{seed}/lanes", piece, lanes
        self._cut = _Cut.of(count, lanes, max(piece, _GRAINS * grain))
        self._in_line = bool(grain) and self._cut.rounds == 1
        self._is_tiny = nbytes <= _PIECE_BYTES[0]  # and so is fetched whole
        self.reach = lanes * (piece if self._is_tiny else min(piece, self._cut.length + 1))
        self.window = min(nbytes, nbytes * (self.reach + lanes * grain) // max(1, count))

    def lanes_at(self, epoch: int, offsets: Array) -> Array:
        return _lanes_at(self.lanes, f"{self._label}/{epoch}", offsets)

    def deal(self, run: Run) -> Array:
        if run.stride == 1:
            return run.offsets()
        first, cycle = run.position % self.count, self.lanes // math.gcd(self.lanes, run.stride)
        places = deal_by_lane(run.part(0, cycle), first, lambda at: self.lanes_at(run.epoch, at))
        starts = first + run.stride * np.arange(run.steps)
        offsets: Array = np.resize(places, (run.steps, run.size)) + starts[:, None]
        return offsets.ravel()

    def _round(self, epoch: int, number: int) -> _Round:
        return _round(self._cut, f"{self._label}/{epoch}", number, self._in_line)

    def _pieces(self, turns: Array) -> Iterator[tuple[int, int, range, Array | slice]]:
        """Each piece that some turns are in: its round, that round's first turn, its own place in
        the round's blocks, and which of the turns it has."""
        low, high = self._piece_at(int(turns.min())), self._piece_at(int(turns.max()))
        if low == high:
            yield *low, slice(None)
            return
        order = turns.argsort(kind="stable")
        ranked, done = turns[order], 0
        while done < len(ranked):
            number, first, piece = self._piece_at(ranked.item(done))
            end = int(ranked.searchsorted(first + piece.stop))
            yield number, first, piece, order[done:end]
            done = end

    def _piece_at(self, turn: int) -> tuple[int, int, range]:
        turns = self._cut.turns(number := self._cut.round_of(turn))
        within, size = turn - turns.start, len(turns)
        if within == size:  # the last element of each longer block in the last round
            return number, turns.start, range(size, size + 1)
        pieces = -(-size // self._piece)
        nth = within * pieces // size
        piece = range(-(-nth * size // pieces), -(-(nth + 1) * size // pieces))
        return number, turns.start, piece

    def indices(self, epoch: int, offsets: Array) -> Array:
        label, result = f"{self._label}/{epoch}", np.empty_like(offsets)
        turns = offsets // self.lanes
        slots = offsets - turns * self.lanes
        for number, first, piece, some in self._pieces(turns) if len(offsets) else ():
            blocks, own, size = self._round(epoch, number), slots[some], len(piece)
            places = turns[some] - (first + piece.start)
            wanted = np.arange(low := int(places.min()), places.max() + 1)
            found = permute(f"{label}/{number}/{piece.start}", size, wanted).take(places - low)
            found += (blocks.shifts % size).take(own)
            found -= size * (found >= size)
            result[some] = found + (blocks.starts + piece.start).take(own)
        result -= self.count * (result >= self.count)
        return result

    def blocks(self, epoch: int, offsets: Array) -> list[range]:
        if self._is_tiny:
            return [range(self.count)]
        (turns, slots), found, count = np.divmod(offsets, self.lanes), list[range](), self.count
        for number, first, piece, some in self._pieces(turns):
            blocks = self._round(epoch, number)
            own = np.flatnonzero(np.bincount(slots[some]))
            starts = blocks.starts[own]
            size = len(self._cut.turns(number))
            if piece.start == size > 0:  # the odd element at a block's end is in its last piece
                piece = self._piece_at(first + size - 1)[2]
            stops = blocks.stops[own] if piece.stop >= size else starts + piece.stop
            for start, stop in zip((starts + piece.start).tolist(), stops.tolist(), strict=True):
                found += range(start, min(stop, count)), range(max(0, start - count), stop - count)
        return list(dict.fromkeys(filter(None, found)))
