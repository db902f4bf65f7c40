"""Reads a source as Arrow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_types, nest
from colsnap.codecs.aliases import ColumnNames
from colsnap.codecs.arrow import outward as arrow_out
from colsnap.codecs.arrow_arrays import from_numbers
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import CorruptError, SpecError
from colsnap.index.keys import whole
from colsnap.index.picks import as_array, consecutive, within
from colsnap.index.runs import group
from colsnap.views.concat import Concat
from colsnap.views.select import Select

_TABLE_STEP = 1 << 30  # some Arrow types count a batch's items in 32 bits
_SCAN_STEP = 1 << 25
# How many bytes a scan skips in the time that it takes to gather a row, and a page's or a blob's.
_ROW_COST, _COMPLEX_ROW_COST = 1 << 11, 1 << 14


def narrowed(source: Source, columns: ColumnNames | None) -> Source:
    """A source that reads only `columns`, which are named as for `open`."""
    if columns is None:
        return source
    return source.only(nest.names_under(source.spec, nest.listed(columns)))


def batches(source: Source, schema: pa.Schema, start: int, stop: int, step: int) -> Iterator[Any]:
    """Some elements as record batches of at most `step` rows."""
    reordered = _reorders(source)
    for first in range(start, stop, step):
        last = min(first + step, stop)
        found = _flat(source, first, last)
        if reordered:
            with suppress(SpecError):  # a row that Arrow cannot hold may be one that is skipped
                found = iter([_taken(source, np.arange(first, last))])
        for flat in found:
            arrays = _by_column(source, arrow_out.opened, flat.columns, source.columns.values())
            yield arrow_out.batch_of(schema, source.spec, arrays)


def _flat(source: Source, start: int, stop: int) -> Iterator[Any]:
    """Some elements as record batches with an array from `array_of` for each column."""
    for chunks in source.chunks(start, stop):
        arrays = _by_column(source, arrow_out.array_of, chunks)
        yield pa.RecordBatch.from_arrays(arrays, list(source.columns))


def _reorders(source: Source) -> bool:
    if isinstance(source, Select):
        return consecutive(source.picks) is None or _reorders(source.source)
    return isinstance(source, Concat) and any(map(_reorders, source.parts))


def _taken(source: Source, picks: Array) -> Any:
    """`_flat` for any elements. Arrow takes them from a scan, unless they lie far apart."""
    if isinstance(source, Select):
        return _taken(source.source, as_array(within(source.picks, picks)))
    low, high, step = int(picks.min()), int(picks.max()) + 1, source.step(_SCAN_STEP)
    costly = any(column.stored_as in ("arrow", "blob") for column in source.columns.values())
    skippable = source.step(len(picks) * (_COMPLEX_ROW_COST if costly else _ROW_COST))
    if isinstance(source, Concat) and all(p.signature == source.signature for p in source.parts):
        shares = source.route.shares(picks)
    elif high - low > len(picks) + skippable:
        return _joined(_flat(Select(source, picks), 0, len(picks)))
    elif high - low <= max(step, 2 * len(picks)):
        return _joined(_flat(source, low, high)).take(from_numbers(picks - low))
    else:
        stretches = (picks // step).astype(np.min_scalar_type(high // step))  # these sort quickest
        shares = [(source, places, picks[places]) for _, places in group(stretches)]
    found = _joined(_taken(part, own) for part, _, own in shares)
    if len(shares) == 1:
        return found
    order = np.empty_like(picks)
    order[np.concatenate([places for _, places, _ in shares])] = np.arange(len(picks))
    return found.take(from_numbers(order))


def _joined(found: Iterable[Any]) -> Any:
    first, *rest = found
    return pa.concat_batches([first, *rest]) if rest else first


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


def table(source: Source, columns: ColumnNames | None, extensions: bool) -> Any:
    """`Dataset.to_arrow`."""
    source = narrowed(source, columns)
    schema = arrow_types.schema_of(source.spec, source.metadata, extensions)
    found = batches(source, schema, 0, source.count, source.step(_TABLE_STEP))
    return pa.Table.from_batches(list(found), schema)


def reader(
    source: Source, columns: ColumnNames | None, batch_size: int | None, extensions: bool
) -> Any:
    """`Dataset.to_arrow_reader`."""
    source = narrowed(source, columns)
    schema = arrow_types.schema_of(source.spec, source.metadata, extensions)
    step = source.step() if batch_size is None else whole("batch_size", batch_size, 1)
    return pa.RecordBatchReader.from_batches(schema, batches(source, schema, 0, source.count, step))
