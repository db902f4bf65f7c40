"""Checks elements and batches against a spec, widens the spec, and feeds a sink.

Elements and small batches that fit the spec as it is wait in a `Stage` for each column, until
there are enough for a chunk. Everything else becomes chunks at once, through `fit`, which widens
the spec or says what is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs import compression, nest, values
from colsnap.codecs.aliases import Batch, ColumnBatch, Element, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.forms import fit, irregular
from colsnap.codecs.forms.base import Put
from colsnap.codecs.forms.stage import Misfit, Stage, put_for
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.write.sink import Mark, Sink
from colsnap.errors import Error, FormatError, SpecError

Compression: TypeAlias = "str | Mapping[Any, str | None] | None"
"""A codec for all columns, or one for each of some."""

_Leaf: TypeAlias = "ColumnBatch | Chunk"

_STAGE_BYTES = 1 << 20  # small enough that staged rows are still in the CPU's cache when joined
_SMALL_BATCH = 64  # rows
_ROW_COST = 48  # of the Python object that holds a staged row


class Moment(NamedTuple):
    """A moment that an intake can go back to."""

    elements: int
    spec: Spec | None
    mark: Mark


class Intake:
    """Turns what users write into shards. A call that is refused adds nothing.

    Attributes:
        spec: the spec so far, or None before anything has fixed the nesting.
    """

    def __init__(
        self, sink: Sink, spec: Spec | None, enforced: bool, first: int, codecs: Compression
    ) -> None:
        self.spec: Spec | None = None
        self.sink, self.enforced, self._shard_size = sink, enforced, sink.shard_size
        self._codecs = compression.parse_all(codecs)
        self._first = first  # the number of the first staged element
        self._stages: list[Stage] = []
        self._put: Put = _refuse
        self._room = self._overhead = self._staged = 0
        if spec is not None:
            sink.start(compression.by_column(self._codecs, spec))
            self._adopt(spec)

    @property
    def count(self) -> int:
        """The number that the next element gets."""
        return self._first + self._staged

    def _adopt(self, spec: Spec) -> None:
        columns = nest.flatten(spec)
        if not columns:
            raise SpecError("an element needs at least one leaf")
        self.spec, self._columns = spec, columns
        self._stages = [Stage(column, not self.enforced) for column in columns.values()]
        self._put = put_for(spec, iter(self._stages), self.enforced)
        self._overhead = _ROW_COST * len(columns)
        self._reset_room()

    def _reset_room(self) -> None:
        self._room = min(_STAGE_BYTES + 1024 * self._overhead, self._shard_size)

    def write(self, element: Element) -> None:
        """Add one element."""
        try:
            self._room -= self._put(element) + self._overhead
        except BaseException as error:
            self._unstage(error)
        else:
            self._staged += 1
            if self._room <= 0:
                self.drain()
            return
        if self.spec is not None and self.enforced:
            element = nest.filled(self.spec, element)
        elif self.spec is not None and (places := irregular.branches(self.spec, element)):
            self._write_with_json_at(places, element)
            return
        spec, leaves = self._match(element, f"element {self.count}")
        self._add_as_chunks(spec, [[leaf] for leaf in leaves], 1)

    def _write_with_json_at(self, places: irregular.Places, element: Element) -> None:
        """Add an element that is nested in its own way, once those dicts are JSON columns."""
        assert self.spec is not None
        spec = irregular.spec_with_json(self.spec, places)
        first, leaves = self.count, self._match(element, f"element {self.count}", spec)[1]
        for (name, column), leaf in zip(nest.flatten(spec).items(), leaves, strict=True):
            fit.fit(name, [leaf], column, first, False)  # so that a refusal changes nothing
        if (written := self.uncommitted()) is None:
            raise SpecError(
                f"element {first}: {nest.name_of(places[0])!r} is not nested as in the committed "
                'elements; copy the dataset with a spec that has Column("json") there'
            )
        self.start_over(written, partial(irregular.batch_with_json, places))
        self.write(element)

    def uncommitted(self) -> Reader | None:
        """The rows so far, if they may still be given another spec."""
        if self.enforced or self.spec is None:
            return None
        self.drain()
        manifest = Manifest.empty(self.spec, "").appended(self.sink.flush(), self.spec)
        return (
            Reader(self.sink.root, manifest, mmap=False) if manifest.count == self.count else None
        )

    def start_over(
        self, written: Reader, change: Callable[[Batch, int], Batch], marked: int = 0
    ) -> Moment:
        """Write the `uncommitted` rows again, each batch and its length through `change`.

        They are read back from their shards, since a stream cannot be read twice. Returns the new
        moment after `marked` elements.
        """

        def copy(start: int, stop: int) -> None:
            for chunks in written.chunks(start, stop):
                self.write_batch(change(written.nest(chunks), chunks[0].count))

        self.sink.release()
        try:
            self.rewind(Moment(0, None, self.sink.mark()))
            copy(0, marked)
            moment = self.mark()
            copy(marked, written.count)
            return moment
        except SpecError as error:  # after which the writer would go on
            raise FormatError(f"cannot give the elements so far a wider spec: {error}") from error
        finally:
            for name in written.manifest.shard_names:
                with suppress(Error):  # a later clean gets it
                    versions.shard_file(written.root, name).delete()

    def _unstage(self, error: BaseException) -> None:
        """Undo a call that failed. Raises, unless `fit` may do better."""
        for stage in self._stages:
            stage.truncate(self._staged)
        if not isinstance(error, Misfit | SpecError | KeyError):
            raise error

    def _stage_small_batch(self, leaves: list[_Leaf]) -> bool:
        """Stage a few rows, if they fit as they are. A chunk of their own would cost more."""
        count = len(leaves[0]) if type(leaves[0]) in (list, np.ndarray) else 0
        if not (self._stages and 0 < count <= _SMALL_BATCH):
            return False
        try:
            size = sum(map(Stage.put_small_batch, self._stages, leaves))
        except BaseException as error:
            self._unstage(error)
            return False
        self._staged += count
        self._room -= size + count * self._overhead
        if self._room <= 0:
            self.drain()
        return True

    def write_batch(self, batch: Batch) -> None:
        """Add elements, given as a column of rows for each leaf."""
        try:
            spec, leaves = self._match(batch, f"the batch at element {self.count}")
        except SpecError:
            if self.spec is None or not self.enforced:
                raise
            batch = nest.filled_batch(self.spec, batch)
            spec, leaves = self._match(batch, f"the batch at element {self.count}")
        names = self._columns if spec is self.spec else nest.flatten(spec)
        pairs = zip(names.items(), leaves, strict=True)
        leaves = [as_rows(name, leaf, column, self.enforced) for (name, column), leaf in pairs]
        if len(lengths := dict(zip(map(len, leaves), names, strict=True))) > 1:
            found = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
            raise SpecError(f"the columns of a batch must have as many rows each, but {found}")
        if not self._stage_small_batch(leaves):
            self._add_as_chunks(spec, leaves, len(leaves[0]))

    def _match(
        self, value: Element | Batch, what: str, spec: Spec | None = None
    ) -> tuple[Spec, list[Any]]:
        """The spec, or the first one, and what `value` has at each of its leaves."""
        try:
            spec = self.spec if spec is None else spec
            if spec is None:
                spec = nest.map_leaves(lambda _: UNTYPED, value)
            if not (leaves := nest.match(spec, value)):
                raise SpecError("it needs at least one leaf")
        except SpecError as error:
            raise SpecError(f"{what}: {error}") from None
        return spec, leaves

    def _add_as_chunks(self, spec: Spec, leaves: list[_Leaf], count: int) -> None:
        self.drain()
        before = self._columns if spec is self.spec else nest.flatten(spec)
        sink = self.sink
        if self.spec is None:
            sink.start(compression.by_column(self._codecs, spec))
        columns, mark = list(before.values()), sink.mark()
        borrowed = {place for place, leaf in enumerate(leaves) if _is_borrowed(leaf)}
        budget = max(self._shard_size // 4, _STAGE_BYTES)
        step = _rows_at_a_time(leaves, columns, budget) if count > 1 else 1
        try:
            for start in range(0, max(count, 1), step):
                stop = min(count, start + step)
                chunks = [
                    fit.fit(
                        name, _cut(leaf, start, stop), column, self._first + start, self.enforced
                    )
                    for name, leaf, column in zip(before, leaves, columns, strict=True)
                ]
                columns = [chunk.column for chunk in chunks]
                sink.add(chunks, borrowed)
        except BaseException:
            sink.rewind(mark)
            raise
        self._first += count
        if spec is not self.spec or columns != list(before.values()):
            self._adopt(nest.unflatten(spec, columns))

    def mark(self) -> Moment:
        """The present moment, for `rewind`."""
        self.drain()
        return Moment(self._first, self.spec, self.sink.mark())

    def rewind(self, moment: Moment) -> None:
        """Forget the batches that were added since `moment`, and what they did to the spec."""
        self._first, spec, mark = moment
        self.sink.rewind(mark)
        self.spec, self._put, self._stages, self._staged = None, _refuse, [], 0
        if spec is not None:
            self._adopt(spec)

    def drain(self) -> None:
        """Hand the staged elements to the sink."""
        if self._staged:
            self._first, self._staged = self.count, 0
            self._reset_room()
            self.sink.add([stage.drain() for stage in self._stages])


def _refuse(element: Element) -> int:
    """The `Put` until an element has fixed the nesting."""
    raise Misfit


def speaks_arrow(value: object) -> bool:
    """Whether this is a table, a stream or an array that should be taken in as Arrow."""
    kind = type(value)
    if kind.__module__.startswith("pandas"):  # a Series would give its NaNs to Arrow as nulls
        return hasattr(kind, "columns")
    if kind.__module__ == "datasets.arrow_dataset":
        return True
    return hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")


def as_rows(name: str, leaf: Any, column: Column, enforced: bool) -> _Leaf:
    """A leaf of a batch as a list, an array or a chunk."""
    if isinstance(leaf, (list, Chunk)) or (type(leaf) is np.ndarray and leaf.ndim):
        return leaf
    if type(leaf) is not np.ndarray and speaks_arrow(leaf) and not hasattr(leaf, "columns"):
        from colsnap.codecs.arrow import batches as arrow_batches
        from colsnap.codecs.arrow import from_features
        from colsnap.codecs.arrow import inward as arrow_in

        array = from_features.translated_array(arrow_batches.one_array(leaf), name)
        return arrow_in.chunk_of(array, column, enforced, name)
    if values.is_array(leaf) and (array := values.to_array(leaf)).ndim:
        return array
    if isinstance(leaf, Sequence) and not isinstance(leaf, str | bytes | bytearray):
        return list(leaf)
    raise SpecError(
        f"column {name!r} of a batch must be a list or an array with a row for each element, "
        f"found a {type(leaf).__name__}"
    )


def _is_borrowed(leaf: _Leaf) -> bool:
    """Whether a leaf's chunk may be the caller's memory. A list's rows are always copied."""
    return not (leaf.owned if isinstance(leaf, Chunk) else isinstance(leaf, list))


def _cut(leaf: _Leaf, start: int, stop: int) -> _Leaf:
    return leaf.slice(start, stop) if isinstance(leaf, Chunk) else leaf[start:stop]


def _rows_at_a_time(leaves: list[_Leaf], columns: list[Column], budget: int) -> int:
    """How many rows to convert at a time, so that a huge batch is never copied whole."""
    row_bytes = 0
    for leaf, column in zip(leaves, columns, strict=True):
        if isinstance(leaf, Chunk):
            continue
        if isinstance(leaf, list) or leaf.dtype.kind in "OSUT":
            sample = leaf[:: len(leaf) // 16 + 1]
            row_bytes += _ROW_COST + sum(map(_guess_size, sample)) // len(sample)
            row_bytes += column.slot_bytes
        elif not (leaf.flags.c_contiguous and leaf.dtype.isnative):
            row_bytes += leaf.nbytes // len(leaf)
    return max(1, budget // row_bytes) if row_bytes else len(leaves[0])


def _guess_size(row: object) -> int:
    if isinstance(row, list | str | bytes):
        return len(row) * (8 if isinstance(row, list) else 1)
    return int(getattr(row, "nbytes", 8))
