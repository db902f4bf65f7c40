"""A dataset or a view, on its way to an intake.

It goes as chunks, which know their columns. Its elements do not: a `Decimal` does not say how many
digits its column allows, and a selection may happen to hold no None, or no element at all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, FlatBatch, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import UNTYPED
from colsnap.codecs.forms import irregular
from colsnap.engine.read.source import Source, SourceHolder


def source_behind(elements: object) -> Source | None:
    """What `elements` reads from, if it is an open `Dataset`. A subclass may differ."""
    plain = isinstance(elements, SourceHolder) and type(elements).__module__ == "colsnap.dataset"
    return cast(SourceHolder, elements)._source if plain else None


def has_same_columns(source: Source, spec: Spec | None) -> bool:
    """Whether chunks can fit `spec`. A struct may be one column there, and several here."""
    own = irregular.spec_with_json(source.spec, irregular.dicts_under_json(source.spec, spec))
    return spec is None or nest.flatten(spec).keys() == nest.flatten(own).keys()


def batches_of(source: Source, spec: Spec | None) -> Iterator[Batch]:
    """Every element, with a chunk at each leaf. Without elements, one batch still has the spec."""
    if not source.count and source.spec == UNTYPED:  # which has not even fixed a nesting
        return
    places = irregular.dicts_under_json(source.spec, spec)
    nothing: FlatBatch = [[] for _ in source.columns]
    found = source.chunks(0, source.count) if source.count else [source.as_chunks(nothing, 0)]
    for chunks in found:
        batch = source.nest(map(_without_history, chunks))
        yield irregular.batch_with_json(places, batch, chunks[0].count)


def _without_history(chunk: Chunk) -> Chunk:
    """The elements that widened a column have other numbers in the copy, or are not in it."""
    return replace(chunk, column=replace(chunk.column, variable_since=None, optional_since=None))
