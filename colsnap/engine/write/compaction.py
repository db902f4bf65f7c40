"""Writes shards anew: runs of small ones, and any that may hold a value which is gone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs import compression
from colsnap.codecs.forms.layout import Layout
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.group import Group, Merge, WrittenShard
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read import edited
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.shards import GroupShards
from colsnap.engine.storage import Location
from colsnap.engine.write.intake import Compression
from colsnap.engine.write.receipts import Receipt, Recipe
from colsnap.engine.write.sink import Sink
from colsnap.errors import ConflictError
from colsnap.index.runs import Runs

_Codecs: TypeAlias = dict[str, compression.Setting | None]


class _Footer(NamedTuple):
    """What a compaction needs to know of a shard.

    Attributes:
        width: how many columns the file holds.
        sizes: the bytes of each of the group's.
        trained: those that are compressed with a dictionary.
    """

    name: str
    width: int
    sizes: dict[str, int]
    trained: set[str]


class _Survey:
    """The shards of one group, and where its edits lie in them."""

    def __init__(self, root: Location, manifest: Manifest, group: Group) -> None:
        self.group, self.runs = group, Runs(group.shards["rows"])
        self.deleted = np.sort(edited.read_numbers(root, group.deleted, group.rows))
        replaced = (edited.read_numbers(root, one.replaced, group.rows) for one in group.patches)
        self._edits = np.concatenate([self.deleted, *replaced])
        shards = GroupShards(root, group, {n: manifest.columns[n] for n in group.sizes}, mmap=False)
        self.footers: list[_Footer] = []
        self.codecs: list[_Codecs] = []
        for number, name in enumerate(group.shards["name"]):
            shard = shards.open(number).shard
            sizes = {n: sum(part.size for part in own.values()) for n, own in shard.parts.items()}
            trained = {p.column for p in shard.all_parts if p.role == "dictionary" and p.size}
            self.footers.append(_Footer(name, shard.width, sizes, trained))
            self.codecs.append(_codecs_of(shard.layouts))

    def edited_shards(self) -> Iterator[str]:
        """Those with a deleted or replaced row, or with a dictionary that may have pieces of one.

        A dictionary serves all the shards of its writer, and outlives the one it was trained on.
        """
        group, footers = self.group, self.footers
        columns = group.sizes if group.deleted else {n for p in group.patches for n in p.sizes}
        yield from (one.name for one in footers if not one.trained.isdisjoint(columns))
        numbers = np.flatnonzero(np.bincount(self.runs.ends.searchsorted(self._edits, "right")))
        yield from (footers[number].name for number in numbers.tolist())

    def runs_to_write(self, stale: Container[str], shard_size: int) -> list[tuple[range, bool]]:
        """Each stretch of shards that are stale or under half full, and whether any is stale."""
        group, found, first = self.group, [], 0
        ratio = max(1.0, sum(group.raw_sizes.values()) / max(1, sum(group.sizes.values())))
        must = [name in stale for name in group.shards["name"]]
        small = [size * ratio < shard_size / 2 for size in group.shards["size"]]
        for is_wanted, members in groupby(map(max, must, small)):
            run = range(first, first := first + len(list(members)))
            if is_wanted and ((is_stale := any(must[run.start : run.stop])) or len(run) > 1):
                found.append((run, is_stale))
        return found

    def elements(self, run: range) -> list[int]:
        """Where the elements of some shards start and stop."""
        rows: Array = np.array([self.runs.starts[run.start], self.runs.ends[run.stop - 1]])
        return list((rows - self.deleted.searchsorted(rows)).tolist())


def compact(root: Location, shard_size: int, codecs: Compression) -> Manifest:
    """Commit a version with the same elements in fewer shards, and with no edits, if need be."""
    start, parsed = versions.load(root), compression.parse_all(codecs)
    chosen = compression.by_column(parsed, start.spec)
    merges: dict[int, list[Merge]] = {}
    with closing(Sink(root, shard_size)) as sink:
        surveys = [_Survey(root, start, group) for group in start.groups]
        stale = _stale_shards(surveys)
        for place, survey in enumerate(surveys):
            if not (runs := survey.runs_to_write(stale, sink.shard_size)):
                continue
            reader = Reader(root, start, list(survey.group.sizes), mmap=False)
            seen = (survey.codecs[n] for n in (0, *(n for run, _ in runs for n in run)))
            settings = _usual(seen) if parsed is None else chosen
            sink.start({name: settings.get(name) for name in reader.stored_names})
            for run, is_stale in runs:
                mark, freed = sink.mark(), Counter(dict.fromkeys(survey.group.sizes, 0))
                _copy(reader, *survey.elements(run), sink=sink)
                if len(written := sink.flush()[mark.shards :]) < len(run) or is_stale:
                    for number in run:
                        freed.update(survey.footers[number].sizes)
                    merges.setdefault(place, []).append(Merge(run, written, freed))
                else:  # they were full, and only looked small for being so well compressed
                    sink.rewind(mark)

        def change(base: Manifest | None, _: list[WrittenShard]) -> Manifest:
            if base is None or not _only_appended(start, base):
                raise ConflictError(f"{root} was changed while it was being compacted")
            groups = [g.spliced(merges[n]) if n in merges else g for n, g in enumerate(base.groups)]
            return replace(base.regrouped(groups), erased=start.losses)

        return sink.commit("compact", change) if merges else start


def _stale_shards(surveys: list[_Survey]) -> set[str]:
    """The shards that must go from every group, since groups may share a file."""
    stale = {name for survey in surveys for name in survey.edited_shards()}
    footers = [footer for survey in surveys for footer in survey.footers]
    used = Counter[str]()
    for footer in footers:
        used[footer.name] += len(footer.sizes)
    return stale | {footer.name for footer in footers if used[footer.name] < footer.width}


def merged(recipe: Recipe, whole: Receipt) -> Receipt:
    """The shards of a parallel write as one, if together they would not even half fill it."""
    size = sum(sum(shard.raw_sizes.values()) for shard in whole.shards)
    if whole.spec is None or len(whole.shards) < 2 or size >= recipe.shard_size / 2:
        return whole
    manifest = Manifest.empty(whole.spec, "").appended(whole.shards, whole.spec)
    with closing(Sink(recipe.root, recipe.shard_size)) as sink:
        sink.start(compression.by_column(compression.parse_all(recipe.compression), whole.spec))
        _copy(Reader(recipe.root, manifest, mmap=False), 0, manifest.count, sink=sink)
        written = sink.flush()
        sink.release()
    return replace(whole, shards=written)


def _codecs_of(layouts: dict[str, Layout]) -> _Codecs:
    """The codec of each compressed column. None for one that is only narrowed."""
    return {
        name: compression.Setting(layout.codec) if layout.codec else None
        for name, layout in layouts.items()
        if layout.codec or layout.narrowed
    }


def _usual(seen: Iterable[_Codecs]) -> _Codecs:
    """The codec of each column that is compressed in any of some shards."""
    found: _Codecs = {}
    for codecs in seen:
        for name, codec in codecs.items():
            found[name] = codec or found.get(name) or compression.Setting("zstd")
    return found


def codecs_in(root: Location, manifest: Manifest, names: Collection[str]) -> _Codecs:
    """How to compress a patch to some columns: as the first shard of each, with its dictionary.

    A batch is decompressed in as many steps as it has dictionaries, so a patch brings no new one.
    """
    found: _Codecs = dict.fromkeys(names)
    for group in manifest.groups:
        if columns := {name: manifest.columns[name] for name in names if name in group.sizes}:
            shard = GroupShards(root, group, columns, mmap=False).open(0).shard
            for name, codec in _usual([_codecs_of(shard.layouts)]).items():
                part = shard.parts[name].get("dictionary")
                words = shard.read(part, 0, part.size).tobytes() if part else b""
                found[name] = codec and codec._replace(dictionary=words)
    return found


def _copy(reader: Reader, start: int, stop: int, *, sink: Sink) -> None:
    """Add some elements to the sink."""
    # Nones of a column that was typed later each get a slot, so they go a few at a time.
    slots = sum(column.slot_bytes for column in reader.columns.values())
    for first in range(start, stop, step := max(1, sink.shard_size // max(1, slots))):
        for chunks in reader.chunks(first, min(stop, first + step)):
            sink.add(chunks)


def _only_appended(start: Manifest, base: Manifest) -> bool:
    """Whether `base` has the rows and edits of `start`, whatever rows and columns it adds."""

    def edits(group: Group) -> list[object]:
        return [group.deleted, *(patch.replaced for patch in group.patches)]

    return (
        base.renames == start.renames
        and len(base.groups) >= len(start.groups)
        and all(
            now.sizes.keys() <= then.sizes.keys()
            and now.shards["name"][: len(then.shards["name"])] == then.shards["name"]
            and edits(now) == edits(then)
            for then, now in zip(start.groups, base.groups, strict=False)
        )
    )
