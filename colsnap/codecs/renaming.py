"""Other keys for some of the dicts in a nest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from colsnap.codecs import nest
from colsnap.codecs.aliases import Key, Spec
from colsnap.errors import ExistsError, UsageError

Path: TypeAlias = tuple[Key, ...]
Moves: TypeAlias = dict[Path, Key]
"""The new key for the last of each path."""


def _nodes(node: Spec, path: Path = ()) -> Iterator[tuple[Path, Spec]]:
    """The path of everything below a node, each with its parent."""
    for key, child in (nest.children(node) or {}).items():
        yield (*path, key), node
        yield from _nodes(child, (*path, key))


def moves_in(spec: Spec, mapping: Mapping[Any, Any]) -> Moves:
    """What a user's mapping means. Its keys are as for `nest.resolve`."""
    nodes, moves = {nest.name_of(path): (path, parent) for path, parent in _nodes(spec)}, Moves()
    for old, new in mapping.items():
        own = nest.name_of(old if isinstance(old, tuple) else (old,))
        if not (found := nodes.get(own) or nodes.get(str(old))):
            known = list(nest.flatten(spec))[:50]
            raise UsageError(f"there is no column {old!r}; the columns are {known}")
        path, parent = found
        if not isinstance(parent, dict):
            raise UsageError(f"only the keys of dicts can be renamed, and {old!r} is in a tuple")
        if not isinstance(new, str) and type(new) is not int:
            raise UsageError(f"a new name is a str or an int, found {new!r:.80}")
        if len(path) > 1 and isinstance(new, str):  # "a/b" may become "c" or "a/c"
            new = new.removeprefix(f"{nest.name_of(path[:-1])}/")
            if "/" in new:
                raise UsageError(f"{old!r} cannot become {new!r}: a column stays in its own dict")
        if moves.setdefault(path, new) != new:
            raise UsageError(f"{old!r} is given two new names")
    return moves


def renamed(node: Spec, moves: Moves, path: Path = ()) -> Any:
    """The same nest, in the same order, with the new keys."""
    if (children := nest.children(node)) is None:
        return node
    items, taken = {}, set()
    for key, child in children.items():
        if str(new := moves.get((*path, key), key)) in taken:
            raise ExistsError(f"there would be two columns called {nest.name_of((*path, new))!r}")
        taken.add(str(new))
        items[new] = renamed(child, moves, (*path, key))
    return nest.like(node, items)
