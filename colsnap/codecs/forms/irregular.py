"""Dicts within an element whose keys differ from one element to the next.

The first element made such a dict a nest of columns. It becomes one column of JSON instead.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, TypeAlias

from colsnap.codecs import nest, values
from colsnap.codecs.aliases import Batch, Element, Key, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import JSON, UNTYPED, Column
from colsnap.codecs.forms import rows
from colsnap.codecs.forms.stage import encode_rows

Places: TypeAlias = list[tuple[Key, ...]]


def branches(spec: Spec, element: Element, path: tuple[Key, ...] = ()) -> Places:
    """Where an element is not nested as `spec` is, and JSON could hold both."""
    if (expected := nest.children(spec)) is None:
        return []
    found = nest.children(element)
    if found is not None and found.keys() == expected.keys():
        return [at for key in found for at in branches(expected[key], found[key], (*path, key))]
    is_json = (
        element is None
        or isinstance(element, float)
        or values.irregular(element, UNTYPED, "") is JSON
    )
    return [path] if path and is_json and _fits_json(spec) else []


def _fits_json(spec: Spec) -> bool:
    if isinstance(spec, dict):
        return all(isinstance(key, str) and _fits_json(node) for key, node in spec.items())
    return isinstance(spec, Column) and spec.fits_json


def dicts_under_json(own: Spec, wanted: Spec | None, path: tuple[Key, ...] = ()) -> Places:
    """Where `own` has a dict of columns, and `wanted` has one column of JSON."""
    if not isinstance(own, dict):
        return []
    if isinstance(wanted, Column):
        return [path] if wanted.is_json and _fits_json(own) else []
    found = nest.children(wanted) or {}
    return [at for key in own for at in dicts_under_json(own[key], found.get(key), (*path, key))]


def spec_with_json(spec: Spec, places: Places) -> Any:
    """`spec` with a JSON column in each of these places."""
    return nest.replaced(spec, places, lambda node, path: JSON)


def batch_with_json(places: Places, batch: Batch, count: int) -> Batch:
    """A nest of chunks with a chunk of JSON in each of these places."""

    def as_json(node: Any, path: tuple[Key, ...]) -> Chunk:
        chunks = nest.flatten(node).values()
        columns = [rows.widen(rows.decode(chunk), chunk.column, JSON) for chunk in chunks]
        leaves = zip(*columns, strict=True) if columns else repeat((), count)
        return encode_rows(list(map(nest.builder(node), leaves)), JSON)

    return nest.replaced(batch, places, as_json)
