"""Arrow's types: the one that each column has, and the few that all others are reduced to.

Each field that colsnap makes carries a mark: JSON in its metadata that says what its type cannot.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap.codecs import nest, pages
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import NOT_NUMBERS, Column, numpy_dtype
from colsnap.errors import SpecError

MARK = b"colsnap"
LONE_NAME = "value"  # of the field for elements that are one leaf
LEAVE_OUT = "to leave it out, name the others with columns= (--columns)"
MAX_INT32 = (1 << 31) - 1
STRINGS = {
    name: pa.large_string() if stored == "str" else pa.large_binary()
    for name, stored in NOT_NUMBERS.items()
}

JSON_TEXT = "arrow.json"
FIXED_TENSOR, VARIABLE_TENSOR = "arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"
# The same with large lists, which pyarrow refuses. It is as long, to take its place in a file.
POLARS_TENSOR = "large.variable_shape_tensor"
EXTENSION_NAME, EXTENSION_METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_HUGGING_FACE_TENSOR = re.compile(r"datasets\.features\.(features\.)?Array\dDExtensionType")

_SHARED = [
    *("bool", "float16", "float32", "float64", "datetime64[D]"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"{kind}64[{u}]" for kind in ("datetime", "timedelta") for u in ("s", "ms", "us", "ns")),
]
_TYPES = {name: pa.from_numpy_dtype(np.dtype(name)) for name in _SHARED}
_DTYPES = {type: name for name, type in _TYPES.items()} | {
    **dict.fromkeys((pa.string(), pa.large_string()), "str"),
    **dict.fromkeys((pa.binary(), pa.large_binary()), "bytes"),
}
_LARGE = {
    **dict.fromkeys((pa.string(), pa.string_view()), pa.large_string()),
    **dict.fromkeys((pa.binary(), pa.binary_view()), pa.large_binary()),
}
_THROUGH_PARQUET = {pa.time32("s"): pa.time32("ms"), pa.date64(): pa.date32()}


@cache
def item_type(dtype: str) -> Any:
    """The Arrow type for items of a column's dtype."""
    if dtype in STRINGS:
        return STRINGS[dtype]
    stored = numpy_dtype(dtype)
    # Bytes rather than integers, or a query would sum the bits of bfloat16 without complaint.
    other = pa.int64() if stored.kind in "mM" else pa.binary(stored.itemsize)
    return _TYPES.get(stored.name, other)


def dtype_of(type: pa.DataType) -> str | None:
    """The dtype that holds every value of an Arrow type exactly, if there is one."""
    return _DTYPES.get(type) or ("bytes" if types.is_fixed_size_binary(type) else None)


@lru_cache(maxsize=4096)
def storage_type(column: Column) -> Any:
    """The Arrow type of a column, without a tensor's extension type."""
    if column.stored_as == "arrow":
        return column.dtype
    if column.stored_as == "untyped":
        return pa.null() if column.shape is None else pa.large_list(pa.null())
    item, rank = item_type(column.dtype), len(column.dims)
    items, integers = pa.large_list(item), pa.large_list(pa.int64())
    if column.kind == "sparse":
        return pa.struct({"indices": integers, "values": items, "dense_shape": integers})
    if column.shape == () or column.dtype == "variant":
        return item
    if 0 < (column.row_items or 0) <= MAX_INT32:  # Parquet cannot read back a fixed size of 0
        return pa.list_(item, column.row_items)
    if rank == column.ragged_rank + 1:
        for _ in range(column.ragged_rank):
            items = pa.large_list(items)
        return items
    if column.stored_as == "numbers":
        return pa.struct({"data": pa.list_(item), "shape": pa.list_(pa.int32(), rank)})
    splits = {f"row_splits_{level}": integers for level in range(column.ragged_rank)}
    return pa.struct({"data": items, "shape": integers, **splits})


def nat_is_null(column: Column) -> bool:
    """Whether NaT goes out as null. Where a null means None, it keeps NumPy's number for it."""
    return column.stacks and not column.dims and column.item_dtype.kind in "mM"


def schema_of(spec: Spec, metadata: Mapping[str, Any], extensions: bool = True) -> Any:
    """The schema of a dataset. Without `extensions`, tensors have their storage types."""
    lone = isinstance(spec, Column)
    mark = {"leaf": True} if lone else _branch_mark(spec)
    try:
        fields = _fields({LONE_NAME: spec} if lone else spec, extensions)
    except UnicodeError as error:
        raise SpecError(f"Arrow needs column names that are valid Unicode: {error}") from None
    return pa.schema(fields, marked(mark | {"metadata": metadata} if metadata else mark))


def lone_table(array: pa.Array) -> Any:
    """A table whose elements are the rows of one array."""
    return pa.table({LONE_NAME: array}, metadata=marked({"leaf": True}))


def _fields(branch: Any, extensions: bool) -> list[Any]:
    fields = []
    for key, node in (nest.children(branch) or {}).items():
        mark = {"integer_key": True} if isinstance(key, int) and isinstance(branch, dict) else {}
        if isinstance(node, Column):
            fields.append(_leaf_field(node, extensions, **mark).with_name(str(key)))
        else:  # Parquet has no struct without fields
            type = pa.struct(_fields(node, extensions)) if node else pa.null()
            metadata = marked(mark | _branch_mark(node)) or None
            fields.append(pa.field(str(key), type, not node, metadata))
    return fields


@lru_cache(maxsize=4096)
def _leaf_field(column: Column, extensions: bool, **mark: bool) -> Any:
    type, stored = storage_type(column), replace(column, variable_since=None, optional_since=None)
    nullable = column.optional or nat_is_null(column) or type == pa.null()
    field = pa.field("", type, nullable, marked({**mark, "column": stored.to_json()}))
    if column.is_json:
        return field.with_type(pa.json_(type))
    if extensions and column.stored_as == "numbers" and types.is_fixed_size_list(type):
        return field.with_type(pa.fixed_shape_tensor(type.value_type, column.dims))
    if extensions and column.stored_as == "numbers" and types.is_struct(type):
        # pyarrow has no constructor for this type, but knows it when it reads a schema.
        options = json.dumps({"uniform_shape": column.dims})
        named = field.metadata | {EXTENSION_NAME: VARIABLE_TENSOR, EXTENSION_METADATA: options}
        return pa.ipc.read_schema(pa.schema([field.with_metadata(named)]).serialize()).field(0)
    return field


def _branch_mark(node: Any) -> dict[str, Any]:
    if isinstance(node, tuple):
        return {"tuple": type(node).__name__ if hasattr(node, "_fields") else None}
    return {} if node else {"dict": None}


def marked(mark: dict[str, Any]) -> dict[bytes, str]:
    """The metadata of which `mark_of` gives this mark."""
    return {MARK: json.dumps(mark, separators=(",", ":"), default=Column.to_json)} if mark else {}


def mark_of(holder: Any) -> dict[str, Any]:
    """The mark on a field or a schema. Not to be changed."""
    return _parse_mark((holder.metadata or {}).get(MARK) or b"{}")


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


def extension_of(field: pa.Field) -> tuple[str, Any]:
    """A field's extension name, or "", and the parameters if it is a tensor.

    An extension that this process has not registered shows only in the field's metadata.
    """
    type, metadata = field.type, field.metadata or {}
    name = getattr(type, "extension_name", None)
    if name == FIXED_TENSOR:
        return name, {"shape": type.shape, "permutation": type.permutation}
    if name == VARIABLE_TENSOR:  # pyarrow shows its parameters in no other way
        found = re.findall(r"(permutation|uniform_shape)=(\[[\w,]*\])", str(type))
        return name, {key: json.loads(value) for key, value in found}
    if name:
        return name, {"shape": type.shape} if _HUGGING_FACE_TENSOR.fullmatch(name) else {}
    name = metadata.get(EXTENSION_NAME, b"").decode(errors="replace")
    try:
        if name in (VARIABLE_TENSOR, POLARS_TENSOR):
            return VARIABLE_TENSOR, dict(json.loads(metadata.get(EXTENSION_METADATA) or "{}"))
        if _HUGGING_FACE_TENSOR.fullmatch(name):
            return name, {"shape": list(json.loads(metadata[EXTENSION_METADATA])[0])}
    except (ValueError, TypeError, LookupError):
        raise SpecError(f"the parameters of the type {name} are damaged") from None
    return name, {}


def refuse_duplicates(names: list[str]) -> None:
    """Raise if two columns have one name."""
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise SpecError(f"{count} columns are named {name!r}; rename them, or, {LEAVE_OUT}")


def check_storable(field: pa.Field, any_extension: bool, depth: int = 0) -> None:
    """Raise unless the values of this field would read back as they are."""
    (name, options), type = extension_of(field), storage_of(field.type)
    if name and not (any_extension or name.startswith("arrow.") or options):
        raise SpecError(
            f"the extension type {name} would lose its meaning, "
            f"unless a spec asks for its bare {type} values"
        )
    if types.is_union(type):
        raise SpecError(f"the type {type} cannot be kept exactly")
    if depth > pages.MAX_DEPTH:
        raise SpecError(f"a type may be nested at most {pages.MAX_DEPTH} levels deep")
    if types.is_dictionary(type):
        check_storable(pa.field("", type.value_type), any_extension, depth + 1)
    children = [type.field(at) for at in range(type.num_fields)]
    if len({child.name for child in children}) < len(children):
        raise SpecError(f"the type {type} has two fields of one name")
    for child in children:
        check_storable(child, any_extension, depth + 1)


def storage_of(type: pa.DataType) -> Any:
    """The type beneath an extension type, or else the type itself."""
    return getattr(type, "storage_type", type)


def is_list(type: pa.DataType) -> bool:
    """Whether this is a list of any length, and no view."""
    return bool(types.is_list(type) or types.is_large_list(type))


def plain_type(type: pa.DataType) -> Any:
    """The same values without dictionaries, runs, views, metadata, or others' extensions."""
    if isinstance(type, pa.BaseExtensionType):
        storage, name = plain_type(type.storage_type), type.extension_name
        kept = name.startswith("arrow.") and name != JSON_TEXT and storage == type.storage_type
        return type if kept else storage
    if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType):
        values = plain_type(type.value_type)
        return _LARGE.get(values, values)  # decoded, they may pass 2 GiB
    if not type.num_fields or types.is_union(type):
        return _LARGE[type] if types.is_string_view(type) or types.is_binary_view(type) else type
    if types.is_struct(type):
        return pa.struct([(field.name, plain_type(field.type)) for field in type])
    if types.is_map(type):
        return pa.map_(plain_type(type.key_type), plain_type(type.item_type), type.keys_sorted)
    items = plain_type(type.value_type)
    if types.is_fixed_size_list(type):
        return pa.list_(items, type.list_size)
    return pa.list_(items) if types.is_list(type) else pa.large_list(items)


def alike(first: Any, second: Any) -> bool:
    """Whether two types differ at most as a trip through Parquet or a data frame changes one."""
    return bool(first == second or _outline(first) == _outline(second))


def _outline(type: pa.DataType) -> Any:
    type = storage_of(plain_type(type))
    if types.is_timestamp(type) and type.unit == "s":
        return pa.timestamp("ms", type.tz)
    if types.is_struct(type):
        return [(field.name, _outline(field.type)) for field in type]
    if types.is_map(type):
        return ("map", _outline(type.key_type), _outline(type.item_type))
    if is_list(type) or types.is_fixed_size_list(type):
        return (getattr(type, "list_size", None), _outline(type.value_type))
    return _LARGE.get(type) or _THROUGH_PARQUET.get(type, type)
