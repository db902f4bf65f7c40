"""One version of a stored dataset."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames, Element, Rows, Spec
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read import edited, elements
from colsnap.engine.read.source import KnownRuns, Origin
from colsnap.engine.read.stored import Stored
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Location
from colsnap.errors import NotFoundError
from colsnap.lazy import cached_property

_WIDE = 12  # columns, from which one gather is quicker than a read for each
_MAX_KNOWN = 1 << 15


class Reader(Stored):
    """Reads `columns` of one version, or all of them. Nothing is read until it is asked for."""

    def __init__(
        self,
        root: Location,
        manifest: Manifest,
        columns: ColumnNames | None = None,
        mmap: bool = True,
        copy: bool = True,
    ) -> None:
        chosen = None if columns is None else nest.listed(columns)
        kept = manifest.columns if chosen is None else nest.names_under(manifest.spec, chosen)
        spec = manifest.spec if chosen is None else nest.select(manifest.spec, kept)
        nbytes = sum(g.raw_sizes[name] for g in manifest.groups for name in g.sizes if name in kept)
        named = manifest.elements or manifest.fingerprint
        super().__init__(spec, manifest.count, named, nbytes, copy)
        self.root, self.manifest, self.metadata = root, manifest, manifest.metadata
        self._chosen, self._mmap = chosen, mmap
        # Selecting from a tuple renumbers it, so stored names may differ from those in `columns`.
        self.stored_names = [name for name in manifest.columns if name in kept]
        self.is_edited = any(group.has_edits(kept) for group in manifest.groups)
        # A commit returns a reader, and must not pay for the lists of all earlier shards or edits.
        # Until they are read, every element seems to be in run 0; afterwards that run is empty.
        self.ends, self._items = [], {}
        if not self.is_edited and all(section.stored for section in manifest.sections):
            self._start()

    def _start(self) -> list[Table]:
        tables = self.attempt(self.new_tables)
        ends = [self.count] if self.is_edited else tables[0].runs.ends.tolist()
        self.ends[:] = [0, *ends]  # in place, for those who hold it
        self.use(tables)
        return tables

    @cached_property
    def tables(self) -> list[Table]:  # type: ignore[override]
        """The tables, of a reader that has put them off."""
        return self._start()

    def new_tables(self) -> list[Table]:
        columns = self.manifest.columns
        return [
            table
            for group in self.manifest.groups
            if (mine := {name: columns[name] for name in self.stored_names if name in group.sizes})
            for table in edited.tables_of(self.root, group, mine, self._mmap)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._chosen, self._mmap, self.copy
        return _reopen, (self.root, self.manifest.version, self.manifest.fingerprint, *options)

    def origins(self) -> list[Origin]:
        return [Origin(self.root, self.manifest, self.stored_names)]

    def _without_others(self, names: Collection[str]) -> Reader:
        pairs = zip(self.columns, self.stored_names, strict=True)
        kept = [stored for name, stored in pairs if name in names]
        return Reader(self.root, self.manifest, kept, self._mmap, self.copy)

    def __getitem__(self, index: int) -> Element:
        if len(self.columns) < _WIDE or self.root.is_remote:
            return super().__getitem__(index)
        return self.nest(batch[0] for batch in self.take(np.array([index]), self.copy))

    def elements(self, run: int, known: KnownRuns) -> tuple[int, Rows]:
        if not run:
            return 0, self
        if self.is_edited:
            known[run] = 0, self._edited_elements()
            return known[run]
        self.tables[0].shards.expect([run - 1])
        shard, segments = self.attempt(lambda: self.tables[0].shards.open(run - 1))
        if shard.data is None:
            return 0, self
        if len(known) >= _MAX_KNOWN:
            known.clear()
        first, *others = self.tables
        start, copy = self.ends[run - 1], self.copy
        leaves = [[elements.leaf(segments[n], column, copy) for n, column in first.columns.items()]]
        leaves += ([_Elsewhere(table, n, start, copy) for n in table.columns] for table in others)
        rows = elements.tree(self.spec, iter(self.in_order(leaves)))
        if not shard.clean:
            rows = elements.Guard(rows, shard, segments.values())
        known[run] = start, rows
        return start, rows

    def _edited_elements(self) -> Rows:
        if len(self.tables) == 1:
            return _Followed(self.tables[0], self.spec, self.copy)
        parts = [_Followed(one, tuple(one.columns.values()), self.copy) for one in self.tables]
        return _Assembled(self, parts)


class _Followed:
    """A table's part of each element, from whichever shard has it, nested as `spec` is."""

    def __init__(self, table: Table, spec: Spec, copy: bool) -> None:
        self._table, self._spec, self._copy = table, spec, copy
        self._ends: list[int] = table.runs.ends.tolist()
        self._known: KnownRuns = {}

    def __getitem__(self, index: int) -> Element:
        number = bisect_right(self._ends, row := self._table.row_of(index))
        if found := self._known.get(number) or self._open(number):
            try:
                return found[1][row - found[0]]
            except elements.Outdated:
                self._known.pop(number, None)
        flat = self._table.read_range(index, index + 1, self._copy)
        return elements.tree(self._spec, iter(flat))[0]

    def _open(self, number: int) -> tuple[int, Rows] | None:
        self._table.shards.expect([number])
        shard, segments = self._table.shards.open(number)
        if shard.data is None:
            return None
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        columns = self._table.columns.items()
        rows = elements.tree(
            self._spec, (elements.leaf(segments[n], c, self._copy) for n, c in columns)
        )
        if not shard.clean:
            rows = elements.Guard(rows, shard, segments.values())
        return self._known.setdefault(number, (self._ends[number] - shard.rows, rows))


class _Assembled:
    """Elements from the parts that a reader's tables have of them."""

    def __init__(self, reader: Reader, parts: list[_Followed]) -> None:
        self._reader, self._parts = reader, parts

    def __getitem__(self, index: int) -> Element:
        return self._reader.nest(self._reader.in_order([part[index] for part in self._parts]))


class _Elsewhere:
    """A column that was added later, and so has shards of its own."""

    def __init__(self, table: Table, name: str, start: int, copy: bool) -> None:
        self._table, self._name, self._start, self._copy = table, name, start, copy
        self._ends = table.runs.ends.data

    def __getitem__(self, row: int) -> Any:
        number = bisect_right(self._ends, index := self._start + row)
        shard, segments = self._table.shards.open(number)
        rows = elements.OneRowBatches(
            segments[self._name], self._table.columns[self._name], self._copy
        )
        return rows[index - self._ends[number] + shard.rows]


def _reopen(root: Location, version: int, fingerprint: str, *options: Any) -> Reader:
    manifest = versions.load(root, version)
    if manifest.fingerprint != fingerprint:
        raise NotFoundError(f"the dataset at {root} has been replaced since it was pickled")
    return Reader(root, manifest, *options)
