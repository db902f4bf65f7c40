"""Picks: some numbers in some order, as a range where they are one and else as an array."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.index.runs import Runs, group

Picks: TypeAlias = "Array | range"
T = TypeVar("T")


def as_array(picks: Picks) -> Array:
    """The numbers as int64."""
    return np.arange(picks.start, picks.stop, picks.step) if isinstance(picks, range) else picks


def consecutive(picks: Picks) -> range | None:
    """The picks, if they are a range without gaps."""
    return picks if isinstance(picks, range) and picks.step == 1 else None


def simplest(picks: Picks) -> Picks:
    """One form for the same picks however they were given."""
    if not len(picks):
        return range(0)
    first = int(picks[0])
    step = int(picks[1]) - first if len(picks) > 1 else 1
    even = range(first, first + len(picks) * step, step or 1)
    if isinstance(picks, range):
        return even
    return even if even and even[-1] == picks[-1] and (np.diff(picks) == step).all() else picks


def within(picks: Picks, places: Picks) -> Picks:
    """The picks at some places."""
    if not isinstance(picks, range):
        return picks[as_array(places)]
    if isinstance(places, range):
        start, step = picks.start + places.start * picks.step, places.step * picks.step
        return range(start, start + len(places) * step, step)
    return (places if picks.step == 1 else places * picks.step) + picks.start


class Route(Generic[T]):
    """Pieces laid end to end, each of them picks from some target. Pieces may share a target."""

    def __init__(self, pieces: Iterable[tuple[T, Picks]]) -> None:
        self.pieces: list[tuple[T, Picks]] = []
        for target, picks in pieces:
            if self.pieces and self.pieces[-1][0] == target:
                before, after = consecutive(self.pieces[-1][1]), consecutive(picks)
                if before and after and before.stop == after.start:
                    self.pieces.pop()
                    picks = range(before.start, after.stop)
            self.pieces.append((target, picks))
        self.runs = Runs([len(picks) for _, picks in self.pieces])
        numbers: dict[T, int] = {}
        owners = [numbers.setdefault(target, len(numbers)) for target, _ in self.pieces]
        self.targets = list(numbers)
        self._owners = np.array(owners, np.min_scalar_type(len(numbers)))  # these sort quickest
        # Arrays of picks share one table, so that every piece is a start and a step.
        listed, lines, size = [np.empty(0, np.int64)], [], 0
        for _, picks in self.pieces:
            if isinstance(picks, range):
                lines.append((picks.start, picks.step, False))
            else:
                lines.append((size, 1, True))
                listed.append(picks)
                size += len(picks)
        self._table = np.concatenate(listed)
        self._starts, self._steps, self._listed = np.array(lines, np.int64).reshape(-1, 3).T

    def shares(self, numbers: Array) -> list[tuple[T, Any, Array]]:
        """Each target that has some of `numbers`, with their places and its own numbers."""
        if len(self.pieces) == 1:
            target, picks = self.pieces[0]
            return [(target, slice(None), as_array(within(picks, numbers)))]
        pieces, local = self.runs.find(numbers)
        own: Array = self._starts[pieces] + local * self._steps[pieces]
        if len(self._table):
            listed = self._listed[pieces].nonzero()
            own[listed] = self._table[own[listed]]
        if len(self.targets) == 1:
            return [(self.targets[0], slice(None), own)]
        return [(self.targets[n], places, own[places]) for n, places in group(self._owners[pieces])]

    def cover(self, start: int, stop: int) -> Iterator[tuple[T, Picks]]:
        """The parts of the pieces that a range of numbers stands for."""
        for number, first, last in self.runs.cover(start, stop):
            target, picks = self.pieces[number]
            yield target, picks[first:last]
