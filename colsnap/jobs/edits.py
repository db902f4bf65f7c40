"""Deleting and correcting elements, and dropping and renaming columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from colsnap.codecs import features, nest, renaming
from colsnap.codecs.aliases import Batch, ColumnNames, Key, Spec
from colsnap.codecs.tensors import Array
from colsnap.dataset import Dataset, source_of
from colsnap.dataset.base import Indices
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.write import editing
from colsnap.engine.write.corrections import chunks_of
from colsnap.errors import NotFoundError, RangeError, SpecError, UsageError
from colsnap.index import keys
from colsnap.index.picks import as_array, within
from colsnap.index.runs import group
from colsnap.views.concat import Concat
from colsnap.views.select import Select


def delete(
    target: PathLike | Dataset,
    indices: Indices | int | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Commit a version without some elements. Only their numbers are written.

    Args:
        target: the dataset's folder, or an open dataset or a view of one, which pins the version.
        indices: integers, a slice or a mask over `target`. For a view, by default all its elements.
        storage_options: for a path in a bucket.

    Raises:
        ConflictError: since that version, elements were deleted or the dataset was replaced.
    """
    source = _source(target, storage_options)
    if indices is None and isinstance(source, Reader):
        raise UsageError(
            "say which elements to delete: pass indices, a mask, or slice(None) for all; "
            "or pass a view, such as ds.filter(...), alone"
        )
    root, pinned, stored = _stored(source, slice(None) if indices is None else indices)
    if not len(stored):
        return _unchanged(root, pinned)
    stored = np.sort(stored)
    stored = stored[np.diff(stored, prepend=-1) > 0]
    return Dataset(Reader(root, editing.delete(root, pinned, stored)))


def update(
    target: PathLike | Dataset,
    indices: Indices | int,
    batch: Batch,
    *,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Commit a version with other values in some elements. Only those values are written.

    Args:
        target: the dataset's folder, or an open dataset or a view of one, which pins the version.
        indices: integers, a slice or a mask over `target`. Of repeated ones, the last counts.
        batch: any of the stored columns, with a row for each index. The rows must fit the spec.
        storage_options: for a path in a bucket.

    Raises:
        ConflictError: since that version, elements were deleted, the dataset was replaced, or
            columns were renamed.
    """
    root, pinned, stored = _stored(_source(target, storage_options), indices)
    chunks = chunks_of(pinned.spec, batch, len(stored))
    if not len(stored):
        return _unchanged(root, pinned)
    return Dataset(Reader(root, editing.update(root, pinned, stored, chunks)))


def _source(target: PathLike | Dataset, storage_options: StorageOptions) -> Source:
    if isinstance(target, Dataset):
        return source_of(target)
    root = locate(target, storage_options)
    return Reader(root, versions.load(root, whole=False))


def _stored(source: Source, key: object) -> tuple[Location, Manifest, Array]:
    """The one dataset behind a source, its version, and the numbers there of some elements."""
    if isinstance(key, Dataset):  # NumPy would take its elements for indices
        raise UsageError(
            "a dataset is no index; pass a view as the first argument, in place of the path"
        )
    indices = keys.as_indices(key, source.count)
    if indices.ndim > 1:
        raise RangeError(f"expected indices in one dimension, found shape {indices.shape}")
    stored = np.empty(indices.size, np.int64)
    readers = list(_translate(source, indices.ravel(), stored, np.arange(indices.size)))
    newest = max(readers, key=lambda reader: reader.manifest.version)
    for reader in readers:
        if reader.root != newest.root:
            raise UsageError(
                f"this view joins {reader.root} and {newest.root}; change one dataset at a time"
            )
        editing.check_unmoved(reader.root, reader.manifest, newest.manifest)
    return newest.root, newest.manifest, stored


def _translate(source: Source, indices: Array, stored: Array, places: Array) -> Iterator[Reader]:
    """Put the stored number of each index at its place in `stored`. Yields every reader behind."""
    if isinstance(source, Reader):
        stored[places] = indices
        yield source
    elif isinstance(source, Select):
        yield from _translate(
            source.source, as_array(within(source.picks, indices)), stored, places
        )
    elif isinstance(source, Concat):
        parts, indices = source.runs.find(indices)
        shares = dict(group(parts))
        for number, part in enumerate(source.parts):
            own = shares.get(number, places[:0])
            yield from _translate(part, indices[own], stored, places[own])
    else:
        raise UsageError(
            f"the elements of this view ({type(source).__name__.lower()}) are not stored ones, so "
            "they cannot be changed; pass the dataset, or a selection or concatenation of it"
        )


def _unchanged(root: Location, pinned: Manifest) -> Dataset:
    return Dataset(Reader(root, editing.check_unmoved(root, pinned, versions.load(root))))


def drop_columns(
    path: PathLike, names: ColumnNames, *, storage_options: StorageOptions = None
) -> Dataset:
    """Commit a version without some columns, named as for `open`. Nothing is rewritten."""
    wanted = nest.listed(names)

    def change(base: Manifest) -> Manifest:
        gone = nest.names_under(base.spec, wanted)
        if not (kept := [name for name in base.columns if name not in gone]):
            raise SpecError("a dataset needs at least one column, so not all can be dropped")
        dropped = [name for name in base.columns if name in gone]
        groups = [rest for one in base.groups if (rest := one.without(gone)).sizes]
        spec = nest.select(base.spec, {*kept})  # which renumbers the rest of a tuple
        after = _with_spec(base, base.regrouped(groups), spec, kept)
        return replace(after, losses=base.losses + 1, changes={"dropped_columns": dropped})

    return _reshape(locate(path, storage_options), "drop_columns", change if wanted else None)


def rename_columns(
    path: PathLike, mapping: Mapping[Key, Key], *, storage_options: StorageOptions = None
) -> Dataset:
    """Commit a version in which some dict keys have other names. Nothing is rewritten.

    `mapping` goes from a top-level key, or a name such as `"a/b"`, to the new key in its place.
    """
    if not isinstance(mapping, Mapping):
        raise UsageError(f"expected a dict from old names to new ones, found {mapping!r:.80}")

    def change(base: Manifest) -> Manifest:
        moves = renaming.moves_in(base.spec, mapping)
        after = _with_spec(base, base, renaming.renamed(base.spec, moves), list(base.columns))
        names = {nest.name_of(old): nest.name_of((*old[:-1], key)) for old, key in moves.items()}
        metadata = features.with_keys_renamed(base.metadata, moves)
        return replace(after, metadata=metadata, changes={"renamed_columns": names})

    return _reshape(locate(path, storage_options), "rename_columns", change if mapping else None)


def _with_spec(base: Manifest, after: Manifest, spec: Spec, kept: list[str]) -> Manifest:
    """`after` under a spec whose columns are those of `base` that are `kept`, in that order."""
    new = {old: name for old, name in zip(kept, nest.flatten(spec), strict=True) if old != name}
    touched = sorted({*new, *new.values(), *base.columns.keys() - kept})
    fingerprint = base.fingerprint_after(nest.to_json(spec), kept)
    groups = [one.with_names(new) for one in after.groups]
    stamped = after.with_other_values(fingerprint, touched)
    return replace(stamped, spec=spec, groups=groups, renames=base.renames + bool(new))


def _reshape(
    root: Location, operation: str, change: Callable[[Manifest], Manifest] | None
) -> Dataset:
    def checked(base: Manifest | None) -> Any:
        if base is None or change is None:
            raise NotFoundError(f"the dataset at {root} was deleted")
        return change(base)

    start = versions.load(root, whole=False)
    return Dataset(Reader(root, versions.commit(root, operation, checked) if change else start))
