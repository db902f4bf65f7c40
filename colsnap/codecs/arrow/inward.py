"""Arrow arrays as chunks: of native columns where those keep every value, and else of pages."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_arrays, arrow_types, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow import blobs as arrow_blobs
from colsnap.codecs.arrow_arrays import from_numbers, has_nulls, to_lists, to_numbers
from colsnap.codecs.arrow_types import (
    FIXED_TENSOR,
    JSON_TEXT,
    VARIABLE_TENSOR,
    alike,
    mark_of,
    storage_type,
)
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import EMPTY, JSON, NONE, UNTYPED, Column, cached_column
from colsnap.codecs.forms import fit, meaning
from colsnap.codecs.protobuf import arrays
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError

_NATIVE_EXTENSIONS = (FIXED_TENSOR, VARIABLE_TENSOR, JSON_TEXT)
# The rows so far may be JSON's text, as release 0.2.0 converted it, or strings like any other.
_TEXT_OR_VALUES = (
    'it is str so far, and now JSON; a spec of str there adds the text, and one of "json" adds '
    "the values and keeps the earlier rows as strings"
)


def chunks_of(batch: pa.RecordBatch, spec: Spec | None, enforced: bool) -> Any:
    """A record batch as a nest of chunks. `spec`, if there is one yet, settles what is open."""
    schema, mark = batch.schema, mark_of(batch.schema)
    if batch.num_columns == 1 and (mark.get("leaf") or isinstance(spec, Column)):
        return node_of(batch.column(0), schema.field(0), spec, enforced, schema.names[0])
    return _branch(batch.columns, list(schema), mark, spec, enforced, "")


def _branch(
    columns: list[Any],
    fields: list[Any],
    mark: dict[str, Any],
    spec: Spec | None,
    enforced: bool,
    path: str,
) -> Any:
    arrow_types.refuse_duplicates([path + field.name for field in fields])
    wanted = {str(key): child for key, child in (nest.children(spec) or {}).items()}
    children = {}
    for array, field in zip(columns, fields, strict=True):
        name = field.name
        numbered = mark_of(field).get("integer_key") and name.removeprefix("-").isdecimal()
        child = node_of(array, field, wanted.get(name), enforced, path + name)
        children[int(name) if numbered else name] = child
    if "tuple" not in mark:
        return children
    if mark["tuple"] is None:
        return tuple(children.values())
    return nest.named_tuple(mark["tuple"], tuple(children))._make(children.values())


def node_of(array: pa.Array, field: pa.Field, spec: Spec | None, enforced: bool, name: str) -> Any:
    """An array as a chunk, or as a nest of them if it is a struct without nulls."""
    mark, type = mark_of(field), array.type
    if not isinstance(spec, Column) and "column" not in mark:
        if types.is_null(type) and ("tuple" in mark or "dict" in mark):
            return _branch([], [], mark, None, enforced, name)
        if types.is_null(type) and isinstance(spec, dict) and spec:  # structs, all of them null
            type = arrow_types.plain_type(pa.struct(arrow_types.schema_of(spec, {}, False)))
            array = pa.nulls(len(array), type)
        branches = types.is_struct(type) and type.num_fields and not array.null_count
        if branches and arrow_types.EXTENSION_NAME not in (field.metadata or {}):
            return _branch(array.flatten(), list(type), mark, spec, enforced, f"{name}/")
    column = spec if isinstance(spec, Column) else UNTYPED
    return chunk_of(array, column, enforced, name, field)


def chunk_of(
    array: pa.Array, wanted: Column, enforced: bool, name: str, field: Any = None
) -> Chunk:
    """An array as a chunk that may share its memory: of the column `wanted`, if its rows allow."""
    field = pa.field("", array.type) if field is None else field
    try:
        arrow_types.check_storable(field, any_extension=enforced)
        array = arrow_arrays.plain(array)
        array.validate(full=True)  # Parquet's reader passes text that is no UTF-8
        marked = mark_of(field).get("column")
        if marked and not alike(storage_type(marked), array.type):
            marked = None  # the values were changed, and the metadata was left behind
        if not marked and arrow_types.extension_of(field)[0] == JSON_TEXT:
            marked = JSON
            if wanted.dtype == "str" and not enforced:
                raise SpecError(_TEXT_OR_VALUES)
        paged = next((c for c in (wanted, marked) if c and c.kind == "arrow"), None)
        # Lists and dicts in pages are joined by JSON's values, never by its text.
        is_values = marked and marked.is_json and paged and not alike(paged.dtype, array.type)
        if paged is None or is_values or types.is_null(array.type):
            chunk = _native(getattr(array, "storage", array), field, marked and marked.bare, wanted)
            if chunk is not None:
                as_text = enforced and marked and marked.is_json and wanted.dtype == "str"
                chunk = meaning.restored(chunk, marked) if marked and not as_text else chunk
                return _retyped(chunk, wanted) if enforced else chunk
        return _paged(array, paged)
    except (SpecError, ValueError, IndexError, pa.ArrowTypeError, NotImplementedError) as error:
        raise SpecError(f"column {name!r}: {error}; {arrow_types.LEAVE_OUT}") from None


def _paged(array: pa.Array, column: Column | None) -> Chunk:
    if column and array.type != column.dtype and alike(array.type, column.dtype):
        array = array.cast(column.dtype)
    has_times = any(word in str(array.type) for word in ("time", "date", "duration"))
    for part in arrow_arrays.parts(array) if has_times else ():
        if types.is_temporal(part.type) and not types.is_interval(part.type):
            _check_times(part.drop_null())
    optional = bool(array.null_count or (column and column.optional))
    return Chunk(Column(array.type, optional=optional), len(array), array)


def _check_times(times: Any) -> None:
    """Raise unless Python's types hold these, since that is how a page's rows are read."""
    if times.type == pa.time64("ns") and times != times.cast("time64[us]", False).cast(times.type):
        raise SpecError("Python's times cannot hold the nanoseconds of this time64[ns]")
    if not len(times) or getattr(times.type, "unit", None) == "ns":  # which is always in range
        return
    dtype = f"int{times.type.bit_width}"
    numbers = to_numbers(times.view(dtype), dtype)
    for at in (numbers.argmin(), numbers.argmax()):
        try:
            times[int(at)].as_py()
        except OverflowError:
            raise SpecError(f"Python cannot hold the {times.type} value {numbers[at]}") from None
        except (ValueError, LookupError):
            raise SpecError(f"Python does not know the zone of {times.type}") from None


def _native(
    array: pa.Array, field: pa.Field, marked: Column | None, wanted: Column
) -> Chunk | None:
    """The rows as a native column, or None if there is none that holds them."""
    valid, count = arrow_arrays.validity(array), len(array)
    if types.is_null(array.type):
        column = UNTYPED if not count and marked != NONE else NONE
        return Chunk(column, count, np.empty(0, np.uint8), valid=np.zeros(count, bool))
    extension, options = arrow_types.extension_of(field)
    if extension.startswith("arrow.") and extension not in _NATIVE_EXTENSIONS:
        return None
    if not marked and wanted.kind == "ragged" and alike(storage_type(wanted), array.type):
        marked = wanted
    if marked and marked.stored_as == "blob" and marked.dtype != "variant":
        chunk = _blobs(array, valid, replace(marked, optional=False))
    elif extension == VARIABLE_TENSOR or (marked and types.is_struct(array.type)):
        chunk = _variable_tensors(array, valid, options, marked)
    else:
        chunk = _lists(array, valid, options, marked, wanted)
    if chunk is None:
        return None
    if valid is not None and marked and arrow_types.nat_is_null(marked):
        chunk.values.view(np.int64)[~valid] = arrow_arrays.NAT
    elif valid is not None:
        chunk = replace(chunk, column=replace(chunk.column, optional=True), valid=valid)
    return fit.conform(chunk, marked.join(chunk.column) or chunk.column) if marked else chunk


def _lists(
    array: pa.Array, valid: Array | None, options: Any, marked: Column | None, wanted: Column
) -> Chunk | None:
    """Scalars within any number of lists, of which only the outermost may vary in length."""
    hint, count = tuple(options.get("shape") or (marked or wanted).dims), len(array)
    if (peeled := _peel(array, hint)) is None:
        return None
    items, dims, offsets = peeled
    if types.is_null(items.type) and len(dims) == 1:
        return Chunk(EMPTY, count, np.empty(0, np.uint8))
    if (dtype := marked.dtype if marked else arrow_types.dtype_of(items.type)) is None:
        return None
    if not dims and dtype in arrow_types.STRINGS:
        return Chunk(cached_column(dtype), count, *to_lists(items))
    if not dims:
        return Chunk(cached_column(dtype), count, _zeroed(to_numbers(items, dtype), valid))
    if "permutation" in options or (marked and types.is_fixed_size_list(array.type)):
        dims = hint  # a tensor, in one flat list
    if (order := options.get("permutation")) and order != sorted(order):
        places = np.arange(len(items)).reshape(-1, *dims).transpose(0, *(a + 1 for a in order))
        items, dims = items.take(from_numbers(places.ravel())), places.shape[1:]
    column = cached_column(dtype, dims)
    if column.stored_as == "numbers" and len(dims) == 1 and offsets is not None:
        return Chunk(column, count, to_numbers(items, dtype), offsets)
    shapes = np.tile([size or 0 for size in dims], (count, 1))
    if offsets is not None:
        shapes[:, 0] = np.diff(offsets)
    return _tensors(column, items, shapes if valid is None else shapes[valid], valid)


def _peel(
    array: pa.Array, hint: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...], Array | None] | None:
    """The items within lists, the lists' sizes, and the outermost's offsets if it has no size.

    A list has a size if its type says so, or if each is as long as `hint` says.
    """
    dims: list[int | None] = []
    outer = None
    while arrow_types.is_list(array.type) or types.is_fixed_size_list(array.type):
        if types.is_fixed_size_list(array.type):
            size, items = array.type.list_size, array.flatten()
        else:
            items, offsets = to_lists(array)
            size = hint[len(dims)] if len(dims) < len(hint) else None
            nulls = array.null_count if size else 0  # which have no items, and so differ too
            if size is None or np.count_nonzero(np.diff(offsets) != size) > nulls:
                if dims:
                    return None
                size, outer = None, offsets
        if items.null_count:
            return None
        array, dims = items, [*dims, size]
    return array, tuple(dims), outer


def _variable_tensors(
    array: pa.Array, valid: Array | None, options: Any, marked: Column | None
) -> Chunk | None:
    if (order := options.get("permutation")) and order != sorted(order):
        raise SpecError(f"a {VARIABLE_TENSOR} with a permutation cannot be kept exactly")
    present = array if valid is None else array.drop_null()
    data, sizes = present.flatten()
    dtype = marked.dtype if marked else arrow_types.dtype_of(data.type.value_type)
    if dtype is None or not sizes.type.list_size or has_nulls(present):
        return None
    (items, offsets), rank = to_lists(data), sizes.type.list_size
    shapes = to_numbers(sizes.flatten()).reshape(len(present), rank)
    dims = marked.dims if marked else tuple(options.get("uniform_shape") or [None] * rank)
    column = Column(dtype, dims)
    column.check_shapes(shapes)
    if not np.array_equal(arrays.counts_of(shapes), np.diff(offsets)):
        raise SpecError("a tensor's shape disagrees with the number of its items")
    return _tensors(column, items, shapes, valid)


def _tensors(column: Column, items: Any, shapes: Array, valid: Array | None) -> Chunk:
    """A chunk from the items and the shapes of those rows that are not null."""
    offsets = offsets_of(reduce(np.multiply, shapes.T))
    tensors = arrays.Arrays(column.dtype, shapes, arrow_blobs.flat(items, column.dtype), offsets)
    return arrays.to_chunk(column, [tensors]).spread(valid)


def _blobs(array: pa.Array, valid: Array | None, column: Column) -> Chunk | None:
    if has_nulls(present := array if valid is None else array.drop_null()):
        return None
    try:
        return arrow_blobs.from_arrow(present, column).spread(valid)
    except ValueError as error:
        raise SpecError(f"a row is not the {column} that it is said to be: {error}") from None


def _zeroed(values: Array, valid: Array | None) -> Array:
    """Scalars without whatever lay under their nulls."""
    if valid is None:
        return values
    bits: Array = values[:, None].view(f"u{min(8, values.itemsize)}") * valid[:, None]
    return bits.view(values.dtype).ravel()


def _retyped(chunk: Chunk, wanted: Column) -> Chunk:
    """The chunk in the dtype that a spec asks for, if that keeps each of its numbers."""
    own, dtype = chunk.values.dtype, wanted.item_dtype
    numbers = chunk.column.stored_as == wanted.stored_as == "numbers" and {
        own.kind,
        dtype.kind,
    } <= set("iuf")
    if not numbers or chunk.column.dtype == wanted.dtype:
        return chunk
    values, lost = arrays.exactly(chunk.values, dtype)
    if lost is not None:
        raise SpecError(f"expected {wanted}, found {own} values that it cannot hold exactly")
    classes = chunk.column.classes if dtype.kind != "f" else None
    column = replace(chunk.column, dtype=wanted.dtype, classes=classes)
    return replace(chunk, column=column, values=values)


def outgrown(
    spec: Any, batch: pa.RecordBatch, path: tuple[Any, ...] = ()
) -> dict[tuple[Any, ...], Any]:
    """The places where nulls in `batch` need pages but `spec` is native, with the pages' types."""
    expected = nest.children(spec)
    if not isinstance(batch, Chunk):
        children = nest.children(batch) or {}
        return {
            place: type
            for key in (expected or {}).keys() & children.keys()
            for place, type in outgrown((expected or {})[key], children[key], (*path, key)).items()
        }
    if batch.column.stored_as != "arrow" or (
        expected is None and spec.stored_as in ("arrow", "untyped")
    ):
        return {}
    array = batch.values
    empty = node_of(array[:0], pa.field("", array.type), spec, False, "")
    try:  # otherwise the types differ, which the writer will report
        joined = nest.join_specs(spec, nest.map_leaves(lambda chunk: chunk.column, empty))
    except SpecError:
        return {}
    takes_any = isinstance(joined, Column) and joined.is_json
    return {path: array.type} if has_nulls(array) and not takes_any else {}
