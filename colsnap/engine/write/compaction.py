"""Merges runs of small shards."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import groupby

from colsnap.codecs import compression
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Group, Manifest, Merge, WrittenShard
from colsnap.engine.read.shards import GroupShards
from colsnap.engine.storage import Location
from colsnap.engine.write.intake import Compression
from colsnap.engine.write.receipts import Receipt, Recipe
from colsnap.engine.write.sink import Sink
from colsnap.errors import ConflictError


def compact(root: Location, shard_size: int, codecs: Compression) -> Manifest:
    """Commit a version with the same elements in fewer shards, if there can be fewer."""
    start, parsed = versions.load(root), compression.parse_all(codecs)
    chosen = compression.by_column(parsed, start.spec)
    merges: dict[int, list[Merge]] = {}
    with closing(Sink(root, shard_size)) as sink:
        for place, group in enumerate(start.groups):
            columns = {name: start.columns[name] for name in group.sizes}
            if not (runs := _small_runs(group, sink.shard_size)):
                continue
            shards = GroupShards(root, group, columns, mmap=False)
            settings = _settings_found(shards, runs) if parsed is None else chosen
            sink.start({name: settings.get(name) for name in columns})
            for run in runs:
                mark = sink.mark()
                freed = _copy(shards, run, columns, sink)
                if len(written := sink.flush()[mark.shards :]) < len(run):
                    merges.setdefault(place, []).append(Merge(run, written, freed))
                else:  # they were full, and only looked small for being so well compressed
                    sink.rewind(mark)

        def change(base: Manifest | None, _: list[WrittenShard]) -> Manifest:
            if base is None or not _only_appended(start, base):
                raise ConflictError(f"{root} was rewritten while it was being compacted")
            groups = enumerate(base.groups)
            return base.regrouped(
                [g.spliced(merges[at]) if at in merges else g for at, g in groups]
            )

        return sink.commit("compact", change) if merges else start


def merged(recipe: Recipe, whole: Receipt) -> Receipt:
    """The shards of a parallel write as one, if together they would not even half fill it."""
    size = sum(sum(shard.raw_sizes.values()) for shard in whole.shards)
    if whole.spec is None or len(whole.shards) < 2 or size >= recipe.shard_size / 2:
        return whole
    manifest = Manifest.empty(whole.spec, "").appended(whole.shards, whole.spec)
    shards = GroupShards(recipe.root, manifest.groups[0], manifest.columns, mmap=False)
    with closing(Sink(recipe.root, recipe.shard_size)) as sink:
        sink.start(compression.by_column(compression.parse_all(recipe.compression), whole.spec))
        _copy(shards, range(len(whole.shards)), manifest.columns, sink)
        written = sink.flush()
        sink.release()
    return replace(whole, shards=written)


def _small_runs(group: Group, shard_size: int) -> list[range]:
    """Each stretch of two or more shards that are under half full."""
    ratio = max(1.0, sum(group.raw_sizes.values()) / max(1, sum(group.sizes.values())))
    small = [size * ratio < shard_size / 2 for size in group.shards["size"]]
    runs, first = [], 0
    for is_small, members in groupby(small):
        count = len(list(members))
        if is_small and count > 1:
            runs.append(range(first, first + count))
        first += count
    return runs


def _settings_found(
    shards: GroupShards, runs: list[range]
) -> dict[str, compression.Setting | None]:
    """The codec of each column that is compressed in the first shard or in any to be merged."""
    found: dict[str, compression.Setting | None] = {}
    for number in (0, *(number for run in runs for number in run)):
        for segment in shards.open(number).segments.values():
            if segment.layout.codec or (segment.layout.narrowed and segment.name not in found):
                found[segment.name] = compression.Setting(segment.layout.codec or "zstd")
    return found


def _copy(
    shards: GroupShards, run: range, columns: dict[str, Column], sink: Sink
) -> dict[str, int]:
    """Add a run's rows to the sink. Returns the bytes that each column took."""
    freed = Counter(dict.fromkeys(columns, 0))
    for number in run:
        shard, segments = shards.open(number)
        # Nones of a column that was typed later each get a slot, so they go a few at a time.
        slots = sum(c.slot_bytes for c in columns.values())
        for first in range(0, shard.rows, step := max(1, sink.shard_size // max(1, slots))):
            last = min(shard.rows, first + step)
            sink.add([fit.conform(segments[n].chunk(first, last), c) for n, c in columns.items()])
        freed.update({n: sum(part.size for part in shard.parts[n].values()) for n in columns})
    return freed


def _only_appended(start: Manifest, base: Manifest) -> bool:
    return len(base.groups) >= len(start.groups) and all(
        now.sizes.keys() <= then.sizes.keys()
        and now.shards["name"][: len(then.shards["name"])] == then.shards["name"]
        for then, now in zip(start.groups, base.groups, strict=False)
    )
