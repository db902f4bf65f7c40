"""Windows of one length over a column's rows, laid end to end.

The rows are pieces of the item sequences of stored columns. Consecutive stored rows are one piece,
and rows in any other order are a piece each. A batch of windows is cut where pieces end, and is
then one gather of byte ranges from each stored column.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import FlatBatch, Key
from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.codecs.forms.rows import merge_items
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.items import Items
from colsnap.engine.read.leaves import Bounds, Leaf, Ranged
from colsnap.engine.read.source import Source
from colsnap.engine.read.stored import Stored
from colsnap.errors import Error, UsageError
from colsnap.index.keys import whole
from colsnap.index.picks import Picks, as_array, consecutive, within
from colsnap.index.runs import Runs, group
from colsnap.views.base import View, fingerprint
from colsnap.views.concat import Concat
from colsnap.views.select import Select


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
        read = Items.read_exactly if exactly else Items.gather
        return self.source.attempt(lambda: read(self.source.items(self.name), starts, sizes))

    def is_cold(self) -> bool:
        return self.source.items(self.name).is_cold()

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        with suppress(Error):  # the read that follows will report it
            self.source.items(self.name).announce(starts, sizes, need)


_Sequence: TypeAlias = "_StoredItems | _Tape"
_Shares: TypeAlias = "list[tuple[_Sequence, Any]]"


class _Tape:
    """The items of all rows of a source's column, as pieces of other sequences."""

    def __init__(self, source: Source, name: str) -> None:
        self.latest: _Sequence | None = None  # what was last read from
        self._numbers: dict[_Sequence, int] = {}
        pieces = self._pieces(source, name, range(source.count))
        owners, starts, sizes = pieces[:, pieces[2] > 0]
        self.sequences, self.runs = list(self._numbers), Runs(sizes)
        self._owners = owners.astype(np.min_scalar_type(len(self.sequences)))  # these sort quickest
        self._starts = starts.copy()  # so that the other two are freed

    def _pieces(self, source: Source, name: str, picks: Picks) -> Array:
        """For each piece of some rows, in three rows: its sequence, its start there, its size.

        Unless the picks are a range without gaps, each is one piece.
        """
        span = consecutive(picks)
        if not len(picks) or source.columns[name].row_items == 0:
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
        if isinstance(source, Windows):
            sequence, starts = source.tape, as_array(picks) * source.spacing
            stops = starts + source.length
        else:
            assert isinstance(source, Stored)
            sequence = _StoredItems(source, name)
            if span:
                starts, stops = np.array([[sequence.item_at(at)] for at in (span.start, span.stop)])
            else:
                starts, stops = sequence.bounds(as_array(picks)).T
        number = self._numbers.setdefault(sequence, len(self._numbers))
        return np.array([np.full(len(starts), number), starts, stops - starts])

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


class Windows(View):
    """`length` items of a column from every `stride`-th on, as long as there are that many."""

    def __init__(self, source: Source, column: Key | None, length: int, stride: int | None) -> None:
        self.length = length = whole("length", length, 1)
        self._stride = stride = length if stride is None else whole("stride", stride, 1)
        self.parts, self._column = [source], column
        found = source.columns[name := source.one_column(column)]
        if found.stored_as != "numbers" or len(found.dims) != 1 or found.optional:
            raise UsageError(
                "windows need a one-dimensional column of numbers that is not optional, "
                f"and {name!r} is {found}"
            )
        self.tape = _Tape(source, name)
        window, total = Column(found.dtype, (length,), classes=found.classes), self.tape.runs.total
        spec = nest.unflatten(nest.select(source.spec, [name]), [window])
        count = max(0, (total - length) // stride + 1)
        self.spacing = min(stride, total)  # gives the same windows, and fits an int64
        named = fingerprint(source.fingerprint, name, total, length, stride)
        super().__init__(
            spec, count, named, count * length * found.item_dtype.itemsize, source.copy
        )
        self.metadata = source.metadata
        self.most_gathered //= 1 + length * len(self.tape.runs.ends) // max(1, total)  # pieces each
        self.most_gathered = max(1, self.most_gathered)

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (*self.parts, self._column, self.length, self._stride)

    def _ranges(self, indices: Array) -> tuple[Array, Array]:
        return indices * self.spacing, np.full(len(indices), self.length)

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        return [self.tape.gather(*self._ranges(indices)).reshape(len(indices), self.length)]

    def leaf(self, index: int, name: str) -> Leaf:
        def items(ranges: Sequence[Bounds]) -> list[Array]:
            starts, stops = np.array(ranges).T + index * self.spacing
            return split(self.tape.gather(starts, stops - starts, True), offsets_of(stops - starts))

        column = self.columns[name]
        return Ranged(column, (self.length,), items, BLOCK_BYTES // column.item_dtype.itemsize)

    def announce(self, indices: Array, need: Need) -> None:
        self.tape.announce(*self._ranges(indices), need)

    def is_cold(self) -> bool:
        return self.tape.is_cold()

    def fan_out(self) -> int:
        return len(self.tape.sequences) or 1
