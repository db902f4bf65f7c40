"""Lists of shards: the immutable files that spare a commit from writing every shard again.

A manifest holds a group's latest shards itself. The earlier ones are in up to three lists, each
several times as long as the next, so most commits write no list and few rewrite a long one:

    list of version 7,008         list of 9,648   list of 9,984   manifest 10,000
    [shards 0 to 7,007 .......]   [to 9,647 ..]   [to 9,983]      [to 9,999]

A list has a section for each group, so the number of files does not grow with the groups.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from xxhash import xxh3_64_hexdigest

from colsnap.engine.storage import UNIQUE_NAME, Location
from colsnap.errors import CorruptError

MAX_ROWS = 1 << 62
SHARD_NAME = f"{UNIQUE_NAME}-[0-9]{{1,12}}"
LIST_NAME = f"{UNIQUE_NAME}-{UNIQUE_NAME}"
INLINE = 48  # shards of a group, from which a commit moves them out of the manifest
MOST = 3  # lists that a version uses
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError)

_FIELDS = ("name", "rows", "size", "tail", "checksum")
_SECTION_KEYS = ("name", "version", "offset", "size", "checksum", "shards", "rows")
_CHECKSUMS = re.compile("[0-9a-f]*")
_SHARD_NAMES = re.compile(rf"(?:{SHARD_NAME}\n)*+")
_LIST_NAME = re.compile(LIST_NAME)
_PLAUSIBLE_SIZE = 1 << 24  # a section beyond this is measured before memory is set aside for it


@dataclass(frozen=True)
class Entries:
    """Consecutive shards of a group.

    Attributes:
        shards: a list for each field of `ShardEntry`.
        items: for some columns, how many items each shard has.
    """

    shards: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in _FIELDS})
    items: dict[str, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.shards["name"])

    @property
    def rows(self) -> int:
        """How many rows they hold."""
        return sum(self.shards["rows"])

    def __getitem__(self, run: slice) -> Entries:
        shards = {name: self.shards[name][run] for name in _FIELDS}
        return Entries(shards, {name: counts[run] for name, counts in self.items.items()})

    def item_counts(self, name: str, row_items: Mapping[str, int]) -> list[int]:
        """A column's items in each shard. Without a record, every row has `row_items[name]`."""
        if name in self.items:
            return self.items[name]
        each = row_items[name]
        return [rows * each for rows in self.shards["rows"]]

    @classmethod
    def join(
        cls, parts: Sequence[Entries], counted: Iterable[str], row_items: Mapping[str, int]
    ) -> Entries:
        """Entries end to end, with the items of the `counted` columns."""
        return cls(
            {name: [*chain(*(part.shards[name] for part in parts))] for name in _FIELDS},
            {n: [*chain(*(part.item_counts(n, row_items) for part in parts))] for n in counted},
        )

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Entries:
        """Checked entries from JSON. Raises one of `MALFORMED` for any that cannot be."""
        names, rows, sizes, tails, checksums = map(stored["shards"].__getitem__, _FIELDS)
        numbers = (rows, sizes, tails, *stored["items"].values())
        if {len(names)} != set(map(list.__len__, (names, checksums, *numbers))):
            raise ValueError("its lists of shards differ in length")
        if not _CHECKSUMS.fullmatch("".join(checksums)) or set(map(len, checksums)) - {16}:
            raise ValueError("a shard's checksum is not one")
        listing = "\n".join([*names, ""])
        if not _SHARD_NAMES.fullmatch(listing) or listing.count("\n") != len(names):
            raise ValueError("a shard's name is not one that colsnap gives")
        for values in numbers:
            check_counts(values)
        if 0 in rows:
            raise ValueError("a shard has no rows")
        return cls(stored["shards"], stored["items"])


def check_counts(values: Sequence[Any]) -> None:
    """Raise a `ValueError` unless these are whole numbers whose sum fits an int64."""
    if values and ({*map(type, values)} != {int} or min(values) < 0):
        raise ValueError("a count or size is not a whole number")
    if sum(values) >= MAX_ROWS:
        raise ValueError("a count or size is impossibly large")


def check_names(names: dict[str, str]) -> dict[str, str]:
    """Stored names by column. Raises one of `MALFORMED` unless that is what they are."""
    if not all(type(name) is str for name in names.values()):
        raise ValueError("a column's stored name is not a string")
    return names


def renamed(columns: Iterable[str], names: Mapping[str, str]) -> dict[str, str]:
    """The stored name of each column, from the `names` of those that have another."""
    return {column: names.get(column, column) for column in columns}


@dataclass
class Section:
    """One group's part of a list.

    Attributes:
        name: the list's.
        version: the one whose commit wrote the list.
        shards: how many of the section's entries are in use, from the first.
        rows: how many rows those hold.
        names: what it calls the columns that have been renamed since.
        stored: all its entries, once they have been fetched.
    """

    root: Location
    name: str
    version: int
    offset: int
    size: int
    checksum: str
    shards: int
    rows: int
    stored: Entries | None = field(default=None, compare=False, repr=False)
    names: dict[str, str] = field(default_factory=dict)

    @property
    def file(self) -> Location:
        """Where the list is."""
        return list_file(self.root, self.name)

    def entries(self) -> Entries:
        """The entries that are in use."""
        fetch([self])
        assert self.stored is not None
        used = self.stored if len(self.stored) == self.shards else self.stored[: self.shards]
        if (len(used), used.rows) != (self.shards, self.rows):
            raise self.damaged("it disagrees with the manifest")
        if not self.names:
            return used
        names = renamed([*used.items, *self.names], self.names).items()
        return Entries(used.shards, {n: used.items[old] for n, old in names if old in used.items})

    def first(self, shards: int) -> Section:
        """This section, with fewer of its entries in use."""
        return replace(self, shards=shards, rows=sum(self.entries().shards["rows"][:shards]))

    def damaged(self, how: str) -> CorruptError:
        """The error for a section that is not what was written."""
        hint = f"; version={self.version - 1} does not need it" if self.version > 1 else ""
        return CorruptError(f"{self.file} is damaged: {how}{hint}")

    def to_json(self) -> dict[str, Any]:
        """The section as a manifest records it."""
        keys = (*_SECTION_KEYS, "names") if self.names else _SECTION_KEYS
        return {key: getattr(self, key) for key in keys}

    @classmethod
    def from_json(cls, root: Location, stored: dict[str, Any]) -> Section:
        """The inverse of `to_json`. Raises one of `MALFORMED` for a section that cannot be."""
        self = cls(root, *map(stored.__getitem__, _SECTION_KEYS))
        self.names = check_names(stored.get("names", {}))
        if not _LIST_NAME.fullmatch(self.name):
            raise ValueError("a list's name is not one that colsnap gives")
        check_counts([self.version, self.offset, self.size, self.shards, self.rows])
        return self


def list_file(root: Location, name: str) -> Location:
    """Where the list of this name is. Like a shard's, the name starts with its writer's id."""
    return root / f"shards/{name}.list"


def fetch(sections: Iterable[Section]) -> None:
    """Read and check those that have not been, in one round of requests.

    Raises:
        NotFoundError: a list is missing, which is damage unless its version was cleaned away.
    """
    wanted = []
    for section in sections:
        if section.stored is None:
            if section.size > _PLAUSIBLE_SIZE and section.size > section.file.size():
                raise section.damaged("it is cut short")
            wanted.append((section, bytearray(section.size)))
    if wanted:
        requests = [(one.file, [(one.offset, memoryview(data))]) for one, data in wanted]
        requests[0][0].read_many(requests)
    for section, data in wanted:
        if xxh3_64_hexdigest(data) != section.checksum:
            raise section.damaged("it does not match its checksum")
        try:
            section.stored = Entries.decode(json.loads(data))
        except MALFORMED as error:
            raise section.damaged(f"it is no list of shards: {error!r:.300}") from None


def to_merge(sections: Iterable[Section], fresh: int) -> set[str]:
    """The names of the latest lists, which a new one of `fresh` entries should take in.

    With lengths that fall by the cube root of the whole, an entry is written again a few times
    that root in all: about ten times over 10,000 commits.
    """
    lengths: dict[tuple[int, str], int] = defaultdict(int)
    for section in sections:
        lengths[section.version, section.name] += section.shards
    ratio = max(2.0, ((sum(lengths.values()) + fresh) / INLINE) ** (1 / MOST))
    kept, merged = sorted(lengths), set()
    while kept and (len(kept) >= MOST or lengths[kept[-1]] <= ratio * fresh):
        fresh += lengths[last := kept.pop()]
        merged.add(last[1])
    return merged


def write(root: Location, name: str, version: int, parts: Sequence[Entries]) -> list[Section]:
    """Durably write a list with a section for each of `parts`."""
    texts = [json.dumps(vars(part), separators=(",", ":")).encode() + b"\n" for part in parts]
    file, sections, offset = list_file(root, name), [], 0
    file.write(texts)
    file.parent.sync()
    for part, text in zip(parts, texts, strict=True):
        place = (offset, len(text), xxh3_64_hexdigest(text))
        sections.append(Section(root, name, version, *place, len(part), part.rows, part))
        offset += len(text)
    return sections
