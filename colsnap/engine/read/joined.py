"""Stored datasets end to end in one table, so that a batch from all of them is one gather."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import accumulate

from colsnap.codecs.aliases import Spec
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.shards import GroupShards
from colsnap.engine.read.source import Origin, Source
from colsnap.engine.read.stored import Stored
from colsnap.engine.read.table import Table


def join(sources: Iterable[Source], spec: Spec) -> dict[Source, tuple[Source, int]]:
    """For each source that can share its tables with others: their source, and its start there.

    `spec` must hold the elements of all.
    """
    alike: dict[Hashable, list[Reader]] = {}
    for source in dict.fromkeys(sources):
        typed = [name for name, column in source.columns.items() if column.dtype is not None]
        if isinstance(source, Reader) and source.stored_names == typed:  # and not renumbered
            if source.is_edited:
                continue
            cache = getattr(source.root, "downloads", None)
            alike.setdefault((cache, frozenset(_groups(source))), []).append(source)
    found: dict[Source, tuple[Source, int]] = {}
    for readers in alike.values():
        if len(readers) > 1:
            joined, starts = (
                _Joined(readers, spec),
                accumulate((r.count for r in readers), initial=0),
            )
            found.update({r: (joined, start) for r, start in zip(readers, starts, strict=False)})
    return found


def _groups(reader: Reader) -> dict[frozenset[str], GroupShards]:
    """The shards of each group that a reader uses, by the columns that it reads from them."""
    return {frozenset(table.columns): table.shards.groups[0] for table in reader.tables}


class _Joined(Stored):
    """Reads as if each dataset had been appended to the one before, and shares their checks."""

    def __init__(self, readers: list[Reader], spec: Spec) -> None:
        super().__init__(spec, sum(r.count for r in readers), "", sum(r.nbytes for r in readers))
        self._readers, self.stored_names = readers, list(self.columns)
        self.use(self._tables())

    def _tables(self) -> list[Table]:
        by_reader, tables = list(map(_groups, self._readers)), []
        for names in by_reader[0]:
            groups = [own[names] for own in by_reader]
            # Remote shards that may each be kept mapped may not all fit in the download cache.
            if not groups[0].root.can_map(sum(one.size for one in groups)):
                groups = [GroupShards(one.root, one.group, one.columns, False) for one in groups]
            tables.append(Table(groups, {n: c for n, c in self.columns.items() if n in names}))
        return tables

    def new_tables(self) -> list[Table]:
        for reader in self._readers:
            reader.use(reader.new_tables())
        return self._tables()

    def origins(self) -> list[Origin]:
        return [origin for reader in self._readers for origin in reader.origins()]
