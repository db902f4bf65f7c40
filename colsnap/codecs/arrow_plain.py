"""Arrow has many encodings of the same values. This reduces them to the few that are stored."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_items, pages
from colsnap.codecs.chunk import offsets_of
from colsnap.errors import SpecError

FIXED_TENSOR, VARIABLE_TENSOR = "arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"
EXTENSION_NAME, EXTENSION_METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
HUGGING_FACE_TENSOR = re.compile(r"datasets\.features\.(features\.)?Array\dDExtensionType")

_LARGE = {
    **dict.fromkeys((pa.string(), pa.string_view()), pa.large_string()),
    **dict.fromkeys((pa.binary(), pa.binary_view()), pa.large_binary()),
}
# What Parquet turns these into.
_FINER = {pa.time32("s"): pa.time32("ms"), pa.date64(): pa.date32()}


def storage_of(type: Any) -> Any:
    """The type beneath an extension type, or else the type itself."""
    return getattr(type, "storage_type", type)


def is_list(type: Any) -> bool:
    """Whether this is a list of any length, and no view."""
    return bool(types.is_list(type) or types.is_large_list(type))


def _is_list_view(type: Any) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))


def _is_encoded(type: Any) -> bool:
    return bool(types.is_dictionary(type) or types.is_run_end_encoded(type))


def extension_of(field: Any) -> tuple[str, Any]:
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
        return name, {"shape": type.shape} if HUGGING_FACE_TENSOR.fullmatch(name) else {}
    name = metadata.get(EXTENSION_NAME, b"").decode(errors="replace")
    try:
        if HUGGING_FACE_TENSOR.fullmatch(name):
            return name, {"shape": list(json.loads(metadata[EXTENSION_METADATA])[0])}
        if name == VARIABLE_TENSOR:
            return name, dict(json.loads(metadata.get(EXTENSION_METADATA) or "{}"))
    except (ValueError, TypeError, LookupError):
        raise SpecError(f"the parameters of the type {name} are damaged") from None
    return name, {}


def check_storable(field: Any, any_extension: bool, depth: int = 0) -> None:
    """Raise unless the values of this field would read back as they are."""
    name, type = extension_of(field)[0], storage_of(field.type)
    if name and not (
        any_extension or name.startswith("arrow.") or HUGGING_FACE_TENSOR.fullmatch(name)
    ):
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


def plain_type(type: Any) -> Any:
    """The same values without dictionaries, runs, views, metadata, or others' extensions."""
    if isinstance(type, pa.BaseExtensionType):
        storage, name = plain_type(type.storage_type), type.extension_name
        kept = name.startswith("arrow.") and name != "arrow.json" and storage == type.storage_type
        return type if kept else storage
    if _is_encoded(type):
        values = plain_type(type.value_type)
        return _LARGE.get(values, values)  # decoded, they may pass 2 GiB
    if not type.num_fields:
        return _LARGE[type] if types.is_string_view(type) or types.is_binary_view(type) else type
    if types.is_struct(type):
        return pa.struct([(field.name, plain_type(field.type)) for field in type])
    if types.is_map(type):
        return pa.map_(plain_type(type.key_type), plain_type(type.item_type), type.keys_sorted)
    if types.is_union(type):
        return type
    items = plain_type(type.value_type)
    if types.is_fixed_size_list(type):
        return pa.list_(items, type.list_size)
    return pa.list_(items) if types.is_list(type) else pa.large_list(items)


def plain(array: Any) -> Any:
    """An array as its `plain_type`. A cast would do, but it garbles list views and lacks runs."""
    type, target = array.type, plain_type(array.type)
    if type.equals(target, check_metadata=True):
        return array
    if isinstance(type, pa.BaseExtensionType):
        return plain(array.storage)
    if types.is_dictionary(type):
        return plain(array.dictionary).cast(target).take(array.indices)
    if types.is_run_end_encoded(type):
        from pyarrow import compute

        values = plain(array.values).cast(target)
        runs = pa.RunEndEncodedArray.from_arrays(array.run_ends, values)
        return compute.run_end_decode(runs.slice(array.offset, len(array)))
    if not type.num_fields:
        return array.cast(target)
    buffers = [arrow_items.bitmap_of(arrow_items.validity(array))]
    if types.is_struct(type):
        children = [array.field(at) for at in range(type.num_fields)]
    elif types.is_fixed_size_list(type):
        children = [array.values.slice(array.offset * type.list_size, len(array) * type.list_size)]
    elif _is_list_view(type):
        lengths = arrow_items.decode(array.value_lengths().fill_null(0), "int64")
        buffers.append(arrow_items.buffer_of(offsets_of(lengths)))
        children = [array.flatten()]
    else:
        offsets = arrow_items.offsets_in(array)
        buffers.append(arrow_items.buffer_of(offsets - offsets[0]))
        children = [array.values[offsets.item(0) : offsets.item(-1)]]
    children = list(map(plain, children))
    if types.is_map(type):  # its keys must be declared never null
        children = [children[0].view(target.field(0).type)]
    return pa.Array.from_buffers(target, len(array), buffers, children=children)


def alike(first: Any, second: Any) -> bool:
    """Whether two types differ at most as a trip through Parquet or a data frame changes one."""
    return bool(first == second or _outline(first) == _outline(second))


def _outline(type: Any) -> Any:
    type = storage_of(plain_type(type))
    if types.is_timestamp(type) and type.unit == "s":
        return pa.timestamp("ms", type.tz)
    if types.is_struct(type):
        return [(field.name, _outline(field.type)) for field in type]
    if types.is_map(type):
        return ("map", _outline(type.key_type), _outline(type.item_type))
    if is_list(type) or types.is_fixed_size_list(type):
        return (getattr(type, "list_size", None), _outline(type.value_type))
    return _LARGE.get(type) or _FINER.get(type, type)


def parts(array: Any) -> Iterator[Any]:
    """A plain array, and every array of fields or items within it."""
    yield array
    array = getattr(array, "storage", array)
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    if array.type.num_fields:
        for child in array.flatten() if types.is_struct(array.type) else [array.flatten()]:
            yield from parts(child)
