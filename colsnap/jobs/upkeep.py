"""Changes to a stored dataset that are not writes of elements."""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, cast

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, ColumnNames, Element, Spec
from colsnap.dataset import Dataset, source_of
from colsnap.engine.catalog import cleaning, tags
from colsnap.engine.catalog import versions as folder
from colsnap.engine.catalog.group import WrittenShard
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.engine.write import compaction
from colsnap.engine.write.receipts import Receipt, Recipe
from colsnap.engine.write.sink import SHARD_SIZE, Sink
from colsnap.engine.write.writer import Compression
from colsnap.errors import ConflictError, ExistsError, SpecError, UsageError
from colsnap.index.keys import whole

if TYPE_CHECKING:
    from concurrent.futures import Executor

GRACE = timedelta(days=7)

_Compute: TypeAlias = Callable[[Element], Mapping[Any, Element]]


class _Facts(NamedTuple):
    version: int
    time: datetime
    operation: str
    elements: int
    nbytes: int


class Version(_Facts):
    """One version. It unpacks as `version`, `time`, `operation`, `elements` and `nbytes`.

    Attributes:
        nbytes: counts shards that it shares with others too.
        tags: its names.
        changes: what its commit did. Where they apply: how many elements were `added`, `deleted`
            or `updated`; `added_columns`, `updated_columns`, `dropped_columns`, `renamed_columns`.
    """

    tags: Sequence[str] = ()
    changes: Mapping[str, Any] = MappingProxyType({})

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), **vars(self)}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, tags={self.tags}, changes={self.changes})"


def versions(path: PathLike, *, storage_options: StorageOptions = None) -> list[Version]:
    """The versions that can be opened, oldest first."""
    root = locate(path, storage_options)
    folder.load(root, whole=False)
    names = defaultdict(list)
    for name, number in tags.visible(root).items():
        names[number].append(name)

    def described(m: Manifest) -> Version:
        found = Version(
            m.version, datetime.fromtimestamp(m.time, UTC), m.operation, m.count, m.size
        )
        found.tags, found.changes = names[m.version], m.changes
        return found

    return [described(m) for number in folder.numbers(root) if (m := folder.read(root, number))]


def add_columns(
    path: PathLike,
    new: Mapping[Any, Batch] | Callable[[Element], Mapping[Any, Element]],
    *,
    replace: bool = False,
    columns: ColumnNames | None = None,
    batch_size: int | None = None,
    spec: Spec | None = None,
    compression: Compression = None,
    shard_size: int = SHARD_SIZE,
    workers: int | None = None,
    executor: Executor | Literal["ray"] | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Commit a version whose elements, which must be dicts, have more keys. Nothing is rewritten.

    Args:
        path: the dataset's folder.
        new: a batch with a row for every element, or a function from an element to a dict.
        replace: whether a key that is there already may be replaced.
        columns: the columns that the function needs, by default all.
        batch_size: if given, the function takes and returns batches of this many elements.
        spec: a spec to enforce on what is added.
        compression: as for `Writer`.
        shard_size: as for `Writer`.
        workers: as for `build`: compute in parallel, and resume after a failure.
        executor: as for `build`.
        storage_options: for a path in a bucket.
    """
    root = locate(path, storage_options)
    start = folder.load(root)
    if not isinstance(start.spec, dict):
        raise UsageError(f"columns can be added only to elements that are dicts, unlike {root}'s")
    given = None if spec is None else nest.as_spec(spec)
    recipe = Recipe(root, given, spec is not None, compression, shard_size)
    ds, batched = Dataset(Reader(root, start, columns)), batch_size is not None
    make = partial(
        _computed, cast(_Compute, new), batch_size, () if replace else tuple(_by_key(start))
    )

    def change(base: Manifest | None, found: Any, written: list[WrittenShard]) -> Manifest:
        found, count = given if found is None else found, Receipt([], written).count
        if base is None or _elements(base) != _elements(start):
            raise ConflictError(f"the elements of {root} changed while columns were computed")
        _check_keys(() if replace else _by_key(base), found)
        used = {*source_of(ds).origins()[0].stored_names} if callable(new) else set()
        used |= nest.flatten({k: part for k, part in _by_key(start).items() if k in found}).keys()
        if any(base.changed.get(name) != start.changed.get(name) for name in used):
            raise ConflictError(f"another writer replaced columns of {root} that were in use here")
        if count != start.count:
            raise SpecError(f"the new columns have {count} rows, not {start.count}")
        return _with_columns(base, found, written)

    if workers is None and executor is None:
        with closing(Sink(root, shard_size)) as sink:
            added = recipe.fill(sink, *((make(ds), batched) if callable(new) else ([new], True)))
            manifest = sink.commit("add_columns", lambda base, done: change(base, added.spec, done))
        return Dataset(Reader(root, manifest))
    if not callable(new):
        raise UsageError("workers need a function that computes the columns, not their values")
    from colsnap.jobs.parallel.job import Job, ranges
    from colsnap.jobs.parallel.workers import Workers

    pool, step = Workers(workers, executor), whole("batch_size", batch_size or 1, 1)
    splits = list(map(ds.select, ranges(len(ds), ds.nbytes, step)))
    options = {"mode": "add_columns", "compression": compression, "shard_size": shard_size}
    job = Job(root, make, splits, options, batched, None, storage_options, home=new, merge=True)
    manifest = job.finished_earlier() or job.run(recipe, pool, True, 0, change)
    return Dataset(Reader(root, manifest))


def _elements(manifest: Manifest) -> tuple[object, ...]:
    """What is equal for two versions with the same elements, whichever columns those have."""
    return manifest.lineage, manifest.elements or manifest.fingerprint


def _computed(
    function: _Compute,
    batch_size: int | None,
    taken: tuple[Any, ...],
    ds: Dataset,
) -> Iterator[Any]:
    """What `function` gives for each element or batch of `ds`."""
    for number, value in enumerate(ds.iterate(batch_size)):
        result = function(value)
        if not number and isinstance(result, Mapping):  # before hours are spent on the rest
            _check_keys(taken, dict(result))
        if batch_size is not None:
            expected = min(batch_size, len(ds) - number * batch_size)
            if (found := _rows(result)) not in (None, expected):
                raise SpecError(f"the function gave {found} rows for {expected} elements")
        yield result


def _rows(batch: Batch) -> int | None:
    """How many rows a batch has. None if it is malformed, which the writer will explain."""
    with suppress(TypeError, StopIteration):
        return len(next(iter(nest.flatten(batch).values())))
    return None


def _check_keys(taken: Container[Any], added: Any) -> None:
    if not isinstance(added, dict):
        raise SpecError("new columns must come as a dict, with at least one row or a spec")
    if clashes := [key for key in added if key in taken]:
        raise ExistsError(
            f"there is a column {clashes[0]!r} already; pass replace=True to replace it"
        )


def _by_key(manifest: Manifest) -> dict[Any, Spec]:
    """The spec of a dataset whose elements are known to be dicts."""
    return cast(dict[Any, Spec], manifest.spec)


def _with_columns(base: Manifest, added: dict[Any, Any], written: list[WrittenShard]) -> Manifest:
    """`base` with the keys of the spec `added`, whose rows are in `written`."""
    spec = {**_by_key(base), **added}
    replaced = nest.flatten({key: part for key, part in _by_key(base).items() if key in added})
    nest.flatten(spec)  # refuses 1 beside "1"
    groups = [rest for group in base.groups if (rest := group.without(replaced)).sizes]
    groups += Manifest.empty(added, "").appended(written, added).groups
    names = [*replaced, *nest.flatten(added)]
    stamped = base.with_other_values(base.fingerprint_with(written, spec), names)
    columns = nest.flatten(added)
    changes = {
        "added_columns": [name for name in columns if name not in replaced],
        "updated_columns": [name for name in columns if name in replaced],
        "dropped_columns": [name for name in replaced if name not in columns],
    }
    return dataclasses.replace(
        stamped.regrouped(groups),
        spec=spec,
        losses=base.losses + bool(replaced),
        changes={kind: found for kind, found in changes.items() if found},
    )


def compact(
    path: PathLike,
    *,
    shard_size: int = SHARD_SIZE,
    compression: Compression = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Commit a version whose shards hold no deleted, replaced or dropped value, and are not small.

    It merges neighbours that are under half of `shard_size`. The elements and their order stay, so
    saved iterator states still load. Appends may go on meanwhile. By default each column keeps its
    codec. `clean` removes the old files afterwards.
    """
    root = locate(path, storage_options)
    return Dataset(Reader(root, compaction.compact(root, shard_size, compression)))


def clean(
    path: PathLike,
    *,
    keep: int = 1,
    grace: float | timedelta = GRACE,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> cleaning.Cleaned:
    """Remove old versions that have no tag, and what dead writers left, and say what went.

    Args:
        path: the dataset's folder.
        keep: how many of the newest versions stay, however old they are.
        grace: how long, in seconds or as a timedelta, a version stays after the next one is
            committed, and a dead writer's files stay after its last write.
        dry_run: only say what would go.
    """
    seconds = grace.total_seconds() if isinstance(grace, timedelta) else grace
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise UsageError(f"grace must be a timedelta or seconds, and not negative; found {grace!r}")
    if not isinstance(keep, int) or keep < 1:
        raise UsageError(f"keep must be 1 or more, found {keep!r}")
    cleaned = cleaning.clean(root := locate(path, storage_options), keep, seconds, dry_run)
    if cleaned.held_by and not dry_run:
        logging.getLogger("colsnap").warning(
            "the tags %s may keep deleted or replaced values of %s on the disk; to erase those, "
            "colsnap.untag them and clean again",
            cleaned.held_by,
            root,
        )
    return cleaned
