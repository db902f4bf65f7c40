"""Datasets: opening, writing and indexing them."""

from __future__ import annotations

import copy
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms.rows import writable
from colsnap.engine.catalog import versions
from colsnap.engine.read.elements import Rows, tree
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.source import Source
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.errors import CorruptError, NotFoundError, UsageError
from colsnap.index import keys
from colsnap.index.cursor import Schedule, Splits, whole
from colsnap.views import iterator
from colsnap.views.padding import padders
from colsnap.views.stream import Stream


class Dataset:
    """An immutable sequence of elements, from `colsnap.open` or `colsnap.write`.

    It can be shared between threads, inherited through a fork, and pickled, as its path.
    """

    __slots__ = ("__weakref__", "_count", "_ends", "_known", "_source")

    def __init__(self, source: Source) -> None:
        self._source: Source | None = source
        self._count, self._ends = source.count, source.ends
        self._known: dict[int, tuple[int, Rows]] = {}

    @property
    def source(self) -> Source:
        """What the dataset reads from. For colsnap's own modules."""
        if self._source is None:
            raise UsageError("this dataset is closed")
        return self._source

    @property
    def spec(self) -> Any:
        """The nesting of an element, with a `Column` at each leaf."""
        return nest.map_leaves(lambda column: column, self.source.spec)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of what the writers recorded."""
        return copy.deepcopy(self.source.metadata)

    @property
    def version(self) -> int | None:
        """The version that is open, from 1. None for a view."""
        return self.source.manifest.version if isinstance(self.source, Reader) else None

    @property
    def nbytes(self) -> int:
        """About how large the elements are in all, without compression."""
        return self.source.nbytes

    def __len__(self) -> int:
        # DataLoader(batch_size=None) makes tensors of what `ds[i]` gives, without a copy, and an
        # edit to one in a read-only mapping kills the process. Its samplers come here first.
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__", "").startswith("torch.utils.data"):
            self._copy_elements()
        return self._count

    def _copy_elements(self) -> None:
        if self._source is not None and not isinstance(self._known, _Copies):
            self._known = _Copies(Dataset(self._source))

    def __getitem__(self, key: Any) -> Any:
        """One element for an integer. A batch for a slice, integers or a boolean mask.

        A batch is nested as an element is, with one array or list for each column. Arrays may be
        read-only views of the files, and stay valid after `close`.
        """
        if type(key) is not int:
            if not isinstance(key, np.integer):
                return self._batch(key)
            key = int(key)
        if not 0 <= key < self._count:
            if not -self._count <= key < 0:
                raise keys.out_of_range(key, self._count)
            key += self._count
        run = bisect_right(self._ends, key)
        start, rows = self._known.get(run) or self.source.elements(run, self._known)
        try:
            return rows[key - start]
        except (CorruptError, NotFoundError):
            self._known.clear()
        return self.source[key]  # the general path mends a cached copy, or names the cause

    def _batch(self, key: Any) -> Any:
        source = self.source
        if type(key) is slice and (picked := keys.as_range(key, self._count)).step == 1:
            return source.nest(source.range(picked.start, picked.stop) if picked else source.none())
        indices = keys.as_indices(key, self._count)
        if indices.ndim == 1:
            return source.nest(source.take(indices) if len(indices) else source.none())
        if not indices.ndim:
            return self[int(indices)]
        batches = source.take(indices.ravel()) if indices.size else source.none()
        return source.nest(_reshape(batch, indices.shape) for batch in batches)

    def __getitems__(self, indices: Any) -> list[Any]:
        """Elements in one read, for torch's `DataLoader`, which wants arrays it may write to."""
        source, picked = self.source, keys.as_indices(indices, self._count).ravel()
        flat = source.take(picked) if len(picked) else source.none()
        found = tree(source.spec, map(writable, flat))
        return [found[row] for row in range(len(picked))]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.iterate().rest)

    def iterate(
        self,
        batch_size: int | None = None,
        shuffle: bool | str = False,
        seed: int = 0,
        epoch: int = 0,
        epochs: int | None = 1,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        uneven: str = "error",
        *,
        pad: Any = None,
        pad_multiple: int = 1,
        prefetch: int = 0,
    ) -> iterator.Iterator:
        """An iterator that starts, skips, saves and restores in constant time.

        Args:
            batch_size: elements in each of this rank's batches. None yields single elements.
            shuffle: True for a global shuffle, `"blocks"` for one that reads long stretches.
            seed: with the epoch, fixes the shuffle. All ranks need the same.
            epoch: the first epoch.
            epochs: how many to run. None never ends.
            start: how many elements to pass over first, counted over all ranks.
            rank: which of the `world_size` shares of each step to yield.
            world_size: how many ranks share the stream.
            drop_last: leave out an epoch's last elements unless they fill every rank's batch.
            uneven: where ranks cannot take equally many steps: `"error"`, `"drop"` the odd
                elements, `"repeat"` some, or `"allow"` it.
            pad: give variable-shape columns as `Padded`: True for zeros, a number to fill with,
                or a dict of such numbers by column.
            pad_multiple: round padded sizes up to a multiple of this.
            prefetch: how many steps a thread keeps ready.
        """
        source, batched = self.source, batch_size is not None
        order, size = source.order(shuffle, seed), 1 if batch_size is None else batch_size
        first = whole("epoch", epoch) * order.count
        stop = None if epochs is None else first + whole("epochs", epochs) * order.count
        schedule = Schedule(order.count, stop, size, rank, world_size, bool(drop_last), uneven)
        padding = padders(source.spec, pad, pad_multiple, batched)
        stream = Stream(source, order, schedule, first + whole("start", start), batched, padding)
        return iterator.Iterator(stream, prefetch)

    def splits(self, size: int, *, rank: int = 0, world_size: int = 1) -> Splits:
        """This rank's ranges of up to `size` elements, for threads to pull at their own pace."""
        size = whole("size", size, 1)
        stream = self.iterate(size, rank=rank, world_size=world_size, uneven="allow").rest
        return Splits(stream.schedule, stream.identity)

    def to_tf(
        self, *args: Any, state: Mapping[str, Any] | None = None, prefetch: int = 0, **options: Any
    ) -> Any:
        """A `tf.data.Dataset` of what `iterate` would yield with these options, from `state` on."""
        from colsnap.tf import from_iterator

        steps = self.iterate(*args, prefetch=prefetch, **options)
        if state is not None:
            steps.load_state_dict(state)
        return from_iterator(steps).prefetch(prefetch) if prefetch else from_iterator(steps)

    def to_arrow(self, columns: Any = None, *, extension_types: bool = True) -> Any:
        """A `pyarrow.Table` whose buffers are the checked shards, wherever the layouts agree.

        `columns` is as for `open`. Without `extension_types`, tensors are plain lists and structs.
        """
        from colsnap.views import arrow

        return arrow.table(self.source, columns, extension_types)

    def to_arrow_reader(
        self, columns: Any = None, batch_size: int | None = None, *, extension_types: bool = True
    ) -> Any:
        """`to_arrow` as a lazy `pyarrow.RecordBatchReader`, of at most `batch_size` rows a step."""
        from colsnap.views import arrow

        return arrow.reader(self.source, columns, batch_size, extension_types)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow_reader().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> Any:
        return self.to_arrow_reader().schema.__arrow_c_schema__()

    def _repr_html_(self) -> str | None:
        from colsnap.show import preview

        return None if self._source is None else preview.of_source(self._source)

    def select(self, indices: Any) -> Dataset:
        """A view of the elements that a slice, integers or a boolean mask pick, in that order."""
        from colsnap.views.select import Select

        return Dataset(Select.of(self.source, indices))

    def windows(self, column: Any, length: int, stride: int | None = None) -> Dataset:
        """A view of one column's rows, laid end to end and cut into windows of `length` items.

        A window starts every `stride` items, by default `length`. A short last one is left out.
        """
        from colsnap.views.windows import Windows

        return Dataset(Windows(self.source, column, length, stride))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[list[Chunk]]:
        """Consecutive elements as a chunk for each column. For colsnap's own modules."""
        picked = keys.as_range(slice(start, stop), self._count)
        return self.source.chunks(picked.start, picked.stop)

    def verify(self) -> None:
        """Read every byte from the disk and check it.

        Raises:
            CorruptError: its `damage` lists each damaged file, column and range of elements.
        """
        from colsnap.engine.read.verify import verify

        verify(self.source.readers())

    def close(self) -> None:
        """Let go of the files. Arrays, views and iterators that came from here stay valid."""
        self._source = None
        self._known.clear()
        self._known = {}

    def __del__(self) -> None:
        self._known.clear()  # a cycle, which would hold the mappings until a collection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.source,), isinstance(self._known, _Copies) or None

    def __setstate__(self, _: bool) -> None:
        self._copy_elements()

    def __repr__(self) -> str:
        # Grain compares this when it restores, so it names the data and not where that lies.
        if self._source is None:
            return "<colsnap.Dataset, closed>"
        columns = ", ".join(f"{name!r}: {column}" for name, column in self._source.columns.items())
        return (
            f"<colsnap.Dataset {self._source.fingerprint}: {self._count} elements of {{{columns}}}>"
        )


class _Copies(dict[int, Any]):
    """Takes the place of a dataset's known runs, and gives elements that may be written to."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def get(self, run: int, default: Any = None) -> tuple[int, Rows]:
        return 0, self

    def __getitem__(self, index: int) -> Any:
        return nest.map_leaves(writable, self._dataset[index])


def _reshape(batch: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(batch, np.ndarray):
        return batch.reshape(shape + batch.shape[1:])
    return np.fromiter(batch, object, len(batch)).reshape(shape).tolist()


def sources_of(datasets: Iterable[Dataset]) -> list[Source]:
    """What each of a user's datasets reads from."""
    listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    found = list(datasets) if listed else []
    if not found or not all(isinstance(dataset, Dataset) for dataset in found):
        raise UsageError(f"expected a list of one or more datasets, found {datasets!r:.200}")
    return [dataset.source for dataset in found]


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view of datasets end to end. Their specs may differ as far as a spec can widen."""
    from colsnap.views.select import Concat

    return Dataset(Concat(sources_of(datasets)))


def open(
    path: PathLike,
    columns: Any = None,
    version: int | None = None,
    *,
    mmap: bool = True,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open a dataset. This reads its manifest and nothing else.

    Args:
        path: the dataset's folder.
        columns: the columns to read, by default all: top-level keys, or names such as `"a/b"`.
        version: an earlier version to read, by default the newest.
        mmap: False reads with `pread`, for file systems where a file can vanish or shrink.
        storage_options: the endpoint, credentials and other settings for a bucket.
    """
    if version is not None and (not isinstance(version, int | np.integer) or version < 1):
        raise UsageError(f"versions are numbered from 1, found {version!r}")
    root = locate(path, storage_options)
    return Dataset(Reader(root, versions.load(root, version), columns, mmap))


def write(path: PathLike, elements: Iterable[Any], **options: Any) -> Dataset:
    """Write `elements` in one commit, and return the dataset. The options are `Writer`'s."""
    from colsnap.engine.write.writer import Writer, elements_of

    elements = elements_of(elements, "write takes an iterable of elements, found")
    with Writer(path, **options) as writer:
        writer.write_all(elements)
    assert writer.manifest is not None
    return Dataset(Reader(writer.root, writer.manifest))
