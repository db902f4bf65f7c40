"""Datasets: opening, writing and indexing them."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, BinaryIO, Self, SupportsIndex, Unpack

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, ColumnBatch, ColumnNames, Element, Key, Spec
from colsnap.codecs.tensors import Array
from colsnap.dataset.base import Indices
from colsnap.dataset.base import source_of as source_of
from colsnap.dataset.curating import Curating
from colsnap.dataset.iterating import Iterating
from colsnap.dataset.sequences import Sequences
from colsnap.engine.catalog import versions
from colsnap.engine.read.elements import Outdated, tree
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.source import Source
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.errors import CorruptError, NotFoundError, RangeError, UsageError
from colsnap.index import keys
from colsnap.lazy import IMPORTING
from colsnap.views.concat import Concat

if TYPE_CHECKING:
    import pyarrow as pa

    from colsnap.engine.write.writer import WriterOptions


class Dataset(Iterating, Sequences, Curating):
    """An immutable sequence of elements, from `colsnap.open` or `colsnap.write`.

    It can be shared between threads, inherited through a fork, and pickled, as its path.
    """

    __slots__ = ()

    @property
    def spec(self) -> Spec:
        """The nesting of an element, with a `Column` at each leaf."""
        fresh: Spec = nest.map_leaves(lambda column: column, source_of(self).spec)
        return fresh

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of what the writers recorded."""
        return deepcopy(source_of(self).metadata)

    @property
    def version(self) -> int | None:
        """The version that is open, from 1. None for a view."""
        source = source_of(self)
        return source.manifest.version if isinstance(source, Reader) else None

    @property
    def nbytes(self) -> int:
        """About how large the elements are in all, without compression."""
        return source_of(self).nbytes

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: SupportsIndex | Indices) -> Element | Batch:
        """One element for an integer. A batch for a slice, integers or a boolean mask.

        A batch is nested as an element is, with one array or list for each column. Arrays are the
        caller's own, unless the dataset was opened with `copy=False`.
        """
        if type(key) is not int:
            if not isinstance(key, np.integer):
                return self._batch(key)
            key = int(key)
        if not 0 <= key < self._count:
            if not -self._count <= key < 0:
                raise keys.out_of_range(key, self._count)
            key += self._count
        # This is `Elements.__getitem__`, written out because a call would add a fifth to the time.
        run = bisect_right(self._ends, key)
        start, rows = self._known.get(run) or source_of(self).elements(run, self._known)
        try:
            return rows[key - start]
        except (Outdated, CorruptError, NotFoundError):
            self._known.pop(run, None)
        return source_of(self)[key]  # the general path mends a cached copy, or names the cause

    def _batch(self, key: object) -> Batch:
        source = self._source or source_of(self)
        if type(key) is slice:
            return source.nest(source.read(keys.as_range(key, self._count)))
        indices = keys.as_indices(key, self._count)
        if indices.ndim == 1:
            return source.nest(source.read(indices))
        if not indices.ndim:
            return self[int(indices)]
        return source.nest(_reshape(batch, indices.shape) for batch in source.read(indices.ravel()))

    def __getitems__(self, indices: Indices) -> list[Element]:
        """Elements in one read, for torch's `DataLoader`. They are copies, as torch needs."""
        source, picked = source_of(self), keys.as_indices(indices, self._count).ravel()
        found = tree(source.spec, iter(source.read(picked, copy=True)))
        return [found[row] for row in range(len(picked))]

    def read(
        self, index: SupportsIndex, column: Key | None, rows: SupportsIndex | Indices | None = None
    ) -> Any:
        """`ds[index][column][rows]`, reading little more than that. Without `rows`, the value.

        `rows` is a slice, integers or a mask along the first dimension. A part of None is None.
        A part of a text or of a complex tensor costs the whole value.
        """
        source = source_of(self)
        leaf = source.leaf(self._index(index), source.one_column(column))
        return leaf.whole(source.copy) if rows is None else leaf.part(rows, source.copy)

    def open_file(self, index: SupportsIndex, column: Key | None) -> BinaryIO:
        """A seekable binary file over one `bytes` value, or over the UTF-8 of a `str`.

        It reads what it is asked for and a little more, and stays valid after `close`.
        """
        source = source_of(self)
        found = source.columns[name := source.one_column(column)]
        if found.stored_as not in ("bytes", "str") or found.is_json:
            raise UsageError(f"open_file needs a column of bytes or str, and {name!r} is {found}")
        if (file := source.leaf(self._index(index), name).open()) is None:
            raise UsageError(f"column {name!r} of element {index} is None, so it is no file")
        return file

    def lengths(self, column: Key | None) -> Array:
        """The first dimension of each row of a column, as int64, from the indexes alone.

        A None counts as 0, and a `bytes` or `str` by its stored bytes. Only JSON, complex tensors
        and Arrow lists of varying length have their values read.
        """
        source = source_of(self)
        found = source.columns[name := source.one_column(column)]
        if found.stored_as == "numbers" and not found.dims:
            raise UsageError(f"column {name!r} is {found}, which has no first dimension")
        return source.lengths(name, range(self._count))

    def _index(self, index: SupportsIndex) -> int:
        try:
            number = operator.index(index)
        except TypeError:
            raise RangeError(f"expected the index of one element, found {index!r:.80}") from None
        if not -self._count <= number < self._count:
            raise keys.out_of_range(number, self._count)
        return number % self._count

    def to_arrow(
        self, columns: ColumnNames | None = None, *, extension_types: bool = True
    ) -> pa.Table:
        """A `pyarrow.Table` whose buffers are the checked shards, wherever the layouts agree.

        `columns` is as for `open`. Without `extension_types`, tensors are plain lists and structs.
        """
        with IMPORTING:
            from colsnap.views import arrow

        return arrow.table(source_of(self), columns, extension_types)

    def to_arrow_reader(
        self,
        columns: ColumnNames | None = None,
        batch_size: int | None = None,
        *,
        extension_types: bool = True,
    ) -> pa.RecordBatchReader:
        """`to_arrow` as a lazy `pyarrow.RecordBatchReader`, of at most `batch_size` rows a step."""
        with IMPORTING:
            from colsnap.views import arrow

        return arrow.reader(source_of(self), columns, batch_size, extension_types)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow_reader().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        return self.to_arrow_reader().schema.__arrow_c_schema__()

    def _repr_html_(self) -> str | None:
        with IMPORTING:
            from colsnap.show import preview

        return None if self._source is None else preview.of_source(self._source)

    def verify(self) -> None:
        """Read every byte from the disk and check it.

        Raises:
            CorruptError: its `damage` lists each damaged file, column and range of elements.
        """
        with IMPORTING:
            from colsnap.engine.read.verify import verify

        verify(source_of(self).origins())

    def close(self) -> None:
        """Let go of the files. Arrays, views and iterators that came from here stay valid."""
        self._source = None
        self._known = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (source_of(self),)

    def __repr__(self) -> str:
        # Grain compares this when it restores, so it names the data and not where that lies.
        if self._source is None:
            return "<colsnap.Dataset, closed>"
        columns = ", ".join(f"{name!r}: {column}" for name, column in self._source.columns.items())
        named = self._source.contents
        return f"<colsnap.Dataset {named}: {self._count} elements of {{{columns}}}>"


def _reshape(batch: ColumnBatch, shape: tuple[int, ...]) -> Any:
    if isinstance(batch, np.ndarray):
        return batch.reshape(shape + batch.shape[1:])
    return np.fromiter(batch, object, len(batch)).reshape(shape).tolist()


def sources_of(datasets: Iterable[Dataset]) -> list[Source]:
    """What each of a user's datasets reads from."""
    listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    found = list(datasets) if listed else []
    if not found or not all(isinstance(dataset, Dataset) for dataset in found):
        raise UsageError(f"expected a list of one or more datasets, found {datasets!r:.200}")
    return list(map(source_of, found))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view of datasets end to end. Their specs may differ as far as a spec can widen."""
    return Dataset(Concat(sources_of(datasets)))


def open(
    path: PathLike,
    columns: ColumnNames | None = None,
    version: int | str | None = None,
    *,
    mmap: bool = True,
    copy: bool = True,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open a dataset. This reads its manifest and lists of shards, and no shard.

    Args:
        path: the dataset's folder.
        columns: the columns to read, by default all: top-level keys, or names such as `"a/b"`.
        version: the number or the tag of the version to read, by default the newest.
        mmap: False reads with `pread`, for file systems where a file can vanish or shrink.
        copy: False gives read-only views of the files where it can. They stay valid after `close`,
            but writing to one through torch or C kills the process.
        storage_options: the endpoint, credentials and other settings for a bucket.
    """
    root = locate(path, storage_options)
    return Dataset(Reader(root, versions.load(root, version), columns, mmap, copy))


def write(path: PathLike, elements: Iterable[Element], **options: Unpack[WriterOptions]) -> Dataset:
    """Write `elements` in one commit, and return the dataset. The options are `Writer`'s.

    A dataset or a view keeps its spec and its metadata, unless `spec` or `metadata` is given.
    """
    with IMPORTING:
        from colsnap.engine.write.writer import Writer, elements_of

    elements = elements_of(elements, "write takes an iterable of elements, found")
    with Writer(path, **options) as writer:
        writer.write_all(elements)
    assert writer.manifest is not None
    return Dataset(Reader(writer.root, writer.manifest))
