"""The kind of the JSON values at one place in the rows, and the columns that keep them exactly.

Everything here works on all the values at one place at once, and goes down a level at a time.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_arrays, arrow_types
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.column import EMPTY, JSON, NONE, Column
from colsnap.codecs.protobuf.wire import Strings
from colsnap.codecs.tensors import Array
from colsnap.formats.text.seen import Seen, number_dtype, seen_in

_MAX_LEVELS = 8  # values that are nested deeper, or objects with more keys, are kept as JSON
_MAX_FIELDS = 256
_NUMBER = Seen.INTEGER | Seen.FLOAT
_FAMILIES = (Seen.BOOL, _NUMBER, Seen.TEXT, Seen.LIST, Seen.OBJECT)


class Kind(NamedTuple):
    """What some values have in common.

    Attributes:
        item: for lists, the kind of all their items.
        size: for lists, their length if they all have the same.
        fields: for objects, the kind of each key's values. They all have the same keys.
    """

    seen: Seen = Seen.NOTHING
    item: Kind | None = None
    size: int | None = None
    fields: dict[str, Kind] | None = None


IRREGULAR, ABSENT = Kind(Seen.IRREGULAR), Kind(Seen.NULL)


def join(first: Kind, second: Kind) -> Kind:
    """The kind of the values of both."""
    if first == second:
        return first
    seen = first.seen | second.seen
    if Seen.IRREGULAR in seen or sum(bool(seen & family) for family in _FAMILIES) > 1:
        return IRREGULAR
    if first.item and second.item:
        size = first.size if first.size == second.size else None
        return Kind(seen, join(first.item, second.item), size)
    if first.fields and second.fields:
        if first.fields.keys() != second.fields.keys():
            return IRREGULAR
        return Kind(seen, fields={k: join(v, second.fields[k]) for k, v in first.fields.items()})
    return (first if first.item or first.fields else second)._replace(seen=seen)


def kind_of(values: list[Any], level: int = 0) -> Kind:
    """The kind of parsed values."""
    found, seen = set(map(type, values)), Seen.NOTHING
    if NoneType in found:
        found, seen = found - {NoneType}, Seen.NULL
        values = [value for value in values if value is not None]
    if not found:
        return Kind(seen)
    if found == {bool}:
        return Kind(seen | Seen.BOOL)
    if found == {str}:
        return Kind(seen | Seen.TEXT) if is_unicode(values) else IRREGULAR
    if found <= {int, float}:
        if float in found:
            seen |= Seen.FLOAT
            values = [value for value in values if type(value) is int] if int in found else []
        return _integers(values, seen) if values else Kind(seen)
    if found == {list} and level < _MAX_LEVELS:
        sizes, items = set(map(len, values)), list(chain.from_iterable(values))
        size = sizes.pop() if len(sizes) == 1 else None
        return Kind(seen | Seen.LIST, kind_of(items, level + 1), size)
    if found == {dict} and level < _MAX_LEVELS:
        keys = values[0].keys()
        are_names = 0 < len(keys) <= _MAX_FIELDS and is_unicode(list(keys))
        if are_names and all(map(keys.__eq__, map(dict.keys, values))):
            fields = {key: kind_of(list(map(itemgetter(key), values)), level + 1) for key in keys}
            return Kind(seen | Seen.OBJECT, fields=fields)
    return IRREGULAR


def is_unicode(texts: list[str]) -> bool:
    """Whether no text has half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    try:
        return all(text.encode() for text in texts if not text.isascii())
    except UnicodeError:
        return False


def _integers(values: list[int], seen: Seen) -> Kind:
    for dtype in (np.int64, np.uint64):
        try:
            return Kind(seen | seen_in(np.fromiter(values, dtype, len(values))))
        except OverflowError:
            continue
    return IRREGULAR


def type_of(kind: Kind, exact: bool = False) -> pa.DataType | None:
    """The Arrow type that keeps the values, if any. With `exact`, no integer may become a float."""
    if kind.item:
        item = type_of(kind.item, exact or bool(kind.item.fields))
        return None if item is None else pa.list_(item)
    if kind.fields:
        fields = {key: type_of(field, exact) for key, field in kind.fields.items()}
        return None if any(type is None for type in fields.values()) else pa.struct(fields)
    if kind.seen & _NUMBER:
        dtype = None if exact and _NUMBER in kind.seen else number_dtype(kind.seen)
        return None if dtype is None else arrow_types.item_type(dtype)
    if Seen.IRREGULAR in kind.seen:
        return None
    if Seen.TEXT in kind.seen:
        return pa.string()
    return pa.bool_() if Seen.BOOL in kind.seen else pa.null()


def spec_of(kind: Kind) -> Spec:
    """The columns for such values. Whether each is optional is left to its rows."""
    if kind.fields and Seen.NULL not in kind.seen:
        return {key: spec_of(field) for key, field in kind.fields.items()}
    if kind.fields or (type := type_of(kind)) is None:
        return JSON
    levels, scalar = [kind], type
    while item := levels[-1].item:
        levels, scalar = [*levels, item], scalar.value_type
    dims = [level.size for level in levels[:-1]]
    if all(dims[1:]) and not any(Seen.NULL in level.seen for level in levels[1:]):
        if types.is_null(scalar) and len(dims) < 2:
            return EMPTY if dims else NONE
        if dtype := arrow_types.dtype_of(scalar):
            if dims and Seen.NULL in kind.seen:  # or each None would take the room of a list
                dims[0] = None
            return Column(dtype, tuple(dims))
    return Column(type)


def suits(before: Spec, after: Spec) -> bool:
    """Whether a writer widens the one spec to the other by itself: only lengths come to vary."""
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(suits(before[k], after[k]) for k in before)
    if not isinstance(before, Column) or not isinstance(after, Column):
        return False
    return before == after or (
        bool(before.shape) and replace(before, shape=(None, *before.dims[1:])) == after
    )


def array_of(values: list[Any], type: pa.DataType) -> pa.Array:
    """Parsed values as an array of the type of their kind. `pyarrow.array` would import pandas."""
    count, valid = len(values), validity(values)
    if types.is_null(type):
        return pa.nulls(count)
    if valid is not None:
        blank: object = "" if types.is_string(type) else () if types.is_list(type) else 0
        blank = dict.fromkeys(type.names) if types.is_struct(type) else blank
        values = [blank if value is None else value for value in values]
    if types.is_struct(type):
        fields = [array_of(list(map(itemgetter(f.name), values)), f.type) for f in type]
        return arrow_arrays.build(type, count, valid, children=fields)
    if types.is_list(type):
        items = array_of(list(chain.from_iterable(values)), type.value_type)
        offsets = offsets_of(np.fromiter(map(len, values), np.int64, count)).astype(np.int32)
        return arrow_arrays.build(type, count, valid, offsets, children=[items])
    if types.is_string(type):
        text = Strings.of(list(map(str.encode, values)))
        return arrow_arrays.build(type, count, valid, text.offsets.astype(np.int32), text.values)
    dtype = str(arrow_types.dtype_of(type))
    return arrow_arrays.from_numbers(np.fromiter(values, dtype, count), dtype, valid)


def validity(values: list[Any]) -> Array | None:
    """False for each None, or None if there is none."""
    if NoneType not in set(map(type, values)):
        return None
    return np.array([value is not None for value in values])
