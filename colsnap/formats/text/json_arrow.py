"""Has Arrow parse a block of JSON Lines whose types are known, and checks what it made of them.

Arrow's parser is quick and runs on every core, but it gives null for an absent key, turns integers
into floats, and does not mind where lines end. Its result counts only if none of that can matter.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pyarrow import types

from colsnap.codecs import arrow_arrays
from colsnap.codecs.arrow.batches import one_array
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError
from colsnap.formats.text import blocks, json_kinds
from colsnap.formats.text.json_kinds import Kind
from colsnap.formats.text.json_rows import BATCH_CELLS
from colsnap.formats.text.seen import EXACT, Seen, seen_in


class Doubt(Exception):
    """Arrow's result may not be what the text says."""


DECLINED = (Doubt, pa.ArrowException, SpecError)
"""After these, the slower parser gives the rows, or an error with a line."""


def parse(
    data: Array, known: dict[Any, Kind], others: Literal["error", "ignore"] = "error"
) -> tuple[pa.StructArray, dict[Any, Kind]]:
    """The rows, and what each key's values add to its kind. Raises one of `DECLINED`.

    `others` says what becomes of keys that are not known.
    """
    fields = {key: json_kinds.type_of(kind) for key, kind in known.items()}
    if any(type is None for type in fields.values()):
        raise Doubt
    starts = np.append(0, np.flatnonzero(blocks.matches(data[:-1], blocks.LF)) + 1)
    if (data.take(starts) != ord("{")).any() or len(starts) * len(fields) > 4 * BATCH_CELLS:
        raise Doubt
    table = arrow_json.read_json(
        pa.BufferReader(pa.py_buffer(data)),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(pa.schema(fields), unexpected_field_behavior=others),
    )
    if len(table) != len(starts):
        raise Doubt
    rows, survey = one_array(table.to_struct_array()), _Survey()
    kinds = survey.fields(rows, in_list=False)
    survey.check_nulls(data)
    return rows, kinds


class _Survey:
    """Finds the kinds in arrays, and on the way counts the nulls under each key."""

    def __init__(self) -> None:
        self._nulls: Counter[str] = Counter()
        self._nested: set[str] = set()  # the keys that may not be absent, and have nulls

    def fields(self, array: pa.StructArray, in_list: bool) -> dict[str, Kind]:
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        self._nulls.update({key: child.null_count for key, child in children.items()})
        return {key: self._kind(child, in_list, in_list) for key, child in children.items()}

    def _kind(self, array: pa.Array, in_list: bool, exact: bool) -> Kind:
        type, seen = array.type, Seen.NULL if array.null_count else Seen.NOTHING
        if array.null_count == len(array):
            return Kind(seen)
        if types.is_integer(type) or types.is_floating(type) or type.num_fields:
            array = array.drop_null() if array.null_count else array
        if types.is_integer(type):
            return Kind(seen | seen_in(arrow_arrays.to_numbers(array, str(type))))
        if types.is_floating(type):
            numbers = arrow_arrays.to_numbers(array, "float64")
            large = (np.abs(numbers) >= EXACT).any()  # a NaN would hide from `max`
            if large or (exact and (numbers == np.rint(numbers)).any()):
                raise Doubt
        elif types.is_list(type):
            items, offsets = arrow_arrays.to_lists(array)
            sizes = np.diff(offsets)
            size = int(sizes[0]) if (sizes == sizes[0]).all() else None
            return Kind(seen | Seen.LIST, self._kind(items, True, exact), size)
        elif types.is_struct(type):
            fields = self.fields(array, in_list)
            self._nested.update(key for key, kind in fields.items() if Seen.NULL in kind.seen)
            return Kind(seen | Seen.OBJECT, fields=fields)
        return Kind(seen)

    def check_nulls(self, data: Array) -> None:
        """Raise unless the text spells out each null within an object.

        A string cannot hold `"key": null`, as its quotes would be escaped. Only the end of a key
        with a quote in it could look like that.
        """
        if not self._nested:
            return
        if any('"' in key for key in self._nulls) or not all(map(str.isidentifier, self._nested)):
            raise Doubt
        text = data.tobytes()
        for key in self._nested:
            spellings = (f'"{key}":{space}null'.encode() for space in (" ", ""))
            if self._nulls[key] not in map(text.count, spellings):
                raise Doubt
