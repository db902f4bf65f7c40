"""Deletes and updates, which write only what changes.

Elements are named by their numbers in a `pinned` version. The rows that those stand for are worked
out from the newest version, and again if another commit gets in between and moves them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs import nest, splicing
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.group import Group, WrittenShard, entries_of
from colsnap.engine.catalog.lists import Entries
from colsnap.engine.catalog.manifest import Manifest, size_of
from colsnap.engine.read import edited
from colsnap.engine.storage import Location
from colsnap.engine.write.compaction import codecs_in
from colsnap.engine.write.sink import SHARD_SIZE, Sink
from colsnap.errors import ConflictError, NotFoundError
from colsnap.index.remap import rows_between

_Change: TypeAlias = Callable[[Manifest], Manifest]
_Extend: TypeAlias = Callable[[Group, Entries], Entries]


class _Overtaken(ConflictError):
    """Another commit has outdated what was written here, but not what the user asked for."""


def check_unmoved(root: Location, pinned: Manifest, now: Manifest | None) -> Manifest:
    """`now`, if it has every element of `pinned` under the same number."""
    if now is None or now.lineage != pinned.lineage:
        why = "it was replaced"
    elif now.deletes != pinned.deletes or now.count < pinned.count:
        why = "elements were deleted"
    else:
        return now
    raise ConflictError(
        f"the indices are those of version {pinned.version} of {root}, and {why} since; "
        "open it again, and find the elements there"
    )


class _RowLists:
    """Adds the rows of some elements, in rising order, to lists of deleted or replaced rows."""

    def __init__(self, sink: Sink, indices: Array) -> None:
        self._sink, self._indices = sink, indices
        self._longer: dict[tuple[tuple[str, ...], ...], Entries] = {}

    @staticmethod
    def _key(group: Group, listed: Entries) -> tuple[tuple[str, ...], ...]:
        return tuple(group.deleted.shards["name"]), tuple(listed.shards["name"])

    def write(self, group: Group, listed: Entries) -> Entries:
        """A list with the rows that the elements have in `group`. Alike groups share it."""
        if (key := self._key(group, listed)) not in self._longer:
            sink, sizes = self._sink, listed.shards["rows"]
            deleted = edited.read_numbers(sink.root, group.deleted, group.rows)
            rows = rows_between(np.sort(deleted, kind="stable"), self._indices)
            # Each shard stays over twice as long as the next, so a reader has few to open.
            kept, count = len(listed), len(rows)
            while kept and sizes[kept - 1] <= 2 * count:
                kept, count = kept - 1, count + sizes[kept - 1]
            if listed is group.deleted:
                earlier = deleted[listed[:kept].rows :]
            else:
                earlier = edited.read_numbers(sink.root, listed[kept:], group.rows)
            chunk = Chunk(edited.NUMBERS[""], count, np.concatenate([earlier, rows]))
            before = len(sink.flush())
            sink.start(dict.fromkeys(edited.NUMBERS))
            sink.add([chunk])
            written = entries_of(sink.flush()[before:])
            self._longer[key] = Entries.join([listed[:kept], written], (), {})
        return self._longer[key]

    def written(self, group: Group, listed: Entries) -> Entries:
        """What `write` gave, for a later version of the group."""
        if (found := self._longer.get(self._key(group, listed))) is None:
            raise _Overtaken
        return found


def _commit(
    root: Location, operation: str, pinned: Manifest, prepare: Callable[[Sink, Manifest], _Change]
) -> Manifest:
    """Commit the change that `prepare(sink, newest version)` has written the files for."""

    def changed(base: Manifest | None, _: list[WrittenShard]) -> Manifest:
        after = change(base := check_unmoved(root, pinned, base))
        size = after.size + size_of(after.row_lists) - size_of(base.row_lists)
        return replace(after, size=size, losses=base.losses + 1)

    while True:
        start = check_unmoved(root, pinned, versions.base_for_commit(root))
        try:
            with closing(Sink(root, SHARD_SIZE)) as sink:
                change = prepare(sink, start)
                return sink.commit(operation, changed)
        except _Overtaken:
            pass
        except NotFoundError:
            if versions.read(root, start.version):  # or else a clean has taken its files
                raise


def _digest(indices: Array) -> str:
    return xxh3_128_hexdigest(indices.data)


def delete(root: Location, pinned: Manifest, indices: Array) -> Manifest:
    """Commit a version without some elements, whose numbers rise."""

    def without_them(base: Manifest, extend: _Extend) -> Manifest:
        left = base.count - len(indices)
        groups = [
            replace(
                group,
                deleted=extend(group, group.deleted),
                raw_sizes={n: size * left // base.count for n, size in group.raw_sizes.items()},
            )
            for group in base.groups
        ]
        stamped = base.with_other_elements(base.fingerprint_after("delete", _digest(indices)))
        changes = {"deleted": len(indices)}
        return replace(stamped, groups=groups, deletes=base.deletes + 1, changes=changes)

    def prepare(sink: Sink, start: Manifest) -> _Change:
        lists = _RowLists(sink, indices)
        without_them(start, lists.write)
        return lambda base: without_them(base, lists.written)

    return _commit(root, "delete", pinned, prepare)


def update(root: Location, pinned: Manifest, indices: Array, chunks: dict[str, Chunk]) -> Manifest:
    """Commit a version with other values, a row of each chunk for each index. The last counts."""
    if np.count_nonzero(indices[1:] <= indices[:-1]):
        # In the order of the elements, a pass over the dataset is also one over the patch.
        indices, places = np.unique(indices[::-1], return_index=True)
        places, ones = len(next(iter(chunks.values()))) - 1 - places, np.ones_like(places)
        chunks = {name: splicing.picked(chunk, places, ones) for name, chunk in chunks.items()}

    def columns_after(base: Manifest) -> dict[str, Column]:
        columns = dict(base.columns)
        for name, chunk in chunks.items():
            now = columns.get(name) if base.renames == pinned.renames else None
            wider = now and now.join(chunk.column)
            if now is None or wider is None or (wider != now and now.dtype is not None):
                raise ConflictError(
                    f"column {name!r} of {root} was dropped, renamed or given another type after "
                    f"version {pinned.version}; open it again"
                )
            columns[name] = wider
        return columns

    def with_them(base: Manifest, written: list[WrittenShard], extend: _Extend) -> Manifest:
        columns = columns_after(base)
        spec = nest.unflatten(base.spec, columns.values())
        groups = [
            _patched(group.extended([], base.columns, columns), written, columns, extend)
            for group in base.groups
        ]
        checksums = (shard.entry.checksum for shard in written)
        fingerprint = base.fingerprint_after("update", _digest(indices), *checksums)
        return replace(
            base.with_other_values(fingerprint, chunks),
            spec=spec,
            groups=groups,
            size=base.size + sum(shard.entry.size for shard in written),
            changes={"updated": len(indices), "updated_columns": list(chunks)},
        )

    def prepare(sink: Sink, start: Manifest) -> _Change:
        columns_after(start)
        sink.start(codecs_in(root, start, chunks))
        sink.add(list(chunks.values()))
        written, lists = sink.flush(), _RowLists(sink, indices)
        with_them(start, written, lists.write)
        return lambda base: with_them(base, written, lists.written)

    return _commit(root, "update", pinned, prepare)


def _patched(
    group: Group, written: list[WrittenShard], columns: dict[str, Column], extend: _Extend
) -> Group:
    """A group whose patches end with these shards. One is split if only some of its columns do."""
    if not (names := [name for name in group.sizes if name in written[0].sizes]):
        return group
    fresh = dict.fromkeys(_unpatched(group, names), 0)
    patches = [patch.without(names) for patch in group.patches]
    for patch in (*group.patches, Group(fresh, fresh)):
        if (own := patch.without(patch.sizes.keys() - names)).sizes:
            longer = own.extended(written, columns, columns)
            patches.append(replace(longer, replaced=extend(group, own.replaced)))
    count, raw_sizes = sum(shard.entry.rows for shard in written), dict(group.raw_sizes)
    for name in names:  # as if the old rows had the mean size
        raw_sizes[name] -= raw_sizes[name] * count // group.count
        raw_sizes[name] += sum(shard.raw_sizes[name] for shard in written)
    return replace(group, raw_sizes=raw_sizes, patches=tuple(one for one in patches if one.sizes))


def _unpatched(group: Group, names: Iterable[str]) -> list[str]:
    return [name for name in names if not any(name in patch.sizes for patch in group.patches)]
