"""One version of a stored dataset."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms import fit
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read import elements
from colsnap.engine.read.elements import Rows
from colsnap.engine.read.items import Items
from colsnap.engine.read.source import Source
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, NotFoundError

T = TypeVar("T")

_WIDE = 12
_MAX_KNOWN = 1 << 15


class Reader(Source):
    """Reads `columns` of one version, or all of them. Nothing is read until it is asked for."""

    def __init__(
        self, root: Location, manifest: Manifest, columns: Any = None, mmap: bool = True
    ) -> None:
        columns = None if columns is None else nest.listed(columns)
        kept = manifest.columns if columns is None else nest.names_under(manifest.spec, columns)
        spec = manifest.spec if columns is None else nest.select(manifest.spec, kept)
        super().__init__(spec, manifest.count, manifest.fingerprint, 0)
        self.root, self.manifest, self.metadata = root, manifest, manifest.metadata
        self._chosen, self.mmap = columns, mmap
        # Selecting from a tuple renumbers it, so stored names may differ from those in `columns`.
        self.stored_names = [name for name in manifest.columns if name in kept]
        self._open_tables()
        self.nbytes = sum(
            t.shards.stored.raw_sizes[name] for t in self.tables for name in t.columns
        )
        self.ends = self.tables[0].runs.ends.tolist()
        places = {name: at for at, name in enumerate(n for t in self.tables for n in t.columns)}
        self._order = [places[name] for name in self.stored_names]

    def _open_tables(self) -> None:
        columns = self.manifest.columns
        self.tables = [
            Table(self.root, group, mine, self.mmap)
            for group in self.manifest.groups
            if (mine := {name: columns[name] for name in self.stored_names if name in group.sizes})
        ]
        self._items: dict[str, Items] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (
            self.root,
            self.manifest.version,
            self.fingerprint,
            self._chosen,
            self.mmap,
        )

    def readers(self) -> list[Any]:
        return [self]

    def _in_order(self, by_table: list[list[Any]]) -> list[Any]:
        flat = [entry for entries in by_table for entry in entries]
        return [flat[place] for place in self._order]

    def attempt(self, read: Callable[..., T], *args: Any) -> T:
        """`read(*args)`, again if a cached copy was damaged, and with a lost shard explained."""
        dropped: list[Location] = []
        while True:
            try:
                return read(*args)
            except NotFoundError as error:
                raise self._explain(error) from None
            except CorruptError as error:
                if error.file is None or error.file in dropped or not error.file.forget():
                    raise
                dropped.append(error.file)
                self._open_tables()

    def _explain(self, error: NotFoundError) -> Error:
        try:
            if versions.read(self.root, self.manifest.version) is None:
                return versions.cleaned_error(self.root, self.manifest.version)
        except NotFoundError:
            return NotFoundError(f"the dataset at {self.root} was moved or deleted while open")
        return CorruptError(f"a shard of version {self.manifest.version} is missing: {error}")

    def _each(self, read: Callable[..., list[Any]], *args: Any) -> list[Any]:
        if len(self.tables) == 1:
            return read(self.tables[0], *args)
        return self._in_order([read(table, *args) for table in self.tables])

    def take(self, indices: Array) -> list[Any]:
        return self.attempt(self._each, Table.take, indices)

    def range(self, start: int, stop: int) -> list[Any]:
        return self.attempt(self._each, Table.range, start, stop)

    def __getitem__(self, index: int) -> Any:
        if len(self.columns) < _WIDE or self.root.is_remote:
            return super().__getitem__(index)
        # A gather opens an unmapped shard once for all of its columns.
        batches = self.take(np.array([index]))
        for batch in batches:
            if isinstance(batch, np.ndarray):
                batch.setflags(write=False)
        return self.nest(batch[0] for batch in batches)

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        def reach() -> int:
            return min(table.reach(start, stop, self.step()) for table in self.tables)

        while start < stop:
            end = self.attempt(reach)
            chunks = self.attempt(self._each, Table.chunks, start, end)
            yield list(map(fit.conform, chunks, self.columns.values()))
            start = end

    def is_cold(self) -> bool:
        return self.tables[0].is_cold()

    def announce(self, indices: Array) -> None:
        with suppress(Error):  # the read that follows will report it
            for table in self.tables:
                table.announce(indices)

    def _stored_name(self, name: str) -> str:
        return self.stored_names[list(self.columns).index(name)]

    def _without_others(self, names: Collection[str]) -> Reader:
        pairs = zip(self.columns, self.stored_names, strict=True)
        kept = [stored for name, stored in pairs if name in names]
        return Reader(self.root, self.manifest, kept, self.mmap)

    def _items_of(self, name: str) -> Items:
        if (items := self._items.get(name)) is None:
            stored = self._stored_name(name)
            table = next(table for table in self.tables if stored in table.columns)
            items = self._items[name] = Items(table, stored)
        return items

    def count_items(self, name: str) -> int:
        """How many items a one-dimensional column of numbers has over all rows."""
        return self._items_of(name).runs.total

    def item_spans(self, name: str, indices: Array) -> Array:
        """Where each of some rows starts and stops among the items that `count_items` counts."""
        return self.attempt(lambda: self._items_of(name).spans(indices))

    def announce_stretches(self, name: str, starts: Array, length: int) -> None:
        """`announce`, for `stretches`."""
        with suppress(Error):  # the read that follows will report it
            self._items_of(name).announce(starts, length)

    def stretches(self, name: str, starts: Array, length: int) -> Array:
        """`length` items from each of `starts`, counting over all rows of a column end to end."""
        return self.attempt(lambda: self._items_of(name).stretches(starts, length))

    def elements(self, run: int, known: dict[int, tuple[int, Rows]]) -> tuple[int, Rows]:
        segments = self.attempt(lambda: self.tables[0].shards.segments(run))
        if segments[0].shard.data is None:
            return 0, self
        if len(known) >= _MAX_KNOWN:
            known.clear()
        start = self.tables[0].runs.starts.item(run)
        leaves: list[list[Rows]] = [[elements.leaf(segment) for segment in segments]]
        for table in self.tables[1:]:
            leaves.append([_Elsewhere(table, at, start) for at in range(len(table.columns))])
        bare = (start, elements.tree(self.spec, iter(self._in_order(leaves))))
        if segments[0].shard.clean or all(segment.stacked is None for segment in segments):
            known[run] = bare
            return bare
        guarded = (start, elements.Guard(bare[1], segments, lambda: known.update({run: bare})))
        known[run] = guarded
        return guarded


class _Elsewhere:
    """A column that was added later, and so has shards of its own."""

    def __init__(self, table: Table, place: int, start: int) -> None:
        self._shards, self._place = table.shards, place
        self._ends, self._start = table.runs.ends.data, start

    def __getitem__(self, row: int) -> Any:
        number = bisect_right(self._ends, index := self._start + row)
        segment = self._shards.segments(number)[self._place]
        return segment[index - self._ends[number] + segment.shard.rows]


def _reopen(root: Location, version: int, fingerprint: str, columns: Any, mmap: bool) -> Reader:
    manifest = versions.load(root, version)
    if manifest.fingerprint != fingerprint:
        raise NotFoundError(f"the dataset at {root} has been replaced since it was pickled")
    return Reader(root, manifest, columns, mmap)
