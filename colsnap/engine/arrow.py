"""Reads a source as Arrow, and feeds Arrow to a writer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_arrays, arrow_batches, arrow_in, arrow_out, arrow_types, nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine import versions
from colsnap.engine.manifest import Manifest
from colsnap.engine.reader import Reader
from colsnap.engine.source import Source
from colsnap.engine.views import Concat, Select
from colsnap.errors import CorruptError, Error, FormatError, SpecError
from colsnap.index.cursor import whole
from colsnap.index.picks import as_array, consecutive
from colsnap.index.runs import group

if TYPE_CHECKING:
    from colsnap.engine.intake import Intake, Moment

Places: TypeAlias = dict[tuple[Any, ...], Any]  # an Arrow type for each of some key paths

_TABLE_STEP = 1 << 30  # some Arrow types count a batch's items in 32 bits
_SCAN_STEP = 1 << 25
# How many bytes a scan skips in the time that it takes to gather a row, and a page's or a blob's.
_ROW_COST, _COMPLEX_ROW_COST = 1 << 11, 1 << 14


def narrowed(source: Source, columns: Any) -> Source:
    """A source that reads only `columns`, which are named as for `open`."""
    if columns is None:
        return source
    listed = isinstance(columns, Iterable) and not isinstance(columns, str)
    wanted = list(columns) if listed else [columns]
    kept = nest.names_under(source.spec, wanted)
    if len(kept) == len(source.columns):
        return source
    if isinstance(source, Select):
        return Select(narrowed(source.source, wanted), source.picks)
    if isinstance(source, Concat):
        return Concat([narrowed(part, wanted) for part in source.parts])
    assert isinstance(source, Reader)  # any other source has one column
    pairs = zip(source.columns, source.stored_names, strict=True)
    stored = [stored for name, stored in pairs if name in kept]
    return Reader(source.root, source.manifest, stored, source.mmap)


def batches(source: Source, schema: Any, start: int, stop: int, step: int) -> Iterator[Any]:
    """Some elements as record batches of at most `step` rows. None spans two shards."""
    for first in range(start, stop, step):
        for flat in _flat(source, first, min(first + step, stop)):
            arrays = _by_column(source, arrow_out.opened, flat.columns, source.columns.values())
            yield arrow_out.batch_of(schema, source.spec, arrays)


def _flat(source: Source, start: int, stop: int) -> Iterator[Any]:
    """Some elements as record batches with an array from `array_of` for each column."""
    if isinstance(source, Concat):
        spans = [
            (source.parts[n], first, last) for n, first, last in source.runs.cover(start, stop)
        ]
        if all(part.signature == source.signature for part, _, _ in spans):
            for span in spans:
                yield from _flat(*span)
            return
    if isinstance(source, Select) and not consecutive(source.picks[start:stop]):
        picks = as_array(source.picks[start:stop])
        forms = {column.form for column in source.columns.values()}
        cost = _COMPLEX_ROW_COST if forms & {"arrow", "blob"} else _ROW_COST
        if np.ptp(picks) < len(picks) + source.step(cost * len(picks)):
            with suppress(SpecError):  # the row that Arrow cannot hold may be one to skip
                yield _scanned(source.source, picks)
                return
    for chunks in source.chunks(start, stop):
        arrays = _by_column(source, arrow_out.array_of, chunks)
        yield pa.RecordBatch.from_arrays(arrays, list(source.columns))


def _scanned(source: Source, picks: Array) -> Any:
    """Elements that lie close together, taken from stretches with no Python object for each."""

    def take(picks: Array) -> Any:
        low = int(picks.min())
        return taken(list(_flat(source, low, int(picks.max()) + 1)), picks - low)

    def taken(found: list[Any], rows: Array) -> Any:
        whole = pa.concat_batches(found) if len(found) > 1 else found[0]
        return whole.take(arrow_arrays.from_numbers(rows))

    if np.ptp(picks) < (step := source.step(_SCAN_STEP)):
        return take(picks)
    stretches = (picks // step).astype(np.min_scalar_type(source.count // step))  # sorts quicker
    shares = [places for _, places in group(stretches)]
    order = np.empty_like(picks)
    order[np.concatenate(shares)] = np.arange(len(picks))
    return taken([take(picks[places]) for places in shares], order)


def _by_column(source: Source, convert: Callable[..., Any], *inputs: Iterable[Any]) -> list[Any]:
    """`map`, with errors that name the column."""
    arrays = []
    for name, *own in zip(source.columns, *inputs, strict=True):
        try:
            arrays.append(convert(*own))
        except SpecError as error:
            raise SpecError(f"column {name!r}: {error}") from None
        except ValueError as error:
            raise CorruptError(f"a row of column {name!r} is impossible: {error}") from None
    return arrays


def table(source: Source, columns: Any, extensions: bool) -> Any:
    """`Dataset.to_arrow`."""
    source = narrowed(source, columns)
    schema = arrow_types.schema_of(source.spec, source.metadata, extensions)
    found = batches(source, schema, 0, source.count, source.step(_TABLE_STEP))
    return pa.Table.from_batches(list(found), schema)


def reader(source: Source, columns: Any, batch_size: int | None, extensions: bool) -> Any:
    """`Dataset.to_arrow_reader`."""
    source = narrowed(source, columns)
    schema = arrow_types.schema_of(source.spec, source.metadata, extensions)
    step = source.step() if batch_size is None else whole("batch_size", batch_size, 1)
    return pa.RecordBatchReader.from_batches(schema, batches(source, schema, 0, source.count, step))


def write(intake: Intake, data: Any, enforced: bool) -> None:
    """Add the rows of a table, batch or stream: all of them, or after an error none."""
    schema, stream, _ = arrow_batches.open_stream(data)
    start = intake.mark()
    try:
        for batch in arrow_batches.resized(schema, stream):
            chunks = arrow_in.chunks_of(batch, intake.spec, enforced)
            if intake.spec is not None and (places := arrow_in.outgrown(intake.spec, chunks)):
                start = _rewrite(intake, _written(intake, places, enforced), places, start[0])
            intake.write_batch(chunks, owned=isinstance(data, arrow_batches.Owned))
    except BaseException:
        intake.rewind(start)
        raise


def _written(intake: Intake, places: Places, enforced: bool) -> Reader:
    """The rows so far, if they may still be given another spec."""
    if not enforced:
        manifest = Manifest.empty(intake.spec, "").appended(intake.sink.flush(), intake.spec)
        if manifest.count == intake.count:
            return Reader(intake.sink.root, manifest, mmap=False)
    path, type = next(iter(places.items()))
    raise SpecError(
        f"the batch at element {intake.count}, column {'/'.join(map(str, path))!r}: a null struct, "
        f"or a null within a list, does not fit {'the spec' if enforced else 'what is committed'}; "
        f"write the dataset with a spec that has the Arrow type {type} there"
    )


def _rewrite(intake: Intake, written: Reader, places: Places, marked: int) -> Moment:
    """Start over with Arrow pages in these places. Returns the new mark for `marked` elements.

    A null struct, or a null within a list, has no native form, and Arrow's schemas seldom say that
    none will come. The rows are read back from their shards, since a stream cannot be read twice.
    """

    def copy(start: int, stop: int) -> None:
        for chunks in written.chunks(start, stop):
            intake.write_batch(_paged(written.nest(iter(chunks)), (), places, chunks[0].count))

    intake.sink.release()
    try:
        intake.rewind((0, None, intake.sink.mark()))
        copy(0, marked)
        mark = intake.mark()
        copy(marked, written.count)
        return mark
    except (SpecError, pa.ArrowException) as error:  # no SpecError, which lets the writer go on
        raise FormatError(f"cannot make room for a null in the elements so far: {error}") from error
    finally:
        for name in written.manifest.shard_names:
            with suppress(Error):  # a later clean gets it
                versions.shard_file(written.root, name).delete()


def _paged(node: Any, path: tuple[Any, ...], places: Places, count: int) -> Any:
    if path in places:
        array = arrow_out.as_type(node, places[path], count)
        return Chunk(Column(array.type, optional=bool(array.null_count)), count, array)
    if (children := nest.children(node)) is None:
        return node
    found = {key: _paged(child, (*path, key), places, count) for key, child in children.items()}
    return getattr(node, "_make", tuple)(found.values()) if isinstance(node, tuple) else found
