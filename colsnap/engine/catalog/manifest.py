"""The manifest: one version of a dataset, as one JSON file."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from colsnap.codecs import features, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import Column, known_fields
from colsnap.engine.catalog import lists
from colsnap.engine.catalog.group import Group, WrittenShard, counts_items
from colsnap.engine.catalog.lists import MALFORMED, Entries, Section, check_counts
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError
from colsnap.index.identity import GAINED
from colsnap.lazy import cached_property

FORMAT = 3
_UNEDITED = 2  # the format of every file that needs no more, so that earlier releases read it

_HEAD = len(b'{"checksum":"0123456789abcdef",')


def size_of(shards: Iterable[Entries]) -> int:
    """The bytes in these shards, of which some may be there several times."""
    sizes: dict[str, int] = {}
    for part in shards:
        sizes.update(zip(part.shards["name"], part.shards["size"], strict=True))
    return sum(sizes.values())


def _all_shards(groups: list[Group]) -> list[Entries]:
    layers = [layer for group in groups for layer in (group, *group.patches)]
    return [part for layer in layers for part in (layer.entries, layer.deleted, layer.replaced)]


@dataclass(frozen=True)
class Manifest:
    """One version of a dataset.

    Attributes:
        fingerprint: the same wherever the same rows were written in the same way.
        lineage: changes only when the dataset is replaced, and not by an append or an edit.
        size: the bytes in this version's shards.
        condemned: writers whose unpublished shards a clean may be deleting.
        elements: the fingerprint of the version that settled which elements there are, if only
            columns have been written since.
        changed: a stamp for each column that has been added, changed or dropped since then.
        changes: what this version's commit did, for people.
        deletes: how many commits of the lineage have deleted elements, and so moved others.
        renames: how many have given a column another name.
        losses: how many have deleted, replaced or dropped values.
        erased: how many of those a compaction has left no trace of, in this version's shards.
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
    changes: dict[str, Any] = field(default_factory=dict)
    deletes: int = 0
    renames: int = 0
    losses: int = 0
    erased: int = 0

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The spec's columns by name."""
        return nest.flatten(self.spec)

    @cached_property
    def count(self) -> int:
        """The number of elements."""
        return self.groups[0].count

    @cached_property
    def layers(self) -> list[Group]:
        """The groups, and their patches."""
        return [layer for group in self.groups for layer in (group, *group.patches)]

    @property
    def row_lists(self) -> list[Entries]:
        """The shards that hold the numbers of deleted and replaced rows."""
        return [part for one in self.layers for part in (one.deleted, one.replaced) if part]

    @property
    def shard_names(self) -> set[str]:
        """Every shard that this version needs."""
        return {name for part in _all_shards(self.groups) for name in part.shards["name"]}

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
        return [section for layer in self.layers for section in layer.sections]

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
            changes={"added": sum(shard.entry.rows for shard in written)},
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
        return replace(self, groups=groups, size=size_of(_all_shards(groups)))

    @property
    def is_long(self) -> bool:
        """Whether it holds so many shards itself that they should go into a list."""
        return any(len(layer.inline) >= lists.INLINE for layer in self.layers)

    def shortened(self, root: Location, name: str) -> Manifest:
        """Write a list of this name with the inline shards, and point to it instead."""
        layers = self.layers
        merged = lists.to_merge(self.sections, sum(len(layer.inline) for layer in layers))
        lists.fetch(section for section in self.sections if section.name in merged)
        kept = [[one for one in layer.sections if one.name not in merged] for layer in layers]
        parts = [layer.entries_after(len(own)) for layer, own in zip(layers, kept, strict=True)]
        written = lists.write(root, name, self.version, parts)
        short = (
            replace(layer, inline=layer.inline[:0], sections=(*own, new) if new.shards else (*own,))
            for layer, own, new in zip(layers, kept, written, strict=True)
        )
        groups = [
            replace(next(short), patches=tuple(next(short) for _ in group.patches))
            for group in self.groups
        ]
        return replace(self, groups=groups)

    def fingerprint_with(self, written: list[WrittenShard], spec: Spec) -> str:
        """The fingerprint once these shards are added."""
        checksums = "".join(shard.entry.checksum for shard in written)
        return xxh3_128_hexdigest(f"{self.fingerprint}{nest.to_json(spec)}{checksums}".encode())

    def fingerprint_after(self, *facts: object) -> str:
        """The fingerprint after a change that these plain values describe in full."""
        return xxh3_128_hexdigest(repr((self.fingerprint, facts)).encode())

    def encode(self) -> bytes:
        """The manifest's file."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        stored.update(spec=nest.to_json(self.spec), groups=[*map(Group.to_json, self.groups)])
        # A reader of format 2 would give deleted rows and old values. Its writer would drop the
        # counts that pin indices and names, so those keep the format even after a compaction.
        is_edited = self.deletes or self.renames or any(group.patches for group in self.groups)
        return seal(stored, FORMAT if is_edited else _UNEDITED)

    @classmethod
    def decode(cls, stored: dict[str, Any], root: Location, source: object) -> Manifest:
        """A manifest of the dataset at `root`, from what `unseal` gave. It reads no list."""
        try:
            groups = [Group.from_json(root, group) for group in stored["groups"]]
            decoded = {"spec": nest.from_json(stored["spec"]), "groups": groups}
            if "size" not in stored:  # format 1
                decoded["size"] = size_of(_all_shards(groups))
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
        count = self.count
        check_counts([count, self.size, self.deletes, self.renames, self.losses, self.erased])
        if type(self.changes) is not dict:
            raise ValueError("its changes are not an object")
        if not all(type(stamp) is str for stamp in (self.elements, *self.changed.values())):
            raise ValueError("its stamps are not strings")
        for group in self.groups[1:]:
            if group.count != count:
                raise ValueError("its groups disagree on the number of elements")
        for layer in self.layers:
            if set(layer.inline.items) != {n for n in layer.sizes if counts_items(self.columns[n])}:
                raise ValueError("it lacks a column's item counts")


def seal(stored: dict[str, Any], format: int = _UNEDITED) -> bytes:
    """JSON that begins with the checksum of the rest, and the format version."""
    rest = json.dumps({"format": format, **stored}, separators=(",", ":")).encode()[1:]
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
