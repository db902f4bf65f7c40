"""Dropping and renaming columns, which writes only a manifest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from colsnap.codecs import features, nest, renaming
from colsnap.codecs.aliases import ColumnNames, Key, Spec
from colsnap.dataset import Dataset
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.errors import SpecError, UsageError


def drop_columns(
    path: PathLike, names: ColumnNames, *, storage_options: StorageOptions = None
) -> Dataset:
    """Commit a version without some columns, named as for `open`. Nothing is rewritten."""
    wanted = nest.listed(names)

    def change(base: Manifest) -> Manifest:
        gone = nest.names_under(base.spec, wanted)
        if not (kept := [name for name in base.columns if name not in gone]):
            raise SpecError("a dataset needs at least one column, so not all can be dropped")
        dropped = [name for name in base.columns if name in gone]
        groups = [rest for one in base.groups if (rest := one.without(gone)).sizes]
        spec = nest.select(base.spec, {*kept})  # which renumbers the rest of a tuple
        after = _with_spec(base, base.regrouped(groups), spec, kept)
        return replace(after, losses=base.losses + 1, changes={"dropped_columns": dropped})

    return _reshape(locate(path, storage_options), "drop_columns", change if wanted else None)


def rename_columns(
    path: PathLike, mapping: Mapping[Key, Key], *, storage_options: StorageOptions = None
) -> Dataset:
    """Commit a version in which some dict keys have other names. Nothing is rewritten.

    `mapping` goes from a top-level key, or a name such as `"a/b"`, to the new key in its place.
    """
    if not isinstance(mapping, Mapping):
        raise UsageError(f"expected a dict from old names to new ones, found {mapping!r:.80}")

    def change(base: Manifest) -> Manifest:
        moves = renaming.moves_in(base.spec, mapping)
        after = _with_spec(base, base, renaming.renamed(base.spec, moves), list(base.columns))
        names = {nest.name_of(old): nest.name_of((*old[:-1], key)) for old, key in moves.items()}
        metadata = features.with_keys_renamed(base.metadata, moves)
        return replace(after, metadata=metadata, changes={"renamed_columns": names})

    return _reshape(locate(path, storage_options), "rename_columns", change if mapping else None)


def _with_spec(base: Manifest, after: Manifest, spec: Spec, kept: list[str]) -> Manifest:
    """`after` under a spec whose columns are those of `base` that are `kept`, in that order."""
    new = {old: name for old, name in zip(kept, nest.flatten(spec), strict=True) if old != name}
    touched = sorted({*new, *new.values(), *base.columns.keys() - kept})
    fingerprint = base.fingerprint_after(nest.to_json(spec), kept)
    groups = [one.with_names(new) for one in after.groups]
    stamped = after.with_other_values(fingerprint, touched)
    return replace(stamped, spec=spec, groups=groups, renames=base.renames + bool(new))


def _reshape(
    root: Location, operation: str, change: Callable[[Manifest], Manifest] | None
) -> Dataset:
    """Commit a change, if there is one, to a dataset that must exist."""
    manifest = versions.load(root, whole=False)
    if change:
        manifest = versions.commit(
            root, operation, lambda base: change(base or versions.load(root))
        )
    return Dataset(Reader(root, manifest))
