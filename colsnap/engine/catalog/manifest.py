"""The manifest: one version of a dataset, as one JSON file."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from colsnap.codecs import features, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import Column, known_fields
from colsnap.engine.catalog import lists
from colsnap.engine.catalog.lists import MALFORMED, Entries, Section, check_counts
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError
from colsnap.index.identity import GAINED
from colsnap.lazy import cached_property

FORMAT = 2

_HEAD = len(b'{"checksum":"0123456789abcdef",')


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


def _entries(written: list[WrittenShard], counted: Iterable[str]) -> Entries:
    return Entries(
        {name: [getattr(shard.entry, name) for shard in written] for name in ShardEntry._fields},
        {name: [shard.items[name] for shard in written] for name in counted},
    )


@dataclass(frozen=True)
class Group:
    """Columns that were written together, and the shards that hold them, in order.

    Attributes:
        sizes: the bytes that each column takes in all.
        raw_sizes: about what it would take without compression.
        inline: the last shards, with the items of each column that `counts_items`.
        sections: the shards before those. They are fetched when they are first needed.
        row_items: for a column that began to vary after a section was written, a row's items there.
    """

    sizes: dict[str, int]
    raw_sizes: dict[str, int]
    inline: Entries = field(default_factory=Entries)
    sections: tuple[Section, ...] = ()
    row_items: dict[str, int] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of elements."""
        listed = sum(section.rows for section in self.sections) if self.sections else 0
        return listed + sum(self.inline.shards["rows"])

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
            Entries.join([self.inline, _entries(written, counted)], counted, widened),
            self.sections,
            self.row_items | widened if self.sections else {},
        )

    def without(self, names: Container[str]) -> Group:
        """This group less some columns."""

        def rest(by_name: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_name.items() if name not in names}

        inline = Entries(self.inline.shards, rest(self.inline.items))
        sizes, raw_sizes = rest(self.sizes), rest(self.raw_sizes)
        return Group(sizes, raw_sizes, inline, self.sections, rest(self.row_items))

    def spliced(self, merges: list[Merge]) -> Group:
        """This group with other shards for some runs of its own, which come in order.

        What the lists hold before the first run stays in them.
        """
        kept, done = [], 0
        for section in self.sections:
            if used := min(section.shards, merges[0].run.start - done):
                kept.append(section.first(used))
                done += used
        parts: list[Entries] = []
        sizes = self.sizes
        for run, written, freed in merges:
            parts += self.entries[done : run.start], _entries(written, self.inline.items)
            sizes = {n: sizes[n] - freed[n] + sum(s.sizes[n] for s in written) for n in sizes}
            done = run.stop
        inline = Entries.join([*parts, self.entries[done:]], self.inline.items, {})
        return replace(self, sizes=sizes, inline=inline, sections=tuple(kept))

    def to_json(self) -> dict[str, Any]:
        """The group as a manifest records it."""
        stored = {"sizes": self.sizes, "raw_sizes": self.raw_sizes, **vars(self.inline)}
        if self.sections:
            stored |= {"lists": [*map(Section.to_json, self.sections)], "row_items": self.row_items}
        return stored

    @classmethod
    def from_json(cls, root: Location, stored: dict[str, Any]) -> Group:
        """The inverse of `to_json`. Raises one of `MALFORMED` for a group that cannot be."""
        sizes, raw_sizes = stored["sizes"], stored["raw_sizes"]
        check_counts([*sizes.values()])
        check_counts([*map(raw_sizes.__getitem__, sizes)])
        if "lists" not in stored:
            return cls(sizes, raw_sizes, Entries.decode(stored))
        check_counts([*stored["row_items"].values()])
        sections = tuple(Section.from_json(root, section) for section in stored["lists"])
        return cls(sizes, raw_sizes, Entries.decode(stored), sections, stored["row_items"])


class Merge(NamedTuple):
    """Shards that take the place of a run of others, whose columns took `freed` bytes."""

    run: range
    written: list[WrittenShard]
    freed: dict[str, int]


def _size(groups: list[Group]) -> int:
    """The bytes in these groups' shards, of which some may be in several."""
    sizes: dict[str, int] = {}
    for group in groups:
        sizes.update(zip(group.shards["name"], group.shards["size"], strict=True))
    return sum(sizes.values())


@dataclass(frozen=True)
class Manifest:
    """One version of a dataset.

    Attributes:
        fingerprint: the same wherever the same rows were written in the same way.
        lineage: changes only when the dataset is replaced, so row `i` stays row `i` within one.
        size: the bytes in this version's shards.
        condemned: writers whose unpublished shards a clean may be deleting.
        elements: the fingerprint of the version that settled which elements there are, if only
            columns have been written since.
        changed: a stamp for each column that has been added, changed or dropped since then.
    """

    spec: Spec
    groups: list[Group]
    metadata: dict[str, Any]
    fingerprint: str
    lineage: str
    size: int = 0
    version: int = 0
    operation: str = ""
    time: float = 0.0
    condemned: list[str] = field(default_factory=list)
    elements: str = ""
    changed: dict[str, str] = field(default_factory=dict)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The spec's columns by name."""
        return nest.flatten(self.spec)

    @cached_property
    def count(self) -> int:
        """The number of elements."""
        return self.groups[0].count

    @property
    def shard_names(self) -> set[str]:
        """Every shard that this version needs."""
        return {name for group in self.groups for name in group.shards["name"]}

    def latest_shard_names(self, since: int) -> set[str]:
        """The shards that came after a version, and perhaps more. It reads no older list."""
        parts = (
            group.entries_after(sum(section.version <= since for section in group.sections))
            for group in self.groups
        )
        return {name for part in parts for name in part.shards["name"]}

    @property
    def sections(self) -> list[Section]:
        """All that this version needs of lists."""
        return [section for group in self.groups for section in group.sections]

    @classmethod
    def empty(cls, spec: Spec, lineage: str) -> Manifest:
        """A dataset with no elements."""
        sizes = dict.fromkeys(nest.flatten(spec), 0)
        return cls(spec, [Group(sizes, sizes)], {}, "", lineage)

    def appended(self, written: list[WrittenShard], spec: Spec) -> Manifest:
        """This dataset with more shards, and a spec that is as wide as they need."""
        columns = nest.flatten(spec)
        return replace(
            self.with_other_elements(self.fingerprint_with(written, spec)),
            spec=spec,
            groups=[group.extended(written, self.columns, columns) for group in self.groups],
            size=self.size + sum(shard.entry.size for shard in written),
        )

    def with_other_elements(self, fingerprint: str) -> Manifest:
        """Stamped for a commit that adds, removes or moves elements. No saved state fits it."""
        return replace(self, fingerprint=fingerprint, elements="", changed={})

    def with_other_values(self, fingerprint: str, names: Iterable[str]) -> Manifest:
        """Stamped for a commit that adds, changes or drops the columns of these names.

        A saved state still fits it, unless the run reads one that was there before.
        """
        changed = dict(self.changed)
        for name in names:
            old = changed.get(name, "" if name in self.columns else GAINED)
            changed[name] = GAINED * old.startswith(GAINED) + fingerprint[:16]
        elements = self.elements or self.fingerprint
        return replace(self, fingerprint=fingerprint, elements=elements, changed=changed)

    def regrouped(self, groups: list[Group]) -> Manifest:
        """This dataset with other groups."""
        return replace(self, groups=groups, size=_size(groups))

    @property
    def is_long(self) -> bool:
        """Whether it holds so many shards itself that they should go into a list."""
        return any(len(group.inline) >= lists.INLINE for group in self.groups)

    def shortened(self, root: Location, name: str) -> Manifest:
        """Write a list of this name with the inline shards, and point to it instead."""
        merged = lists.to_merge(self.sections, sum(len(group.inline) for group in self.groups))
        lists.fetch(section for section in self.sections if section.name in merged)
        kept = [[one for one in g.sections if one.name not in merged] for g in self.groups]
        parts = [g.entries_after(len(own)) for g, own in zip(self.groups, kept, strict=True)]
        written = lists.write(root, name, self.version, parts)
        groups = [
            replace(group, inline=group.inline[:0], sections=(*own, new) if new.shards else (*own,))
            for group, own, new in zip(self.groups, kept, written, strict=True)
        ]
        return replace(self, groups=groups)

    def fingerprint_with(self, written: list[WrittenShard], spec: Spec) -> str:
        """The fingerprint once these shards are added."""
        checksums = "".join(shard.entry.checksum for shard in written)
        return xxh3_128_hexdigest(f"{self.fingerprint}{nest.to_json(spec)}{checksums}".encode())

    def encode(self) -> bytes:
        """The manifest's file."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        stored.update(spec=nest.to_json(self.spec), groups=[*map(Group.to_json, self.groups)])
        return seal(stored)

    @classmethod
    def decode(cls, stored: dict[str, Any], root: Location, source: object) -> Manifest:
        """A manifest of the dataset at `root`, from what `unseal` gave. It reads no list."""
        try:
            groups = [Group.from_json(root, group) for group in stored["groups"]]
            decoded = {"spec": nest.from_json(stored["spec"]), "groups": groups}
            if "size" not in stored:  # format 1
                decoded["size"] = _size(groups)
                decoded["spec"] = features.with_noted_classes(decoded["spec"], stored["metadata"])
            manifest = cls(**{**known_fields(cls, stored), **decoded})
            manifest._check()
        except FormatError as error:
            raise FormatError(f"{source} needs a newer colsnap or ml_dtypes: {error}") from None
        except MALFORMED as error:
            raise CorruptError(f"{source} is not a valid manifest: {error!r:.300}") from None
        return manifest

    def _check(self) -> None:
        if not self.columns or sorted(
            name for group in self.groups for name in group.sizes
        ) != sorted(self.columns):
            raise ValueError("its groups do not hold each column once")
        check_counts([count := self.count, self.size])
        if not all(type(stamp) is str for stamp in (self.elements, *self.changed.values())):
            raise ValueError("its stamps are not strings")
        for group in self.groups:
            if group.count != count:
                raise ValueError("its groups disagree on the number of elements")
            if set(group.inline.items) != {n for n in group.sizes if counts_items(self.columns[n])}:
                raise ValueError("it lacks a column's item counts")


def seal(stored: dict[str, Any]) -> bytes:
    """JSON that begins with the checksum of the rest, and the format version."""
    rest = json.dumps({"format": FORMAT, **stored}, separators=(",", ":")).encode()[1:]
    return _head(rest) + rest


def _head(rest: bytes) -> bytes:
    return b'{"checksum":"%s",' % xxh3_64_hexdigest(rest).encode()


def unseal(data: bytes, source: object) -> dict[str, Any]:
    """The inverse of `seal`."""
    intact = data[:_HEAD] == _head(data[_HEAD:])
    try:
        stored: dict[str, Any] = json.loads(data.decode())
        version = stored.pop("format")
        del stored["checksum"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CorruptError(f"{source} is damaged or cut short: it is not a manifest") from None
    if isinstance(version, int) and version > FORMAT:
        raise FormatError(
            f"{source} has format version {version}, and this colsnap reads up to {FORMAT}: "
            f"upgrade colsnap{'' if intact else ', or restore the file if it is damaged'}"
        )
    if not intact or version not in range(1, FORMAT + 1):
        raise CorruptError(f"{source} is damaged: its checksum does not match")
    return stored
