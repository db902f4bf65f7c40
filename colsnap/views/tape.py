"""Rows of a column of numbers, laid end to end so that any range of their items can be read.

The rows are pieces of the item sequences of stored columns. Consecutive stored rows are one piece,
and rows in any other order are a piece each. Some ranges are cut where pieces end, and are then one
gather of byte ranges from each stored column.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.chunk import end_to_end
from colsnap.codecs.column import Column
from colsnap.codecs.forms.rows import merge_items
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.source import Source
from colsnap.engine.read.stored import Stored
from colsnap.errors import Error
from colsnap.index.packing import HUGE_ITEMS
from colsnap.index.picks import Picks, as_array, consecutive, within
from colsnap.index.runs import Runs, group
from colsnap.lazy import cached_property
from colsnap.views.base import View
from colsnap.views.concat import Concat
from colsnap.views.select import Select

_FIXED_COST = 4  # of a gather of ranges, as a multiple of that of a plain one


def is_plain(source: Source) -> bool:
    """Whether the rows lie uncompressed in long stored runs, so that a tape of them is cheap."""
    if isinstance(source, Select):
        return consecutive(source.picks) is not None and is_plain(source.source)
    if isinstance(source, Concat):
        return all(map(is_plain, source.parts))
    return isinstance(source, Stored) and all(
        group.sizes[name] >= group.raw_sizes[name]
        for _, manifest, names in source.origins()
        for group in manifest.groups
        for name in group.sizes.keys() & names
    )


def width_of(column: Column) -> int:
    """How many items each step along a row's first dimension has."""
    return int(math.prod(column.dims[1:]))


class OnTapes(View):
    """A view whose rows are ranges of tapes, which a tape over it then reads directly."""

    @abstractmethod
    def ranges(self, name: str, indices: Array) -> tuple[Tape, Array, Array]:
        """A column's tape, and the starts and sizes there of some rows."""


class _StoredItems(NamedTuple):
    """The items of a stored column."""

    source: Stored
    name: str

    def bounds(self, rows: Array) -> Array:
        return self.source.attempt(lambda: self.source.items(self.name).bounds(rows))

    def item_at(self, row: int) -> int:
        """How many items come before a row. At either end, that needs no shard."""
        if row == self.source.count:
            return self.source.items(self.name).runs.total
        return row and self.bounds(np.array([row])).item(0)

    def gather(self, starts: Array, sizes: Array, exactly: bool) -> Array:
        def read() -> Array:
            items = self.source.items(self.name)
            return (items.read_exactly if exactly else items.gather)(starts, sizes)

        return self.source.attempt(read)

    def is_cold(self) -> bool:
        return self.source.items(self.name).is_cold()

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        with suppress(Error):  # the read that follows will report it
            self.source.items(self.name).announce(starts, sizes, need)


@dataclass(frozen=True)
class _AnyItems:
    """The items of any source's column, read by the row. Row `n` starts at `n * pitch`."""

    source: Source
    name: str

    @property
    def pitch(self) -> int:
        return (1 << 62) // self.source.count

    @cached_property
    def _alone(self) -> Source:
        return self.source.only([self.name])

    def gather(self, starts: Array, sizes: Array, exactly: bool) -> Array:
        column, (rows, starts) = self.source.columns[self.name], np.divmod(starts, self.pitch)
        whole = self.source.lengths(self.name, rows) <= (0 if exactly else HUGE_ITEMS)
        values = iter(self._alone.read(rows[whole], False)[0] if whole.any() else ())
        width, found = width_of(column), []
        for is_whole, row, start, size in np.array([whole, rows, starts, sizes]).T.tolist():
            if is_whole:
                value: Array = next(values)
            else:
                steps = slice(start // width, -(-(start + size) // width))
                value, start = self.source.leaf(row, self.name).part(steps, False), start % width
            found.append(value.ravel()[start : start + size])
        return end_to_end(found, column.item_dtype)

    def is_cold(self) -> bool:
        return self.source.is_cold() or ("_alone" in vars(self) and self._alone.is_cold())

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        rows = starts // self.pitch
        rows = rows[self.source.lengths(self.name, rows) <= HUGE_ITEMS]
        if len(rows):
            self._alone.announce(rows, need)


_Sequence: TypeAlias = "_StoredItems | _AnyItems | Tape"
_Shares: TypeAlias = "list[tuple[_Sequence, Any]]"


class Tape:
    """The items of a column's rows at `picks`, by default all, as pieces of other sequences.

    Attributes:
        runs: the pieces. Where the picks are an array, each row that is not empty is one.
    """

    def __init__(self, source: Source, name: str, picks: Picks | None = None) -> None:
        self.latest: _Sequence | None = None  # what was last read from
        self._numbers: dict[_Sequence, int] = {}
        pieces = self._pieces(source, name, range(source.count) if picks is None else picks)
        owners, starts, sizes = pieces[:, pieces[2] > 0]
        self.sequences, self.runs = list(self._numbers), Runs(sizes)
        self._owners = owners.astype(np.min_scalar_type(len(self.sequences)))  # these sort quickest
        self._starts = starts.copy()  # so that the other two are freed

    def _pieces(self, source: Source, name: str, picks: Picks) -> Array:
        """For each piece of some rows, in three rows: its sequence, its start there, its size.

        Unless the picks are a range without gaps, each is one piece.
        """
        span, column = consecutive(picks), source.columns[name]
        if not len(picks) or column.row_items == 0:
            return np.zeros((3, 0 if span else len(picks)), np.int64)
        if isinstance(source, Select):
            return self._pieces(source.source, name, within(source.picks, picks))
        if isinstance(source, Concat) and span:
            parts = source.route.cover(span.start, span.stop)
            return np.hstack([self._pieces(part, name, own) for part, own in parts])
        if isinstance(source, Concat):
            pieces = np.empty((3, len(picks)), np.int64)
            for part, places, own in source.route.shares(as_array(picks)):
                pieces[:, places] = self._pieces(part, name, own)
            return pieces
        sequence: _Sequence
        if isinstance(source, OnTapes):
            sequence, starts, sizes = source.ranges(name, as_array(picks))
        elif isinstance(source, Stored) and not column.optional:
            sequence = _StoredItems(source, name)
            if span:
                starts, stops = np.array([[sequence.item_at(at)] for at in (span.start, span.stop)])
            else:
                starts, stops = sequence.bounds(as_array(picks)).T
            sizes = stops - starts
        else:
            sequence = _AnyItems(source, name)
            starts = as_array(picks) * sequence.pitch
            sizes = source.lengths(name, picks) * width_of(column)
        number = self._numbers.setdefault(sequence, len(self._numbers))
        return np.array([np.full(len(starts), number), starts, sizes])

    def _shares(self, starts: Array, sizes: Array) -> tuple[_Shares, Array, Array]:
        """Ranges cut where pieces end: the places of each sequence's, their starts, their sizes."""
        pieces, starts, sizes = self.runs.split(starts, sizes)
        starts += self._starts[pieces]
        if len(self.sequences) == 1:
            return [(self.sequences[0], slice(None))], starts, sizes
        return [(self.sequences[n], own) for n, own in group(self._owners[pieces])], starts, sizes

    def gather(self, starts: Array, sizes: Array, exactly: bool = False) -> Array:
        """A copy of some ranges of items, end to end. With `exactly`, nothing is read ahead."""
        shares, starts, sizes = self._shares(starts, sizes)
        self.latest = shares[0][0]
        flats = [sequence.gather(starts[own], sizes[own], exactly) for sequence, own in shares]
        return merge_items(flats, [own for _, own in shares], sizes)

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk."""
        return self.latest is None or self.latest.is_cold()

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        """Have the disk start on some ranges of items."""
        shares, starts, sizes = self._shares(starts, sizes)
        for sequence, own in shares:
            sequence.announce(starts[own], sizes[own], need)

    def fan_out(self) -> int:
        """As `Source.fan_out`."""
        return _FIXED_COST * max(1, len(self.sequences))
