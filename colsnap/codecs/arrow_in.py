"""Arrow arrays as chunks: of native columns where those keep every value, and else of pages."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_items, arrow_out, arrow_plain, fit, nest, rows
from colsnap.codecs.arrow_plain import FIXED_TENSOR, VARIABLE_TENSOR, alike
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import EMPTY, NONE, UNTYPED, Column
from colsnap.codecs.stage import Misfit, encode_rows
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError

LEAVE_OUT = "to leave it out, name the others with columns= (--columns)"

_column = lru_cache(maxsize=4096)(Column)


def mark_of(holder: Any) -> dict[str, Any]:
    """What `arrow_out` noted on a field or a schema. Not to be changed."""
    text = (holder.metadata or {}).get(arrow_out.MARK)
    return _parse_mark(text) if text else {}


@lru_cache(maxsize=4096)
def _parse_mark(text: bytes) -> dict[str, Any]:
    try:
        mark = dict(json.loads(text))
        if not isinstance(mark.get("metadata", {}), dict):
            raise TypeError
        if mark.get("tuple") is not None:
            nest.named_tuple(mark["tuple"], ())
        return mark | {"column": Column.from_json(mark["column"])} if "column" in mark else mark
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError):
        raise SpecError(f"the colsnap metadata of a field is damaged: {text!r:.100}") from None


def refuse_duplicates(names: list[str]) -> None:
    """Raise if two fields have one name."""
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise SpecError(f"{count} columns are named {name!r}; rename them, or, {LEAVE_OUT}")


def chunks_of(batch: Any, spec: Any, enforced: bool) -> Any:
    """A record batch as a nest of chunks. `spec`, if there is one yet, settles what is open."""
    schema, mark = batch.schema, mark_of(batch.schema)
    if batch.num_columns == 1 and (mark.get("leaf") or isinstance(spec, Column)):
        return node_of(batch.column(0), schema.field(0), spec, enforced, schema.names[0])
    return _branch(batch.columns, list(schema), mark, spec, enforced, "")


def _branch(
    arrays: list[Any], fields: list[Any], mark: dict[str, Any], spec: Any, enforced: bool, path: str
) -> Any:
    refuse_duplicates([path + field.name for field in fields])
    wanted = {str(key): child for key, child in (nest.children(spec) or {}).items()}
    children = {}
    for array, field in zip(arrays, fields, strict=True):
        name = field.name
        numbered = mark_of(field).get("integer_key") and name.removeprefix("-").isdecimal()
        child = node_of(array, field, wanted.get(name), enforced, path + name)
        children[int(name) if numbered else name] = child
    if "tuple" not in mark:
        return children
    if mark["tuple"] is None:
        return tuple(children.values())
    return nest.named_tuple(mark["tuple"], tuple(children))._make(children.values())


def node_of(array: Any, field: Any, spec: Any, enforced: bool, name: str) -> Any:
    """An array as a chunk, or as a nest of them if it is a struct without nulls."""
    mark, type = mark_of(field), array.type
    if not isinstance(spec, Column) and "column" not in mark:
        if types.is_null(type) and ("tuple" in mark or "dict" in mark):
            return _branch([], [], mark, None, enforced, name)
        if types.is_null(type) and isinstance(spec, dict) and spec:  # structs, all of them null
            type = arrow_plain.plain_type(pa.struct(arrow_out.schema_of(spec, {}, False)))
            array = pa.nulls(len(array), type)
        branches = types.is_struct(type) and type.num_fields and not array.null_count
        if branches and arrow_plain.EXTENSION_NAME not in (field.metadata or {}):
            return _branch(array.flatten(), list(type), mark, spec, enforced, f"{name}/")
    column = spec if isinstance(spec, Column) else UNTYPED
    return chunk_of(array, column, enforced, name, field)


def chunk_of(array: Any, wanted: Column, enforced: bool, name: str, field: Any = None) -> Chunk:
    """An array as a chunk that may share its memory: of the column `wanted`, if its rows allow."""
    field = pa.field("", array.type) if field is None else field
    try:
        arrow_plain.check_storable(field, any_extension=enforced)
        array = arrow_plain.plain(array)
        array.validate(full=True)  # Parquet's reader passes text that is no UTF-8
        marked = mark_of(field).get("column")
        if marked and not alike(arrow_out.storage_type(marked), array.type):
            marked = None  # the values were changed, and the metadata was left behind
        paged = next((c for c in (wanted, marked) if c and c.kind == "arrow"), None)
        if paged is None or types.is_null(array.type):
            chunk = _native(getattr(array, "storage", array), field, marked, wanted)
            if chunk is not None:
                return _retyped(chunk, wanted) if enforced else chunk
        return _paged(array, paged)
    except (SpecError, pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise SpecError(f"column {name!r}: {error}; {LEAVE_OUT}") from None


def _paged(array: Any, column: Column | None) -> Chunk:
    if column and array.type != column.dtype and alike(array.type, column.dtype):
        array = array.cast(column.dtype)
    has_times = any(word in str(array.type) for word in ("time", "date", "duration"))
    for part in arrow_plain.parts(array) if has_times else ():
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
    numbers = arrow_items.decode(times.view(dtype), dtype)
    for at in (numbers.argmin(), numbers.argmax()):
        try:
            times[int(at)].as_py()
        except OverflowError:
            raise SpecError(f"Python cannot hold the {times.type} value {numbers[at]}") from None
        except (ValueError, LookupError):
            raise SpecError(f"Python does not know the zone of {times.type}") from None


def _native(array: Any, field: Any, marked: Column | None, wanted: Column) -> Chunk | None:
    valid, count = arrow_items.validity(array), len(array)
    if types.is_null(array.type):
        column = UNTYPED if not count and marked != NONE else NONE
        return Chunk(column, count, np.empty(0, np.uint8), valid=np.zeros(count, bool))
    nats = valid is not None and marked is not None and arrow_out.nat_is_null(marked)
    chunk = _present(array if valid is None else array.drop_null(), field, marked, wanted)
    if chunk is not None and valid is not None:
        chunk = _spread(chunk, valid)
        if nats:
            chunk.values.view(np.int64)[~valid] = arrow_items.NAT
            chunk = Chunk(replace(chunk.column, optional=False), count, chunk.values)
    if chunk is None or marked is None:
        return chunk
    return fit.conform(chunk, marked.join(chunk.column) or chunk.column)


def _spread(chunk: Chunk, valid: Array) -> Chunk:
    """The rows of `chunk` in the places where `valid` is set, and None in the others."""

    def spread(present: Array) -> Array:
        every = np.zeros((len(valid), *present.shape[1:]), present.dtype)
        every[valid] = present
        return every

    column, values, offsets = replace(chunk.column, optional=True), chunk.values, chunk.offsets
    if offsets is not None:
        offsets = offsets_of(spread(np.diff(offsets)))
    elif column.row_items:
        values = spread(values.reshape(-1, column.row_items) if column.dims else values).ravel()
    shapes = None if chunk.shapes is None else spread(chunk.shapes)
    return Chunk(column, len(valid), values, offsets, shapes, valid)


def _present(array: Any, field: Any, marked: Column | None, wanted: Column) -> Chunk | None:
    """Rows that are not null, or None if no native column holds them."""
    extension, options = arrow_plain.extension_of(field)
    if extension.startswith("arrow.") and extension not in (
        FIXED_TENSOR,
        VARIABLE_TENSOR,
        "arrow.json",
    ):
        return None
    if not marked and wanted.kind == "ragged" and alike(arrow_out.storage_type(wanted), array.type):
        marked = wanted
    if marked and marked.form == "blob" and marked.dtype != "variant":
        return _blobs(array, replace(marked, optional=False))
    dtype, count = marked.dtype if marked else None, len(array)
    if extension == VARIABLE_TENSOR or (marked and types.is_struct(array.type)):
        return _variable_tensors(array, options, marked)
    hint = tuple(options.get("shape") or (marked or wanted).dims)
    peeled = _peel(array, hint)
    if peeled is None:
        return None
    items, dims, lengths = peeled
    if types.is_null(items.type) and len(dims) == 1:
        return Chunk(EMPTY, count, np.empty(0, np.uint8))
    if (dtype := dtype or arrow_items.dtype_of(items.type)) is None:
        return None
    if dtype in arrow_items.STRINGS and not dims:
        return Chunk(_column(dtype), count, *arrow_items.string_parts(items))
    if extension == FIXED_TENSOR or (marked and types.is_fixed_size_list(array.type)):
        dims = hint
    values = arrow_items.decode(items, dtype)
    if extension == FIXED_TENSOR and (order := options["permutation"]):
        tensors = values.reshape(count, *dims).transpose(0, *(axis + 1 for axis in order))
        values, dims = tensors.ravel(), tensors.shape[1:]
    if lengths is None:
        return _tensors(_column(dtype, dims), count, values, None)
    shapes = np.column_stack([lengths, *(np.full(count, size) for size in dims[1:])])
    return _tensors(_column(dtype, dims), count, values, shapes.astype(np.int64, copy=False))


def _peel(array: Any, hint: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], Array | None] | None:
    """The items within lists, the lists' sizes, and the outermost's lengths if it has no size.

    A list has a size if its type says so, or if each is as long as `hint` says.
    """
    dims: list[int | None] = []
    outer = None
    while True:
        if types.is_fixed_size_list(array.type):
            dims.append(array.type.list_size)
        elif arrow_plain.is_list(array.type):
            lengths = np.diff(arrow_items.offsets_in(array))
            size = hint[len(dims)] if len(dims) < len(hint) else None
            if size is None or np.count_nonzero(lengths != size):
                if dims:
                    return None
                size, outer = None, lengths
            dims.append(size)
        else:
            break
        array = array.flatten()
        if array.null_count:
            return None
    return array, tuple(dims), outer


def _variable_tensors(array: Any, options: dict[str, Any], marked: Column | None) -> Chunk | None:
    if (order := options.get("permutation")) and order != sorted(order):
        raise SpecError(f"a {VARIABLE_TENSOR} with a permutation cannot be kept exactly")
    data, sizes = array.flatten()
    dtype = marked.dtype if marked else arrow_items.dtype_of(data.type.value_type)
    if dtype is None or _has_nulls(array):
        return None
    rank = sizes.type.list_size
    shapes = arrow_items.decode(sizes.flatten(), "int32").reshape(len(array), rank).astype(np.int64)
    dims = marked.dims if marked else tuple(options.get("uniform_shape") or [None] * rank)
    column = Column(dtype, dims)
    try:
        rows.check_shapes(column, shapes)
    except ValueError as error:
        raise SpecError(error) from None
    if not np.array_equal(shapes.prod(1, dtype=float), np.diff(arrow_items.offsets_in(data))):
        raise SpecError("a tensor's shape disagrees with the number of its items")
    values = arrow_items.decode(data.flatten(), dtype)
    return _tensors(column, len(array), values, shapes if None in column.dims else None)


def _tensors(column: Column, count: int, values: Array, shapes: Array | None) -> Chunk:
    """A chunk from items end to end, and from each row's shape unless the column fixes it."""
    if shapes is None and column.form == "numbers":
        return Chunk(column, count, values)
    if shapes is None:
        shapes = np.tile(np.array(column.dims, np.int64), (count, 1))
    offsets = offsets_of(math.prod(shapes.T, start=np.ones(count, np.int64)))
    if column.form == "numbers":
        return Chunk(column, count, values, offsets, shapes if column.stores_shapes else None)
    from colsnap.codecs import blobs

    encoded = [
        blobs.encode(values[start : start + math.prod(shape)].reshape(shape), column)
        for start, shape in zip(offsets.tolist(), shapes.tolist(), strict=False)
    ]
    data = np.frombuffer(b"".join(encoded), np.uint8)
    return Chunk(column, count, data, offsets_of(list(map(len, encoded))))


def _blobs(array: Any, column: Column) -> Chunk | None:
    from colsnap.codecs import arrow_blobs

    try:
        return None if _has_nulls(array) else encode_rows(arrow_blobs.decode(array, column), column)
    except (Misfit, ValueError):
        raise SpecError(f"a row is not the {column} that it is said to be") from None


def _has_nulls(array: Any) -> bool:
    return any(part.null_count for part in arrow_plain.parts(array))


def _retyped(chunk: Chunk, wanted: Column) -> Chunk:
    """The chunk in the dtype that a spec asks for, if that keeps each of its numbers."""
    own, dtype = chunk.values.dtype, wanted.item_dtype
    numbers = chunk.column.form == wanted.form == "numbers" and {own.kind, dtype.kind} <= set("iuf")
    if not numbers or chunk.column.dtype == wanted.dtype:
        return chunk
    with np.errstate(all="ignore"):
        values = chunk.values.astype(dtype)
        kept = np.array_equal(values.astype(own), chunk.values, equal_nan=True)
    if not kept or not np.array_equal(values < 0, chunk.values < 0):
        raise SpecError(f"expected {wanted}, found {own} values that it cannot hold exactly")
    return replace(chunk, column=replace(chunk.column, dtype=wanted.dtype), values=values)


def outgrown(spec: Any, batch: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The places where nulls in `batch` need pages but `spec` is native, with the pages' types."""
    expected = nest.children(spec)
    if not isinstance(batch, Chunk):
        children = nest.children(batch) or {}
        return {
            place: type
            for key in (expected or {}).keys() & children.keys()
            for place, type in outgrown((expected or {})[key], children[key], (*path, key)).items()
        }
    if batch.column.form != "arrow" or (expected is None and spec.form in ("arrow", "untyped")):
        return {}
    array = batch.values
    empty = node_of(array[:0], pa.field("", array.type), spec, False, "")
    try:  # otherwise the types differ, which the writer will report
        nest.join_specs(spec, nest.map_leaves(lambda chunk: chunk.column, empty))
    except SpecError:
        return {}
    return {path: array.type} if _has_nulls(array) else {}
