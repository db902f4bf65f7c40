"""Hugging Face's features, as it notes them in a schema's metadata and `convert` in a dataset's.

A feature is a dict with a `_type`, a dict of features, or in old files a list of one feature.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from colsnap.codecs import labels, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import Column
from colsnap.codecs.renaming import Moves
from colsnap.errors import SpecError

KEY = "huggingface"
MEDIA = {"Image": "image", "Audio": "audio", "Video": "video"}
FILES = {*MEDIA, "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure"}  # as `bytes` and `path`

_LISTS = ("List", "LargeList", "Sequence")


def of_note(note: Any) -> Any:
    """The features in what is noted under `KEY`, or None."""
    with suppress(TypeError, LookupError):
        return note["info"]["features"]
    return None


def kind(feature: Any) -> str | None:
    """The name of a feature's class, unless it is a dict or a list of others."""
    name = feature.get("_type") if isinstance(feature, dict) else None
    return name if isinstance(name, str) else None


def item(feature: Any) -> Any:
    """The feature of a list's items, or None."""
    if isinstance(feature, list):
        return next(iter(feature), None)
    return feature.get("feature") if kind(feature) in _LISTS else None


def fields(feature: Any) -> dict[str, Any]:
    """The features of a struct's fields."""
    if kind(feature) == "Sequence":  # of dicts, it is stored as a dict of lists
        return {name: [inner] for name, inner in fields(item(feature)).items()}
    return feature if isinstance(feature, dict) and not kind(feature) else {}


def names(feature: Any) -> labels.Classes | None:
    """The class names of a `ClassLabel`."""
    found = feature.get("names") if kind(feature) == "ClassLabel" else None
    return tuple(found) if isinstance(found, list) and found else None


def _class_labels(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Every `ClassLabel`, by the name that its column has or would have."""

    def walk(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if names(feature):
            yield nest.name_of(path), feature
        elif (inner := item(feature)) is not None:
            yield from walk(inner, path)
        else:
            for name, inner in fields(feature).items():
                yield from walk(inner, (*path, name))

    return dict(walk(of_note(metadata.get(KEY)), ()))


def with_noted_classes(spec: Spec, metadata: Mapping[str, Any]) -> Spec:
    """A spec of format 1, with the class names that it could keep only in its metadata."""

    def named(name: str, column: Column) -> Column:
        with suppress(SpecError):
            return column if column.classes else replace(column, classes=names(noted.get(name)))
        return column

    if not (noted := _class_labels(metadata)):
        return spec
    columns = nest.flatten(spec)
    found: Spec = nest.unflatten(spec, map(named, columns, columns.values()))
    return found


def with_classes_of(spec: Spec, metadata: dict[str, Any]) -> dict[str, Any]:
    """Metadata that notes the class names of `spec`, which a copy or an append may have changed."""
    if KEY in metadata:
        metadata, columns = metadata | {KEY: deepcopy(metadata[KEY])}, nest.flatten(spec)
        for name, feature in _class_labels(metadata).items():
            if name in columns and columns[name].classes:
                feature["names"] = list(columns[name].classes)
    return metadata


def with_keys_renamed(metadata: dict[str, Any], moves: Moves) -> dict[str, Any]:
    """Metadata whose features follow their columns to new names."""
    by_text = {tuple(map(str, path)): str(key) for path, key in moves.items()}

    def walk(feature: Any, path: tuple[str, ...]) -> Any:
        if kind(feature) == "Sequence" and "feature" in feature:
            return feature | {"feature": walk(feature["feature"], path)}
        own = fields(feature)
        moved = {by_text[*path, name] for name in own if (*path, name) in by_text}
        # A dropped column's feature must not get in the way of one that takes its name.
        kept = (name for name in own if name not in moved or (*path, name) in by_text)
        return {by_text.get((*path, n), n): walk(own[n], (*path, n)) for n in kept} or feature

    if of_note(metadata.get(KEY)) is not None:
        metadata = metadata | {KEY: deepcopy(metadata[KEY])}
        metadata[KEY]["info"]["features"] = walk(of_note(metadata[KEY]), ())
    return metadata


def check_noted_classes(first: Mapping[str, Any], second: Mapping[str, Any], spec: Spec) -> None:
    """Raise if two sets of metadata disagree on classes that the spec cannot name.

    Those are of labels within a column's values, such as in a list of dicts. Only one side's
    metadata is kept, so not even more names after the other's will do.
    """
    if KEY not in first or KEY not in second or first[KEY] == second[KEY]:
        return
    mine, theirs = _class_labels(first), _class_labels(second)
    unnamed = [name for name, column in nest.flatten(spec).items() if not column.classes]
    for name in sorted(mine.keys() & theirs.keys()):
        is_stored = any(f"{name}/".startswith(f"{column}/") for column in unnamed)
        one, other = mine[name]["names"], theirs[name]["names"]
        if is_stored and one != other:
            raise SpecError(
                f"the labels at {name!r} stand for {labels.listed(one)} on one side, and "
                f"for {labels.listed(other)} on the other; give both the same ClassLabel"
            )
