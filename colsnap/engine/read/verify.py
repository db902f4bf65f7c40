"""Checks every byte of a version, and says which elements any damage touches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from colsnap.codecs.column import Column
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.group import Group, ShardEntry
from colsnap.engine.catalog.lists import Entries
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.catalog.shard import ALIGNMENT
from colsnap.engine.read import edited
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.source import Origin
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, NotFoundError

_STEP_BYTES = 1 << 22
_MAX_LISTED = 20


class Damage(NamedTuple):
    """Elements `start` to `stop` of a column cannot be read. The range is empty if all can."""

    file: str
    column: str | None  # None where the damage is not in one column
    start: int
    stop: int
    cause: str

    def __str__(self) -> str:
        column = "every column" if self.column is None else f"column {self.column!r}"
        lost = f"{column} of elements {self.start} to {self.stop - 1}"
        return f"{lost if self.stop > self.start else 'no element'}: {self.cause}"


def verify(origins: list[Origin]) -> None:
    """Raise a `CorruptError` that lists any damage in these."""
    damage = [found for origin in origins for found in find_damage(*origin)]
    if damage:
        more = f"; and {len(damage) - _MAX_LISTED} more" if len(damage) > _MAX_LISTED else ""
        error = CorruptError(f"damage in {'; in '.join(map(str, damage[:_MAX_LISTED]))}{more}")
        error.damage = damage
        raise error


def find_damage(root: Location, manifest: Manifest, names: list[str]) -> Iterator[Damage]:
    """Read the named columns from the disk afresh, whatever a reader has checked before."""
    if versions.load(root, manifest.version, whole=False).fingerprint != manifest.fingerprint:
        raise NotFoundError(f"the dataset at {root} has been replaced since it was opened")
    for group in manifest.groups:
        if columns := {n: manifest.columns[n] for n in names if n in group.sizes}:
            for patch, own in edited.by_patch(group, columns):
                yield from _damage_under_edits(root, group, patch, own)


def _damage_under_edits(
    root: Location, group: Group, patch: Group | None, columns: dict[str, Column]
) -> Iterator[Damage]:
    """The damage in columns that share their patch, by the elements that it touches."""
    lists = [group.deleted, patch.replaced] if patch else [group.deleted]
    found = [d for one in lists for d in _damage_in(root, edited.as_group(one), edited.NUMBERS)]
    lost = any(damage.stop > damage.start for damage in found)
    yield from (d._replace(column=None, start=0, stop=group.count * lost) for d in found)
    found = [*_damage_in(root, group, columns)]
    found += _damage_in(root, patch, columns, group.rows) if patch else ()
    if lost:  # without the lists, no row can be told from another
        yield from (damage._replace(start=0, stop=0) for damage in found)
    elif not group.has_edits(columns):
        yield from found
    elif found:
        remap = edited.remap_of(root, group, patch)
        for damage in found:
            for start, stop in remap.elements_at(damage.start, damage.stop) or [(0, 0)]:
                yield damage._replace(start=start, stop=stop)


def _damage_in(
    root: Location, group: Group, columns: dict[str, Column], first: int = 0
) -> Iterator[Damage]:
    """The damage in a group's own lists and shards, whose rows are numbered from `first`."""

    def among(entries: Entries, number: int, row: int) -> Iterator[Damage]:
        for fields in zip(*map(entries.shards.__getitem__, ShardEntry._fields), strict=True):
            entry, names = ShardEntry._make(fields), group.stored_names(number)
            file = versions.shard_file(root, entry.name)
            for column, start, stop, cause in _shard_damage(file, entry, columns, names):
                yield Damage(file.path, column, row + start, row + stop, cause)
            number, row = number + 1, row + entry.rows

    done = 0
    for section in group.sections:
        try:
            entries = replace(section, stored=None).entries()
        except (CorruptError, NotFoundError) as error:
            # A reader that has read the list before can still read, and so rescue, its shards.
            lost = 0 if section.stored else section.rows
            yield Damage(section.file.path, None, first, first + lost, str(error))
            entries = Entries() if lost else section.entries()
        yield from among(entries, done, first)
        done, first = done + section.shards, first + section.rows
    yield from among(group.inline, done, first)


def _shard_damage(
    file: Location, entry: ShardEntry, columns: dict[str, Column], names: dict[str, str]
) -> Iterator[tuple[str | None, int, int, str]]:
    try:
        shard = Shard(file, entry, columns, names, mapped=False)
    except (CorruptError, NotFoundError) as error:
        yield None, 0, entry.rows, str(error)
        return
    found = False
    for name in columns:
        for start, stop, cause in _merged(_segment_damage(Segment(shard, name, {}))):
            found = True
            yield name, start, stop, cause
    if not found and (fault := _fault_between_parts(shard)):
        yield None, 0, 0, fault


def _segment_damage(segment: Segment) -> Iterator[tuple[int, int, str]]:
    rows = segment.shard.rows
    size = sum(part.size for part in segment.parts.values())
    step = max(1, _STEP_BYTES * rows // max(size * (8 if segment.layout.codec else 1), rows))
    for start in range(0, rows, step):
        yield from _bisect(segment, start, min(rows, start + step))


def _bisect(segment: Segment, start: int, stop: int) -> Iterator[tuple[int, int, str]]:
    """The ranges of rows that do not read, found by trying to read them."""
    while start < stop and (cause := _fault(segment, start, stop)):
        low, high = start, stop  # the first lost row is in this range
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _fault(segment, low, middle) else (middle, high)
        cause, last, reach = _fault(segment, low, high) or cause, low, 1
        while reach:  # gallop over the rows that are lost for the same cause
            if last + reach < stop and _fault(segment, last + reach, last + reach + 1) == cause:
                last, reach = last + reach, reach * 2
            else:
                reach //= 2
        yield low, last + 1, cause
        start = last + 1


def _fault(segment: Segment, start: int, stop: int) -> str | None:
    try:
        if segment.form.parses:
            segment.batch(start, stop, copy=False)
        else:
            segment.chunk(start, stop)
    except CorruptError as error:
        return str(error)
    return None


def _merged(ranges: Iterator[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    merged: list[tuple[int, int, str]] = []
    for start, stop, cause in ranges:
        if merged and merged[-1][1] == start:
            start, _, cause = merged.pop()
        merged.append((start, stop, cause))
    return merged


def _fault_between_parts(shard: Shard) -> str | None:
    ends = (part.offset + part.size for part in shard.all_parts)
    gaps = [(end, -end % ALIGNMENT) for end in ends]
    table, *padding = shard.fetch([(shard.sums_offset, 8 * shard.blocks), *gaps])
    if xxh3_64_hexdigest(table.data) != shard.sums_checksum:
        return f"{shard.file} is damaged in its table of checksums"
    if any(gap.any() for gap in padding):
        return f"{shard.file} is damaged in the padding between its parts"
    return None
