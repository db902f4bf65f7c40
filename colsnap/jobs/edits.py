"""Deleting and correcting elements, by their indices in a dataset or in a view of one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from colsnap.codecs.aliases import Batch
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
from colsnap.errors import RangeError, UsageError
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
