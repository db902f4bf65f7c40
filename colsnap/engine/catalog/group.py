"""A group: columns that share their shards, and the edits that lie over those.

A shard never changes. So a delete only notes the numbers of rows, and an update puts the new values
in a patch, and notes which rows they replace:

    shards    [ 0 1 2 3 ] [ 4 5 6 7 ]      deleted   [ 1 6 ]
    a patch   [ a b ] [ c ]                replaced  [ 2 5 2 ]
    elements    0 c 3 4 b 7

The numbers are kept in shards of their own, which are written, checked and cleaned as any others.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from colsnap.codecs.column import Column
from colsnap.engine.catalog import lists
from colsnap.engine.catalog.lists import Entries, Section, check_counts, check_names, renamed
from colsnap.engine.storage import Location
from colsnap.lazy import cached_property

NO_SHARDS = Entries()


class ShardEntry(NamedTuple):
    """What a manifest records of a shard file."""

    name: str
    rows: int
    size: int
    tail: int  # where the values end, and the indexes, checksums and footer begin
    checksum: str  # of the footer, which covers the rest

    @property
    def tail_span(self) -> tuple[int, int]:
        """The offset and size of all but the values."""
        return self.tail, max(0, self.size - self.tail)


class WrittenShard(NamedTuple):
    """A shard that is on disk, with what it holds of each column."""

    entry: ShardEntry
    items: dict[str, int]
    sizes: dict[str, int]
    raw_sizes: dict[str, int]


def counts_items(column: Column) -> bool:
    """Whether manifests record how many items of this column each shard has."""
    return column.stored_as == "numbers" and column.shape == (None,)


def entries_of(written: list[WrittenShard], counted: Iterable[str] = ()) -> Entries:
    """Shards as a manifest lists them, with the items of the `counted` columns."""
    return Entries(
        {name: [getattr(shard.entry, name) for shard in written] for name in ShardEntry._fields},
        {name: [shard.items[name] for shard in written] for name in counted},
    )


def _rest(by_name: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if name not in names}


class Alias(NamedTuple):
    """Consecutive shards, and what they call the columns that have been renamed since."""

    shards: int
    names: dict[str, str]


def _aliases(by_shard: Iterable[dict[str, str]]) -> tuple[Alias, ...]:
    runs = [Alias(len(list(same)), names) for names, same in groupby(by_shard)]
    return tuple(runs[:-1] if runs and not runs[-1].names else runs)


@dataclass(frozen=True)
class Group:
    """Columns that were written together, and the shards that hold them, in order.

    Attributes:
        sizes: the bytes that each column takes in all.
        raw_sizes: about what the elements would take of it without compression.
        inline: the last shards, with the items of each column that `counts_items`.
        sections: the shards before those. They are fetched when they are first needed.
        row_items: for a column that began to vary after a section was written, a row's items there.
        aliases: for the first shards, up to the last one that has an old name in it.
        deleted: shards with the numbers of the rows that are no elements.
        patches: new values, each for some of the columns. No column is in two.
        replaced: of a patch, shards with the row that each of its own replaces. The last counts.
    """

    sizes: dict[str, int]
    raw_sizes: dict[str, int]
    inline: Entries = field(default_factory=Entries)
    sections: tuple[Section, ...] = ()
    row_items: dict[str, int] = field(default_factory=dict)
    aliases: tuple[Alias, ...] = ()
    deleted: Entries = NO_SHARDS
    patches: tuple[Group, ...] = ()
    replaced: Entries = NO_SHARDS

    @property
    def rows(self) -> int:
        """The number of rows in the shards."""
        listed = sum(section.rows for section in self.sections) if self.sections else 0
        return listed + self.inline.rows

    @property
    def count(self) -> int:
        """The number of elements."""
        return self.rows - self.deleted.rows

    def has_edits(self, names: Container[str]) -> bool:
        """Whether the elements differ from the rows in any of its columns that has such a name."""
        layers = (self,) if self.deleted.rows else self.patches
        return any(name in names for layer in layers for name in layer.sizes) if layers else False

    def stored_names(self, shard: int) -> dict[str, str]:
        """What a shard calls the columns, where that is not what they are called now."""
        for run in self.aliases:
            if (shard := shard - run.shards) < 0:
                return run.names
        return {}

    def entries_after(self, sections: int) -> Entries:
        """The shards that follow so many sections."""
        if not (rest := self.sections[sections:]):
            return self.inline
        lists.fetch(rest)
        parts = [*map(Section.entries, rest), self.inline]
        try:
            joined = Entries.join(parts, self.inline.items, self.row_items)
            check_counts([max(map(sum, joined.items.values()), default=0)])
        except (KeyError, ValueError):
            raise rest[0].damaged("its counts of items are missing or impossible") from None
        return joined

    @cached_property
    def entries(self) -> Entries:
        """All the shards."""
        return self.entries_after(0)

    @property
    def shards(self) -> dict[str, list[Any]]:
        """A list for each field of `ShardEntry`, over all the shards."""
        return self.entries.shards

    def entry(self, shard: int) -> ShardEntry:
        """One shard's record."""
        shards = self.shards
        return ShardEntry._make([shards[name][shard] for name in ShardEntry._fields])

    def item_counts(self, name: str, column: Column) -> list[int]:
        """How many items of a one-dimensional column each shard has."""
        return self.entries.item_counts(name, {name: column.row_items or 0})

    def extended(
        self, written: list[WrittenShard], old: dict[str, Column], new: dict[str, Column]
    ) -> Group:
        """This group with more shards, after which its columns are `new` instead of `old`."""
        counted = [name for name in self.sizes if counts_items(new[name])]
        widened = {n: old[n].row_items or 0 for n in counted if n not in self.inline.items}
        return Group(
            {n: size + sum(s.sizes[n] for s in written) for n, size in self.sizes.items()},
            {n: size + sum(s.raw_sizes[n] for s in written) for n, size in self.raw_sizes.items()},
            Entries.join([self.inline, entries_of(written, counted)], counted, widened),
            self.sections,
            self.row_items | widened if self.sections else {},
            self.aliases,
            self.deleted,
            tuple(patch.extended([], old, new) for patch in self.patches),
            self.replaced,
        )

    def without(self, names: Container[str]) -> Group:
        """This group less some columns."""
        return replace(
            self,
            sizes=_rest(self.sizes, names),
            raw_sizes=_rest(self.raw_sizes, names),
            inline=Entries(self.inline.shards, _rest(self.inline.items, names)),
            row_items=_rest(self.row_items, names),
            aliases=tuple(Alias(run.shards, _rest(run.names, names)) for run in self.aliases),
            patches=tuple(rest for patch in self.patches if (rest := patch.without(names)).sizes),
        )

    def with_names(self, new: Mapping[str, str]) -> Group:
        """This group with new names for some columns. Its shards and lists keep the old ones."""
        if new.keys().isdisjoint(self.sizes):
            return self

        def keyed(by_name: dict[str, Any]) -> dict[str, Any]:
            return {new.get(name, name): value for name, value in by_name.items()}

        def stored(known: dict[str, str]) -> dict[str, str]:
            return {n: old for n, old in keyed(renamed(self.sizes, known)).items() if n != old}

        shards = len(self.inline) + sum(section.shards for section in self.sections)
        runs = [*self.aliases, Alias(shards - sum(run.shards for run in self.aliases), {})]
        return replace(
            self,
            sizes=keyed(self.sizes),
            raw_sizes=keyed(self.raw_sizes),
            inline=Entries(self.inline.shards, keyed(self.inline.items)),
            sections=tuple(replace(one, names=stored(one.names)) for one in self.sections),
            row_items=keyed(self.row_items),
            aliases=tuple(Alias(run.shards, stored(run.names)) for run in runs if run.shards),
            patches=tuple(patch.with_names(new) for patch in self.patches),
        )

    def spliced(self, merges: list[Merge]) -> Group:
        """This group with other shards for some runs of its own, which come in order.

        The runs must take in every edited row, so that no edit remains. What the lists hold
        before the first run stays in them.
        """
        kept, done = [], 0
        for section in self.sections:
            if used := min(section.shards, merges[0].run.start - done):
                kept.append(section.first(used))
                done += used
        parts: list[Entries] = []
        sizes, names = self.sizes, [*map(self.stored_names, range(done))]
        for run, written, freed in merges:
            parts += self.entries[done : run.start], entries_of(written, self.inline.items)
            names += [*map(self.stored_names, range(done, run.start)), *({} for _ in written)]
            sizes = {n: sizes[n] - freed[n] + sum(s.sizes[n] for s in written) for n in sizes}
            done = run.stop
        inline = Entries.join([*parts, self.entries[done:]], self.inline.items, {})
        names += map(self.stored_names, range(done, len(self.entries)))
        return Group(sizes, self.raw_sizes, inline, tuple(kept), self.row_items, _aliases(names))

    def to_json(self) -> dict[str, Any]:
        """The group as a manifest records it."""
        stored = {"sizes": self.sizes, "raw_sizes": self.raw_sizes, **vars(self.inline)}
        if self.sections:
            stored |= {"lists": [*map(Section.to_json, self.sections)], "row_items": self.row_items}
        edits = {
            "aliases": [run._asdict() for run in self.aliases],
            "deleted": self.deleted and self.deleted.shards,
            "patches": [*map(Group.to_json, self.patches)],
            "replaced": self.replaced and self.replaced.shards,
        }
        return stored | {key: value for key, value in edits.items() if value}

    @classmethod
    def from_json(cls, root: Location, stored: dict[str, Any]) -> Group:
        """The inverse of `to_json`. Raises one of `MALFORMED` for a group that cannot be."""
        sizes, raw_sizes = stored["sizes"], stored["raw_sizes"]
        check_counts([*sizes.values()])
        check_counts([*map(raw_sizes.__getitem__, sizes)])
        more: dict[str, Any] = {}
        if "lists" in stored:
            check_counts([*stored["row_items"].values()])
            sections = tuple(Section.from_json(root, section) for section in stored["lists"])
            more.update(sections=sections, row_items=stored["row_items"])
        if "aliases" in stored:
            check_counts([run["shards"] for run in stored["aliases"]])
            runs = (Alias(run["shards"], check_names(run["names"])) for run in stored["aliases"])
            more["aliases"] = tuple(runs)
        for key in ("deleted", "replaced"):
            if key in stored:
                more[key] = Entries.decode({"shards": stored[key], "items": {}})
        if "patches" in stored:
            more["patches"] = patches = tuple(cls.from_json(root, one) for one in stored["patches"])
            names = [name for patch in patches for name in patch.sizes]
            if len(names) != len(sizes.keys() & names) or any(
                patch.deleted or patch.patches or patch.rows != patch.replaced.rows
                for patch in patches
            ):
                raise ValueError("a patch does not fit its group")
        return cls(sizes, raw_sizes, Entries.decode(stored), **more)


class Merge(NamedTuple):
    """Shards that take the place of a run of others, whose columns took `freed` bytes."""

    run: range
    written: list[WrittenShard]
    freed: dict[str, int]
