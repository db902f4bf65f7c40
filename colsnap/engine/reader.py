"""One version of a stored dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from colsnap.codecs import fit, nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.tensors import Array
from colsnap.engine import elements, versions
from colsnap.engine.elements import Rows
from colsnap.engine.manifest import Manifest
from colsnap.engine.source import Source
from colsnap.engine.storage import Location
from colsnap.engine.table import Table
from colsnap.errors import CorruptError, Error, NotFoundError

_MAX_KNOWN = 1 << 15


class Reader(Source):
    """Reads `columns` of one version, or all of them. Nothing is read until it is asked for."""

    def __init__(
        self, root: Location, manifest: Manifest, columns: Any = None, mmap: bool = True
    ) -> None:
        if columns is not None:
            columns = (
                list(columns)
                if isinstance(columns, Iterable) and not isinstance(columns, str)
                else [columns]
            )
        kept = manifest.columns if columns is None else nest.names_under(manifest.spec, columns)
        spec = manifest.spec if columns is None else nest.select(manifest.spec, kept)
        super().__init__(spec, manifest.count, manifest.fingerprint, 0)
        self.root, self.manifest, self.metadata = root, manifest, manifest.metadata
        self._options = (columns, mmap)
        # Selecting from a tuple renumbers it, so stored names may differ from those in `columns`.
        self.stored_names = [name for name in manifest.columns if name in kept]
        self.tables: list[Table] = []
        for group in manifest.groups:
            if mine := {n: manifest.columns[n] for n in self.stored_names if n in group.sizes}:
                self.tables.append(Table(root, group, mine, mmap))
                self.nbytes += sum(group.raw_sizes[name] for name in mine)
        self.ends = self.tables[0].runs.ends.tolist()
        places = {name: at for at, name in enumerate(n for t in self.tables for n in t.columns)}
        self._order = [places[name] for name in self.stored_names]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.root, self.manifest.version, self.fingerprint, *self._options)

    def readers(self) -> list[Any]:
        return [self]

    def _in_order(self, by_table: list[list[Any]]) -> list[Any]:
        flat = [entry for entries in by_table for entry in entries]
        return [flat[place] for place in self._order]

    def explain(self, error: NotFoundError) -> Error:
        """The error for a shard that is not there."""
        try:
            if versions.read(self.root, self.manifest.version) is None:
                return versions.cleaned_error(self.root, self.manifest.version)
        except NotFoundError:
            return NotFoundError(f"the dataset at {self.root} was moved or deleted while open")
        return CorruptError(f"a shard of version {self.manifest.version} is missing: {error}")

    def take(self, indices: Array) -> list[Any]:
        try:
            if len(self.tables) == 1:
                return self.tables[0].take(indices)
            return self._in_order([table.take(indices) for table in self.tables])
        except NotFoundError as error:
            raise self.explain(error) from None

    def range(self, start: int, stop: int) -> list[Any]:
        try:
            if len(self.tables) == 1:
                return self.tables[0].range(start, stop)
            return self._in_order([table.range(start, stop) for table in self.tables])
        except NotFoundError as error:
            raise self.explain(error) from None

    def is_cold(self) -> bool:
        return self.tables[0].is_cold()

    def announce(self, indices: Array) -> None:
        try:
            for table in self.tables:
                table.announce(indices)
        except Error:  # the read that follows will report it
            return

    def _table_of(self, name: str) -> tuple[Table, str]:
        stored = self.stored_names[list(self.columns).index(name)]
        return next(table for table in self.tables if stored in table.columns), stored

    def count_items(self, name: str) -> int:
        """How many items a one-dimensional column of numbers has over all rows."""
        table, stored = self._table_of(name)
        return table.item_runs(stored).total

    def only(self, name: str) -> Reader:
        """A reader of one of these columns."""
        return Reader(self.root, self.manifest, [self._table_of(name)[1]], self._options[1])

    def item_spans(self, name: str, indices: Array) -> Array:
        """Where each of some rows starts and stops among the items that `count_items` counts."""
        table, stored = self._table_of(name)
        try:
            return table.item_spans(stored, indices)
        except NotFoundError as error:
            raise self.explain(error) from None

    def announce_stretches(self, name: str, starts: Array, length: int) -> None:
        """`announce`, for `stretches`."""
        table, stored = self._table_of(name)
        with suppress(Error):  # the read that follows will report it
            table.announce_stretches(stored, starts, length)

    def stretches(self, name: str, starts: Array, length: int) -> Array:
        """`length` items from each of `starts`, counting over all rows of a column end to end."""
        table, stored = self._table_of(name)
        try:
            return table.stretches(stored, starts, length)
        except NotFoundError as error:
            raise self.explain(error) from None

    def elements(self, run: int, known: dict[int, tuple[int, Rows]]) -> tuple[int, Rows]:
        first = self.tables[0]
        start = first.runs.starts.item(run)
        try:
            segments = first.segments(run)
        except NotFoundError as error:
            raise self.explain(error) from None
        if len(known) >= _MAX_KNOWN:
            known.clear()
        if segments[0].shard.data is None:
            known[run] = (0, self)
            return 0, self
        leaves: list[list[Rows]] = [[elements.leaf(segment) for segment in segments]]
        for table in self.tables[1:]:
            leaves += [[_Elsewhere(self, table, at, start)] for at in range(len(table.columns))]
        bare = (start, elements.tree(self.spec, iter(self._in_order(leaves))))
        if segments[0].shard.clean or all(segment.stacked is None for segment in segments):
            known[run] = bare
            return bare
        guarded = (start, elements.Guard(bare[1], segments, lambda: known.update({run: bare})))
        known[run] = guarded
        return guarded

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        try:
            while start < stop:
                covers = [next(table.cover(start, stop)) for table in self.tables]
                count = min(last - first for _, first, last in covers)
                if any(
                    s.items is None or s.layout.column != s.column for c in covers for s in c[0]
                ):
                    count = min(count, self.step())
                chunks = [
                    [s.chunk(first, first + count) for s in found] for found, first, _ in covers
                ]
                pairs = zip(self._in_order(chunks), self.columns.values(), strict=True)
                yield [fit.conform(chunk, column) for chunk, column in pairs]
                start += count
        except NotFoundError as error:
            raise self.explain(error) from None


class _Elsewhere:
    """A column that was added later, and so has shards of its own."""

    def __init__(self, reader: Reader, table: Table, place: int, start: int) -> None:
        self._explain, self._table, self._place, self._start = reader.explain, table, place, start

    def __getitem__(self, row: int) -> Any:
        try:
            segments, first, _ = next(self._table.cover(self._start + row, self._start + row + 1))
            return segments[self._place][first]
        except NotFoundError as error:
            raise self._explain(error) from None


def _reopen(root: Location, version: int, fingerprint: str, columns: Any, mmap: bool) -> Reader:
    manifest = versions.load(root, version)
    if manifest.fingerprint != fingerprint:
        raise NotFoundError(f"the dataset at {root} has been replaced since it was pickled")
    return Reader(root, manifest, columns, mmap)
