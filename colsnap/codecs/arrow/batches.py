"""Whatever speaks Arrow, as record batches of a size that suits the writer."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap import lazy
from colsnap.codecs import arrow_arrays, arrow_types
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow import from_features, from_pandas
from colsnap.errors import SpecError

_BATCH_BYTES = 4 << 20
_COLUMN_BYTES = 64 << 10  # less of each column, and Python's work on it outweighs the copying
_MAX_JOINED = 1 << 16  # arrays; each small one costs far more memory than its values
# Types whose lists must have 32-bit offsets, as Polars, which has only 64-bit ones, spells them.
_NARROW_TENSOR = re.compile(
    rf"Extension\('(?:{arrow_types.VARIABLE_TENSOR}|datasets\.features\.features\.(Array\w+))'"
)


@dataclass(frozen=True)
class Owned:
    """A batch whose memory nobody else has, so that the writer need not take a copy."""

    batch: Any

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.batch.__arrow_c_stream__(requested_schema)


def batch_bytes(columns: Sized) -> int:
    """About how large a batch of these columns should be."""
    return min(max(_BATCH_BYTES, _COLUMN_BYTES * len(columns)), 16 * _BATCH_BYTES)


def open_stream(data: Any, spec: Spec | None = None) -> tuple[Any, Iterator[Any], int | None]:
    """The schema, the batches and, if it is known, the number of rows. See `from_features`."""
    if isinstance(data, Owned):
        return data.batch.schema, iter([data.batch]), len(data.batch)
    if lazy.is_instance(data, "datasets", "Dataset"):
        return *from_features.translated(*_of_hugging_face(data), spec, embedded), len(data)
    schema, batches, count = _open_stream(data, spec)
    return *from_features.translated(schema, batches, spec), count


def is_transformed(dataset: Any) -> bool:
    """Whether iterating a Hugging Face `Dataset` gives other values than its table has."""
    return bool(dataset.format["type"] == "custom" or dataset.format["format_kwargs"])


def _of_hugging_face(dataset: Any) -> tuple[Any, Iterator[Any]]:
    if is_transformed(dataset):
        raise SpecError("this Dataset has a transform or format options; pass it to convert")
    if not dataset.format["output_all_columns"]:
        shown = set(dataset.format["columns"])
        dataset = dataset.select_columns([name for name in dataset.column_names if name in shown])
    table = dataset.data.table
    # After `cast_column`, the table's own note may be out of date.
    noted = (table.schema.metadata or {}) | dataset.features.arrow_schema.metadata
    rows = 1 + _BATCH_BYTES * len(table) // max(1, table.get_total_buffer_size())
    tables = dataset.with_format("arrow").iter(rows)  # in its shuffled order
    return table.schema.with_metadata(noted), (b for t in tables for b in t.to_batches())


def embedded(files: pa.Array) -> Any:
    """An `Embed` that finds files as `datasets` does: on disk, in archives or on the web."""
    image = sys.modules["datasets"].Image()  # which embeds a file of any kind
    try:
        return image.embed_storage(files).flatten()[0]
    except OSError as error:
        raise SpecError(f"cannot read a file that a row names: {error}") from error


def _open_stream(data: Any, spec: Spec | None) -> tuple[Any, Iterator[Any], int | None]:
    try:
        data = _as_pyarrow(data, spec)
    except SpecError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))
        raise SpecError(
            f"this {type(data).__name__} does not convert to Arrow: {reason}"
        ) from error
    if not isinstance(data, pa.Table):
        return data.schema, iter(data), None
    return *with_pandas_index(data.schema, data.to_reader(), len(data)), len(data)


def _as_pyarrow(data: Any, spec: Spec | None) -> Any:
    """A table or a reader."""
    if isinstance(data, pa.Table | pa.RecordBatchReader):
        return data
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    if lazy.is_instance(data, "pandas", "DataFrame"):
        return from_pandas.table_of(data, spec)
    if lazy.is_instance(data, "pandas", "Series"):
        frame = data.reset_index(drop=True).to_frame(arrow_types.LONE_NAME)
        return arrow_types.lone_table(from_pandas.table_of(frame, spec).column(0))
    if lazy.is_instance(data, "polars", "DataFrame"):
        return pa.table(_polars_mended(data))
    if lazy.is_instance(data, "polars", "LazyFrame"):
        return _polars_query(data)
    if not hasattr(data, "__arrow_c_stream__"):
        return arrow_types.lone_table(one_array(data))
    if not isinstance(data, pa.ChunkedArray):
        with suppress(pa.ArrowInvalid):  # a stream of something other than structs is one column
            return pa.RecordBatchReader.from_stream(data)
        data = pa.chunked_array(data)
    return arrow_types.lone_table(data)


def _polars_query(query: Any) -> Any:
    """A reader of a lazy frame's result. The query may fail as it is planned, or as it runs."""
    with lazy.IMPORTING:
        import polars

    @contextmanager
    def reported() -> Iterator[None]:
        try:
            yield
        except (polars.exceptions.PolarsError, pa.ArrowException, OSError) as error:
            raise SpecError(f"the Polars query failed: {error}") from error

    def batches() -> Iterator[Any]:
        with reported():
            yield from reader

    with reported():
        reader = pa.RecordBatchReader.from_stream(_polars_mended(query).collect_batches())
    return pa.RecordBatchReader.from_batches(reader.schema, batches())


def _polars_mended(frame: Any) -> Any:
    """A frame, lazy or not, whose tensors have names under which pyarrow takes large lists."""
    with lazy.IMPORTING:
        import polars

    def renamed(column: Any, dtype: Any) -> Any:
        if isinstance(dtype, polars.Struct) and _NARROW_TENSOR.search(str(dtype)):
            fields = [renamed(column.struct[at], f.dtype) for at, f in enumerate(dtype.fields)]
            return column.struct.with_fields(fields)
        if not (found := _NARROW_TENSOR.match(str(dtype))):
            return column
        # The older name of Hugging Face's type is one that it no longer registers.
        name = f"datasets.features.{found[1]}" if found[1] else arrow_types.POLARS_TENSOR
        parameters = dtype.ext_storage(), dtype.ext_metadata()
        return column.ext.storage().ext.to(polars.Extension(name, *parameters))

    for at, (name, dtype) in enumerate(frame.collect_schema().items()):
        if dtype.is_object():  # Polars would hand over their addresses
            raise TypeError(f"column {name!r} holds Python objects; drop it from the frame")
        if _NARROW_TENSOR.search(str(dtype)):
            frame = frame.with_columns(renamed(polars.nth(at), dtype))
    return frame


def with_pandas_index(
    schema: pa.Schema, batches: Iterable[Any], count: int | None
) -> tuple[Any, Iterator[Any]]:
    """Add the column for a named index that pandas recorded only as a range."""
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
    except (TypeError, ValueError, LookupError):
        name = None
    if name is None or str(name) in schema.names or len(numbers) != count:
        return schema, iter(batches)

    def extended() -> Iterator[Any]:
        left = numbers
        for batch in batches:
            mine, left = left[: len(batch)], left[len(batch) :]
            column = arrow_arrays.from_numbers(np.arange(mine.start, mine.stop, mine.step))
            yield batch.append_column(str(name), column)

    return schema.append(pa.field(str(name), pa.int64())), extended()


def one_array(data: Any) -> Any:
    """An array, chunked or not, or one column of another library's, as one pyarrow array."""
    if not hasattr(data, "__arrow_c_stream__"):
        return data if isinstance(data, pa.Array) else pa.array(data)
    chunked = data if isinstance(data, pa.ChunkedArray) else pa.chunked_array(data)
    if chunked.num_chunks < 2:
        return chunked.chunk(0) if chunked.num_chunks else pa.nulls(0, chunked.type)
    try:
        encoded = "dictionary<" in str(chunked.type)  # joined, their indices could overflow
        chunks = map(arrow_arrays.plain, chunked.chunks) if encoded else chunked.chunks
        return pa.concat_arrays(chunks)
    except pa.ArrowException as error:
        raise SpecError(f"cannot join the chunks of a column ({error}); pass a table") from None


def resized(schema: pa.Schema, batches: Iterable[Any], size: int | None = None) -> Iterator[Any]:
    """The same rows in batches of about `size` bytes. There is at least one."""
    size = size or batch_bytes(schema)
    held: list[Any] = []
    total, most, empty = 0, max(64, _MAX_JOINED // max(1, len(schema))), True
    for batch in batches:
        if not (count := batch.num_rows):
            continue
        nbytes, empty = batch.get_total_buffer_size(), False
        if nbytes > size >> 8:  # it may be a slice; `nbytes` can tell, but is far slower
            nbytes = batch.nbytes
        if nbytes >= size // 2:
            yield from _joined(held)
            held, total = [], 0
            step = count if nbytes < 8 * size else max(1, 4 * size * count // nbytes)
            yield from (batch.slice(start, step) for start in range(0, count, step))
            continue
        held.append(batch)
        total += nbytes
        if total >= size or len(held) >= most:
            yield from _joined(held)
            held, total = [], 0
    yield from _joined(held)
    if empty:
        yield pa.RecordBatch.from_arrays([pa.nulls(0, t) for t in schema.types], schema=schema)


def _joined(batches: list[Any]) -> list[Any]:
    try:
        return [pa.concat_batches(batches)] if len(batches) > 1 else batches
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # dictionaries that do not merge
        return batches
