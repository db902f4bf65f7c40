"""A source that reads from tables of shards."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any, TypeVar

from colsnap.codecs.aliases import FlatBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms import fit
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog import versions
from colsnap.engine.read import inside
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.edited import EditedItems, EditedTable
from colsnap.engine.read.elements import OneRowBatches
from colsnap.engine.read.items import Items
from colsnap.engine.read.leaves import Bounds, Leaf, Loaded, Ranged
from colsnap.engine.read.lengths import lengths_in
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.source import Source
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, NotFoundError
from colsnap.index.picks import Picks
from colsnap.lazy import cached_property

T = TypeVar("T")

_MAX_REFETCHES = 3  # a cache that others write, above all over NFS, can spoil a new copy too


class Stored(Source):
    """Has a table for each group of columns that share their shards.

    Attributes:
        stored_names: what the shards call each of `columns`.
    """

    stored_names: list[str]

    @abstractmethod
    def new_tables(self) -> list[Table]:
        """Tables with no shard open, for when a cached copy of one has been dropped."""

    def use(self, tables: list[Table]) -> None:
        """Read from these tables from now on."""
        places = {name: at for at, name in enumerate(n for t in tables for n in t.columns)}
        self._order = [places[name] for name in self.stored_names]
        self._items: dict[str, Items | EditedItems] = {}
        self.tables = tables

    def in_order(self, by_table: list[list[T]]) -> list[T]:
        """Each table's entry for each of its columns, in the order of `columns`."""
        flat = [entry for entries in by_table for entry in entries]
        return [flat[place] for place in self._order]

    def attempt(self, read: Callable[..., T], *args: Any) -> T:
        """`read(*args)`, again if a cached copy was damaged, and with a lost shard explained."""
        dropped: tuple[Location, ...] = ()
        while True:
            try:
                return read(*args)
            except NotFoundError as error:
                raise self._explain(error) from None
            except CorruptError as error:
                file = error.file
                if file is None or dropped.count(file) == _MAX_REFETCHES or not file.forget():
                    raise
                dropped += (file,)
                self.use(self.new_tables())

    def _explain(self, error: NotFoundError) -> Error:
        for root, manifest, _ in self.origins():
            try:
                if versions.read(root, manifest.version) is None:
                    return versions.cleaned_error(root, manifest.version)
            except NotFoundError:
                return NotFoundError(f"the dataset at {root} was moved or deleted while open")
        return CorruptError(f"a shard is missing: {error}")

    def _each(self, read: Callable[[Table], list[T]]) -> list[T]:
        if len(self.tables) == 1:
            return read(self.tables[0])
        return self.in_order([read(table) for table in self.tables])

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        return self.attempt(self._each, methodcaller("take", indices, copy))

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        return self.attempt(self._each, methodcaller("read_range", start, stop, copy))

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        def reach() -> int:
            return min(table.reach(start, stop, self.step()) for table in self.tables)

        while start < stop:
            end = self.attempt(reach)
            chunks = self.attempt(self._each, methodcaller("chunks", start, end))
            yield list(map(fit.conform, chunks, self.columns.values()))
            start = end

    def is_cold(self) -> bool:
        return any(map(Table.is_cold, self.tables))

    def announce(self, indices: Array, need: Need) -> None:
        with suppress(Error):  # the read that follows will report it
            for table in self.tables:
                table.announce(indices, need)

    @cached_property
    def _places(self) -> dict[str, tuple[int, str]]:
        places = [[(at, name) for name in table.columns] for at, table in enumerate(self.tables)]
        return dict(zip(self.columns, self.in_order(places), strict=True))

    def _home(self, name: str) -> tuple[Table, str]:
        """The table that has a column, and what that calls it."""
        at, stored = self._places[name]
        return self.tables[at], stored

    def items(self, name: str) -> Items | EditedItems:
        """A one-dimensional column of numbers as one sequence. Use it inside `attempt`."""
        if (items := self._items.get(name)) is None:
            table, stored = self._home(name)
            items = Items(table, stored)
            if isinstance(table, EditedTable):
                items = EditedItems(items, table.remap)
            items = self._items.setdefault(name, items)
        return items

    def leaf(self, index: int, name: str) -> Leaf:
        leaf: Leaf = self.attempt(self._on_row, index, name, self._leaf, index, name)
        return leaf

    def _on_row(self, index: int, name: str, read: Callable[..., T], *args: Any) -> T:
        """`read(segment, row, *args)`. An attempt that failed may have replaced the segment."""
        table, stored = self._home(name)
        number = bisect_right(table.runs.ends.data, row := table.row_of(index))
        segment = table.shards.open(number).segments[stored]
        try:
            return read(segment, row - table.runs.starts.item(number), *args)
        except ValueError as error:
            raise segment.impossible(error) from None

    def _leaf(self, segment: Segment, number: int, index: int, name: str) -> Leaf:
        own, column = segment.column, self.columns[name]
        if own.stored_as in ("untyped", "arrow") or own.is_json != column.is_json:
            return Loaded(OneRowBatches(segment, column, True)[number], column)
        if (row := inside.find_row(segment, number)) is None:
            return Loaded(None, column)

        def items(ranges: Sequence[Bounds]) -> list[Array]:
            return self.attempt(self._on_row, index, name, lambda now, _: row.items(now, ranges))

        return Ranged(own, row.shape, items, segment.layout.grain)

    def _varying_lengths(self, name: str, picks: Picks) -> Array:
        column = self.columns[name]
        if column.stored_as in ("blob", "arrow") or column.is_json:
            return super()._varying_lengths(name, picks)
        return self.attempt(lambda: lengths_in(*self._home(name), picks))
