"""The manifest: one version of a dataset, as one JSON file."""

from __future__ import annotations

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from colsnap.codecs import features, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import Column, known_fields
from colsnap.engine.storage import UNIQUE_NAME
from colsnap.errors import CorruptError, FormatError
from colsnap.lazy import cached_property

FORMAT = 1
MAX_ROWS = 1 << 62
SHARD_NUMBER = "[0-9]{1,12}"
SHARD_NAME = f"{UNIQUE_NAME}-{SHARD_NUMBER}"

_HEAD = len(b'{"checksum":"0123456789abcdef",')
_CHECKSUMS = re.compile("[0-9a-f]*")
_SHARD_NAMES = re.compile(rf"(?:{SHARD_NAME}\n)*+")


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


@dataclass(frozen=True)
class Group:
    """Columns that were written together, and the shards that hold them, in order.

    Attributes:
        sizes: the bytes that each column takes in all.
        raw_sizes: about what it would take without compression.
        shards: a list for each field of `ShardEntry`.
        items: for each column that `counts_items`, how many each shard has.
    """

    sizes: dict[str, int]
    raw_sizes: dict[str, int]
    shards: dict[str, list[Any]] = field(
        default_factory=lambda: {name: [] for name in ShardEntry._fields}
    )
    items: dict[str, list[int]] = field(default_factory=dict)

    def entry(self, shard: int) -> ShardEntry:
        """One shard's record."""
        return ShardEntry._make([self.shards[name][shard] for name in ShardEntry._fields])

    def item_counts(self, name: str, column: Column) -> list[int]:
        """How many items of a one-dimensional column each shard has."""
        if name in self.items:
            return self.items[name]
        return [rows * (column.row_items or 0) for rows in self.shards["rows"]]

    def extended(
        self, written: list[WrittenShard], old: dict[str, Column], new: dict[str, Column]
    ) -> Group:
        """This group with more shards, after which its columns are `new` instead of `old`."""
        return Group(
            {n: size + sum(s.sizes[n] for s in written) for n, size in self.sizes.items()},
            {n: size + sum(s.raw_sizes[n] for s in written) for n, size in self.raw_sizes.items()},
            {
                name: self.shards[name] + [getattr(shard.entry, name) for shard in written]
                for name in ShardEntry._fields
            },
            {
                name: self.item_counts(name, old[name]) + [shard.items[name] for shard in written]
                for name in self.sizes
                if counts_items(new[name])
            },
        )

    def without(self, names: Container[str]) -> Group:
        """This group less some columns."""

        def rest(by_name: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_name.items() if name not in names}

        return Group(rest(self.sizes), rest(self.raw_sizes), self.shards, rest(self.items))

    def spliced(self, run: range, written: list[WrittenShard], freed: dict[str, int]) -> Group:
        """This group with other shards for the rows of a run, whose own took `freed` bytes."""

        def splice(values: list[Any], new: list[Any]) -> list[Any]:
            return values[: run.start] + new + values[run.stop :]

        return Group(
            {
                n: size - freed[n] + sum(s.sizes[n] for s in written)
                for n, size in self.sizes.items()
            },
            self.raw_sizes,
            {
                f: splice(self.shards[f], [getattr(s.entry, f) for s in written])
                for f in ShardEntry._fields
            },
            {n: splice(old, [s.items[n] for s in written]) for n, old in self.items.items()},
        )


@dataclass(frozen=True)
class Manifest:
    """One version of a dataset.

    Attributes:
        fingerprint: the same wherever the same rows were written in the same way.
        lineage: changes only when the dataset is replaced, so row `i` stays row `i` within one.
        condemned: writers whose unpublished shards a clean may be deleting.
    """

    spec: Spec
    groups: list[Group]
    metadata: dict[str, Any]
    fingerprint: str
    lineage: str
    version: int = 0
    operation: str = ""
    time: float = 0.0
    condemned: list[str] = field(default_factory=list)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The spec's columns by name."""
        return nest.flatten(self.spec)

    @property
    def count(self) -> int:
        """The number of elements."""
        return sum(self.groups[0].shards["rows"])

    @property
    def shard_names(self) -> set[str]:
        """Every shard that this version needs."""
        return {name for group in self.groups for name in group.shards["name"]}

    @property
    def size(self) -> int:
        """The bytes in this version's shards."""
        shards = [group.shards for group in self.groups]
        return sum(
            {n: s for one in shards for n, s in zip(one["name"], one["size"], strict=True)}.values()
        )

    @classmethod
    def empty(cls, spec: Spec, lineage: str) -> Manifest:
        """A dataset with no elements."""
        sizes = dict.fromkeys(nest.flatten(spec), 0)
        return cls(spec, [Group(sizes, sizes)], {}, "", lineage)

    def appended(self, written: list[WrittenShard], spec: Spec) -> Manifest:
        """This dataset with more shards, and a spec that is as wide as they need."""
        columns = nest.flatten(spec)
        return replace(
            self,
            spec=spec,
            groups=[group.extended(written, self.columns, columns) for group in self.groups],
            fingerprint=self.fingerprint_with(written, spec),
        )

    def fingerprint_with(self, written: list[WrittenShard], spec: Spec) -> str:
        """The fingerprint once these shards are added."""
        checksums = "".join(shard.entry.checksum for shard in written)
        return xxh3_128_hexdigest(f"{self.fingerprint}{nest.to_json(spec)}{checksums}".encode())

    def encode(self) -> bytes:
        """The manifest's file."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        stored.update(spec=nest.to_json(self.spec), groups=[vars(group) for group in self.groups])
        return seal(stored)

    @classmethod
    def decode(cls, stored: dict[str, Any], source: object) -> Manifest:
        """A manifest from what `unseal` gave."""
        try:
            groups = [Group(**known_fields(Group, group)) for group in stored["groups"]]
            decoded = {"spec": nest.from_json(stored["spec"]), "groups": groups}
            decoded["spec"] = features.with_noted_classes(decoded["spec"], stored["metadata"])
            manifest = cls(**{**known_fields(cls, stored), **decoded})
            manifest._check()
        except FormatError as error:
            raise FormatError(f"{source} needs a newer colsnap or ml_dtypes: {error}") from None
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as e:
            raise CorruptError(f"{source} is not a valid manifest: {e!r:.300}") from None
        return manifest

    def _check(self) -> None:
        if not self.columns or sorted(
            name for group in self.groups for name in group.sizes
        ) != sorted(self.columns):
            raise ValueError("its groups do not hold each column once")
        for group in self.groups:
            names, rows, sizes, tails, checksums = map(group.shards.__getitem__, ShardEntry._fields)
            numbers = (rows, sizes, tails, *group.items.values())
            if {len(names)} != set(map(len, (checksums, *numbers))):
                raise ValueError("its lists of shards differ in length")
            if not _CHECKSUMS.fullmatch("".join(checksums)) or set(map(len, checksums)) - {16}:
                raise ValueError("a shard's checksum is not one")
            listing = "\n".join([*names, ""])
            if not _SHARD_NAMES.fullmatch(listing) or listing.count("\n") != len(names):
                raise ValueError("a shard's name is not one that colsnap gives")
            for values in (
                *numbers,
                [*group.sizes.values()],
                [group.raw_sizes[n] for n in group.sizes],
            ):
                if set(map(type, values)) - {int} or min(values, default=0) < 0:
                    raise ValueError("a count or size is not a whole number")
                if sum(values) >= MAX_ROWS:
                    raise ValueError("a count or size is impossibly large")
            if sum(rows) != self.count or 0 in rows:
                raise ValueError("its groups disagree on the number of elements")
            if set(group.items) != {n for n in group.sizes if counts_items(self.columns[n])}:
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
        stored: dict[str, Any] = json.loads(data)
        version = stored.pop("format")
        del stored["checksum"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CorruptError(f"{source} is damaged or cut short: it is not a manifest") from None
    if isinstance(version, int) and version > FORMAT:
        raise FormatError(
            f"{source} has format version {version}, and this colsnap reads up to {FORMAT}: "
            f"upgrade colsnap{'' if intact else ', or restore the file if it is damaged'}"
        )
    if not intact or version != FORMAT:
        raise CorruptError(f"{source} is damaged: its checksum does not match")
    return stored
