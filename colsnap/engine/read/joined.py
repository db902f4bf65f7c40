"""Stored datasets end to end as one reader, so that a batch from all of them is one gather."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from colsnap.codecs import nest
from colsnap.engine.catalog.manifest import Group, counts_items
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.shard import Shard
from colsnap.engine.read.shards import Shards
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, NotFoundError
from colsnap.index.runs import Runs


def join(sources: Iterable[Source], spec: Any) -> dict[Source, tuple[Source, int]]:
    """For each source that can share a reader with others: that reader, and its start there.

    `spec` must hold the elements of all.
    """
    alike: dict[Hashable, list[Reader]] = {}
    for source in dict.fromkeys(sources):
        typed = [name for name, column in source.columns.items() if column.form != "untyped"]
        if isinstance(source, Reader) and source.stored_names == typed:  # and not renumbered
            cache = getattr(source.root, "downloads", None)
            key = source.mmap, cache, frozenset(_groups(source))
            alike.setdefault(key, []).append(source)
    found: dict[Source, tuple[Source, int]] = {}
    for readers in alike.values():
        if len(readers) > 1:
            joined, start = _Joined(readers, spec), 0
            for reader in readers:
                found[reader] = joined, start
                start += reader.count
    return found


def _groups(reader: Reader) -> dict[frozenset[str], Shards]:
    """The shards of each group that a reader uses, by the columns that it reads from them."""
    return {frozenset(table.columns): table.shards for table in reader.tables}


class _Joined(Reader):
    """Reads as if each dataset had been appended to the one before."""

    def __init__(self, readers: list[Reader], spec: Any) -> None:
        self._readers, first, columns = readers, readers[0], nest.flatten(spec)
        stored, groups = list(map(_groups, readers)), []
        for names in stored[0]:
            joined = Group(dict.fromkeys(names, 0), dict.fromkeys(names, 0))
            joined.items.update({name: [] for name in names if counts_items(columns[name])})
            for number, (reader, own) in enumerate(zip(readers, stored, strict=True)):
                group = own[names].stored
                for name in names:
                    joined.sizes[name] += group.sizes[name]
                    joined.raw_sizes[name] += group.raw_sizes[name]
                # A copy of a dataset has the same shard names, so each says whose it is.
                shards = {**group.shards, "name": [f"{number}/{n}" for n in group.shards["name"]]}
                for field, values in joined.shards.items():
                    values += shards[field]
                for name, counts in joined.items.items():
                    counts += group.item_counts(name, reader.columns[name])
            groups.append(joined)
        manifest = replace(first.manifest, spec=spec, groups=groups)
        super().__init__(cast(Location, _Folders(readers)), manifest, mmap=first.mmap)
        # Remote shards are opened anew, since all of them together may not fit the download cache.
        for table in () if first.root.is_remote else self.tables:
            owners = [own[frozenset(table.columns)] for own in stored]
            table.shards.borrow = partial(_borrow, owners, Runs([len(s.clean) for s in owners]))

    def _explain(self, error: NotFoundError) -> Error:
        causes = (reader._explain(error) for reader in self._readers)
        gone = (cause for cause in causes if not isinstance(cause, CorruptError))
        return next(gone, CorruptError(f"a shard is missing: {error}"))


def _borrow(owners: list[Shards], runs: Runs, number: int) -> Shard:
    owner, own_number, _ = next(runs.cover(number, number + 1))
    return owners[owner].shard(own_number)


class _Folders:
    """Stands for one dataset's folder, in which each reader's shards lie under its number."""

    def __init__(self, readers: list[Reader]) -> None:
        self.is_remote, self.can_map = readers[0].root.is_remote, readers[0].root.can_map
        self._roots = [reader.root for reader in readers]

    def __truediv__(self, path: str) -> Location:
        folder, number, name = path.split("/")
        return self._roots[int(number)] / f"{folder}/{name}"
