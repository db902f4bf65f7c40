"""Specs as Arrow schemas, and chunks as record batches that share their memory.

Each field carries a mark: JSON in its metadata that says what its Arrow type cannot.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_items, arrow_plain, fit, nest, pages, rows
from colsnap.codecs.arrow_items import bitmap_of, buffer_of
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.errors import SpecError

MARK = b"colsnap"
LONE_NAME = "value"  # of the field for elements that are one leaf

_MAX_INT32 = (1 << 31) - 1


def _marked(mark: dict[str, Any]) -> dict[bytes, bytes]:
    return {MARK: json.dumps(mark, separators=(",", ":")).encode()} if mark else {}


def _is_fixed(column: Column) -> bool:
    """Whether rows go in lists of fixed size. Parquet cannot read back those of size 0."""
    return 0 < (column.row_items or 0) <= _MAX_INT32


@lru_cache(maxsize=4096)
def storage_type(column: Column) -> Any:
    """The Arrow type of a column, without a tensor's extension type."""
    if column.form == "arrow":
        return column.dtype
    if column.form == "untyped":
        return pa.null() if column.shape is None else pa.large_list(pa.null())
    if column.form == "blob" and column.dtype != "variant":
        from colsnap.codecs import arrow_blobs

        return arrow_blobs.type_of(column)
    item = arrow_items.item_type(column.dtype)
    if column.form != "numbers" or not column.dims:
        return item
    if _is_fixed(column):
        return pa.list_(item, column.row_items)
    if len(column.dims) == 1:
        return pa.large_list(item)
    return pa.struct({"data": pa.list_(item), "shape": pa.list_(pa.int32(), len(column.dims))})


def nat_is_null(column: Column) -> bool:
    """Whether NaT goes out as null. Where a null means None, it keeps NumPy's number for it."""
    return column.stacks and not column.dims and column.item_dtype.kind in "mM"


def _leaf_field(name: str, column: Column, mark: dict[str, Any], extensions: bool) -> Any:
    stored = replace(column, variable_since=None, optional_since=None).to_json()
    type, metadata = storage_type(column), _marked({**mark, "column": stored})
    nullable = column.optional or nat_is_null(column) or type == pa.null()
    if extensions and column.form == "numbers" and column.dims and _is_fixed(column):
        type = pa.fixed_shape_tensor(type.value_type, column.dims)
    elif extensions and column.form == "numbers" and len(column.dims) > 1:
        # pyarrow has no constructor for this type, but knows it when it reads a schema.
        metadata[arrow_plain.EXTENSION_NAME] = arrow_plain.VARIABLE_TENSOR.encode()
        metadata[arrow_plain.EXTENSION_METADATA] = json.dumps(
            {"uniform_shape": column.dims}
        ).encode()
        message = pa.schema([pa.field(name, type, nullable, metadata)]).serialize()
        return pa.ipc.read_schema(message).field(0)
    return pa.field(name, type, nullable, metadata)


def _branch_mark(node: Any) -> dict[str, Any]:
    if isinstance(node, tuple):
        return {"tuple": type(node).__name__ if hasattr(node, "_fields") else None}
    return {} if node else {"dict": None}


def _field(key: Any, node: Any, keyed: bool, extensions: bool) -> Any:
    mark = {"integer_key": True} if keyed and isinstance(key, int) else {}
    if isinstance(node, Column):
        return _leaf_field(str(key), node, mark, extensions)
    fields = _fields(node, extensions)
    type = pa.struct(fields) if fields else pa.null()  # Parquet has no struct without fields
    return pa.field(str(key), type, not fields, _marked(mark | _branch_mark(node)) or None)


def _fields(node: Any, extensions: bool) -> list[Any]:
    keyed, children = not isinstance(node, tuple), nest.children(node) or {}
    return [_field(key, child, keyed, extensions) for key, child in children.items()]


def schema_of(spec: Any, metadata: Mapping[str, Any], extensions: bool = True) -> Any:
    """The schema of a dataset. Without `extensions`, tensors have their storage types."""
    lone = isinstance(spec, Column)
    mark = ({"leaf": True} if lone else _branch_mark(spec)) | (
        {"metadata": metadata} if metadata else {}
    )
    try:
        return pa.schema(_fields({LONE_NAME: spec} if lone else spec, extensions), _marked(mark))
    except UnicodeError as error:
        raise SpecError(f"Arrow needs column names that are valid Unicode: {error}") from None


def lone_table(array: Any) -> Any:
    """A table whose elements are the rows of one array."""
    return pa.table({LONE_NAME: array}, metadata=_marked({"leaf": True}))


def batch_of(schema: Any, spec: Any, names: list[str], chunks: list[Chunk]) -> Any:
    """A record batch from a chunk for each column of `spec`, which has these `names`."""
    count, leaves = chunks[0].count, zip(names, chunks, strict=True)
    nodes = (nest.children(spec) or {LONE_NAME: spec}).values()
    arrays = [_node(n, type, leaves, count) for n, type in zip(nodes, schema.types, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _node(node: Any, type: Any, leaves: Iterator[tuple[str, Chunk]], count: int) -> Any:
    if isinstance(node, Column):
        name, chunk = next(leaves)
        try:
            return _wrapped(array_of(chunk), type)
        except SpecError as error:
            raise SpecError(f"column {name!r}: {error}") from None
    if not (children := nest.children(node)):
        return pa.nulls(count)
    pairs = zip(children.values(), type, strict=True)
    arrays = [_node(child, field.type, leaves, count) for child, field in pairs]
    return pa.StructArray.from_arrays(arrays, fields=list(type))


def _wrapped(array: Any, type: Any) -> Any:
    wraps = isinstance(type, pa.BaseExtensionType) and array.type != type
    return pa.ExtensionArray.from_storage(type, array) if wraps else array


def array_of(chunk: Chunk) -> Any:
    """A chunk as an array of its column's `storage_type`."""
    column, count, valid = chunk.column, chunk.count, chunk.valid
    type = storage_type(column)
    if column.form == "arrow":
        arrays = getattr(chunk.values, "chunks", [chunk.values])
        return arrays[0] if len(arrays) == 1 else pages.join(arrays, type)
    if column.form == "untyped":
        empty = arrow_items.lists_of(pa.nulls(0), np.zeros(count + 1, np.int64), valid)
        return pa.nulls(count) if column.shape is None else empty
    if column.form == "numbers":
        return _numbers(chunk, type)
    if column.form == "blob" and column.dtype != "variant":
        from colsnap.codecs import arrow_blobs

        return arrow_blobs.encode(chunk)
    assert chunk.offsets is not None
    buffers = [bitmap_of(valid), buffer_of(chunk.offsets), buffer_of(chunk.values)]
    return pa.Array.from_buffers(type, count, buffers)


def _numbers(chunk: Chunk, type: Any) -> Any:
    column, count, valid = chunk.column, chunk.count, chunk.valid
    if not column.dims:
        if nat_is_null(column) and chunk.values.view(np.int64).min(initial=0) == arrow_items.NAT:
            valid = ~np.isnat(chunk.values)
        return arrow_items.encode(chunk.values, column.dtype, valid)
    if _is_fixed(column):
        items = arrow_items.encode(chunk.values, column.dtype)
        return pa.Array.from_buffers(type, count, [bitmap_of(valid)], children=[items])
    if chunk.offsets is None:
        chunk = fit.conform(chunk, replace(column, shape=(None,) * len(column.dims)))
    assert chunk.offsets is not None
    items = arrow_items.encode(chunk.values, column.dtype)
    if chunk.shapes is None:
        return arrow_items.lists_of(items, chunk.offsets, valid)
    if max(len(items), chunk.shapes.max(initial=0)) > _MAX_INT32:
        raise SpecError("Arrow's tensors of variable shape hold fewer than 2**31 items a batch")
    offsets = buffer_of(chunk.offsets.astype(np.int32))
    sizes = arrow_items.encode(chunk.shapes.astype(np.int32).ravel(), "int32")
    fields = [
        pa.Array.from_buffers(type.field(0).type, count, [None, offsets], children=[items]),
        pa.Array.from_buffers(type.field(1).type, count, [None], children=[sizes]),
    ]
    return pa.Array.from_buffers(type, count, [bitmap_of(valid)], children=fields)


def as_type(node: Any, type: Any, count: int) -> Any:
    """A chunk or a nest of them, which came from Arrow's `type`, as one array of it again."""
    if not isinstance(node, Chunk):
        children = {str(key): child for key, child in (nest.children(node) or {}).items()}
        arrays = [as_type(children[field.name], field.type, count) for field in type]
        return pa.Array.from_buffers(type, count, [None], children=arrays or None)
    storage = arrow_plain.storage_of(type)
    if len(node.column.dims) > 1 and not arrow_plain.alike(storage_type(node.column), storage):
        return pa.array([row if row is None else row.tolist() for row in rows.decode(node)], type)
    array = array_of(node)
    return array if array.type == type else _wrapped(array.cast(storage), type)
