"""Columns whose rows are cut and joined together, such as ids, labels and masks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError


def chosen(source: Source, columns: Any, purpose: str) -> list[str]:
    """The names of a user's columns, in the source's order. Each must be one that can be cut."""
    is_path = isinstance(columns, tuple) and any(
        f"{name}/".startswith(f"{nest.name_of(columns)}/") for name in source.columns
    )
    found = nest.names_under(source.spec, [columns] if is_path else nest.listed(columns))
    names = [name for name in source.columns if name in found]
    for name in names:
        column = source.columns[name]
        if column.stored_as != "numbers" or not column.dims or not all(column.dims[1:]):
            raise UsageError(
                f"{purpose} need arrays of numbers in which only the first dimension varies, "
                f"and {name!r} is {column}"
            )
    return names


def lengths(source: Source, names: Sequence[str]) -> Array:
    """The length of each element's rows, which must be the same in all these columns."""
    first, everything = names[0], range(source.count)
    found = source.lengths(first, everything)
    for name in names[1:]:
        other = source.lengths(name, everything)
        if (differ := found != other).any():
            at = int(differ.argmax())
            raise UsageError(
                f"the columns are not aligned: element {at} has a length of {found[at]} in "
                f"{first!r} and of {other[at]} in {name!r}. Name only columns that go together"
            )
    return found


def resized(column: Column, length: int) -> Column:
    """The column of rows that have been cut or joined to one length."""
    return Column(column.dtype, (length, *column.dims[1:]), classes=column.classes)


def narrowed(spec: Spec, kept: Sequence[int] | None) -> tuple[Spec, list[int]]:
    """The part of a view's spec that has the columns at some places, or all, and those places."""
    names = list(nest.flatten(spec))
    if kept is None:
        return spec, list(range(len(names)))
    return nest.select(spec, {names[place] for place in kept}), list(kept)


def places_of(names: Collection[str], view: Source, kept: Sequence[int]) -> list[int]:
    """`narrowed`'s places for some columns of a view. Names change when a tuple is narrowed."""
    return [place for name, place in zip(view.columns, kept, strict=True) if name in names]
