"""Nests of dicts, tuples and namedtuples, whose leaves are columns."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Container, Iterable, Mapping, Sized
from dataclasses import replace
from functools import cache
from itertools import accumulate, count
from typing import Any

import numpy as np

from colsnap.codecs.aliases import Key, Spec
from colsnap.codecs.column import NONE, Column
from colsnap.errors import SpecError, UsageError

MAX_DEPTH = 100


@cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The namedtuple class for stored rows. Its instances pickle, though no module defines it."""
    make: Any = namedtuple
    made = make(name, fields, rename=True)
    made.__reduce__ = lambda self: (_named_instance, (name, fields, tuple(self)))
    return made


def _named_instance(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(name, fields)._make(values)


def children(node: Any) -> dict[Any, Any] | None:
    """A node's children by key, field name or position. None for a leaf."""
    if isinstance(node, dict):
        return node
    if type(node) in (Column, np.ndarray):  # asking `Mapping` is slow
        return None
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return dict(node) if isinstance(node, Mapping) else None


def like(node: Any, items: dict[Any, Any]) -> Any:
    """A node of the same kind as `node`, with these children."""
    if not isinstance(node, tuple):
        return items
    if hasattr(node, "_fields"):
        return named_tuple(type(node).__name__, tuple(items))._make(items.values())
    return tuple(items.values())


def _escaped(key: Key) -> str:
    return str(key).replace("\\", "\\\\").replace("/", "\\/")


def name_of(path: tuple[Key, ...]) -> str:
    """The name of the column at these keys."""
    return "/".join(map(_escaped, path))


def _map(function: Callable[[str, Any], Any], node: Any, name: str = "", depth: int = 0) -> Any:
    items = children(node)
    if items is None:
        return function(name, node)
    if depth >= MAX_DEPTH:
        raise SpecError(f"an element may be nested at most {MAX_DEPTH} levels deep")
    prefix, mapped = f"{name}/" if depth else "", {}
    for key, item in items.items():
        if not isinstance(key, str) and (type(key) is not int or str(key) in items):
            raise SpecError(f"dict keys must be distinct strings or integers, found {key!r}")
        mapped[key] = _map(function, item, prefix + _escaped(key), depth + 1)
    return like(node, mapped)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nesting, with `function` applied to each leaf."""
    return _map(lambda _, leaf: function(leaf), nest)


def flatten(nest: Any) -> dict[str, Any]:
    """The leaves in order, by column name: the keys on the way there, joined by slashes."""
    leaves: dict[str, Any] = {}
    _map(leaves.__setitem__, nest)
    return leaves


def builder(nest: Any) -> Callable[[Iterable[Any]], Any]:
    """A quick function that nests leaves, given in the order of `flatten`, as `nest` does."""
    steps: list[tuple[Any, Any, list[tuple[Any, int]]]] = []
    leaves = count()

    def plan(node: Any) -> int:
        """Where a node will be: leaves count from the front, and other nodes from the back."""
        if (items := children(node)) is None:
            return next(leaves)
        places = [(key, plan(item)) for key, item in items.items()]
        if isinstance(node, tuple):
            steps.append((None, getattr(type(node), "_make", tuple), places))
        else:
            steps.append((dict.fromkeys(items), None, places))
        return -len(steps)

    root, room = plan(nest), [None] * len(steps)

    def build(given: Iterable[Any]) -> Any:
        nodes, place = [*given, *room], 0
        for blank, make, places in steps:
            place -= 1
            if make:
                nodes[place] = make([nodes[at] for _, at in places])
                continue
            node = nodes[place] = blank.copy()  # quicker than growing a new dict
            for key, at in places:
                node[key] = nodes[at]
        return nodes[root]

    return build


def unflatten(nest: Any, leaves: Iterable[Any]) -> Any:
    """`leaves`, in the order of `flatten`, nested as `nest` is."""
    return builder(nest)(leaves)


def replaced(
    node: Any,
    places: Container[tuple[Key, ...]],
    change: Callable[[Any, tuple[Key, ...]], Any],
    path: tuple[Key, ...] = (),
) -> Any:
    """The same nest, with `change(node, path)` in place of the node at each of these key paths."""
    if path in places:
        return change(node, path)
    if (items := children(node)) is None:
        return node
    return like(node, {k: replaced(item, places, change, (*path, k)) for k, item in items.items()})


def optional_keys(spec: Spec) -> list[Key]:
    """The keys that a dict may lack: those under which `spec` has only optional columns."""
    items = spec.items() if isinstance(spec, dict) else ()
    leaves = {key: flatten(node).values() for key, node in items}
    return [key for key, found in leaves.items() if found and all(c.optional for c in found)]


def filled(spec: Spec, value: Any, absent: Any = None) -> Any:
    """`value` with `absent` at each leaf under the `optional_keys` that it lacks."""
    if (expected := children(spec)) is None or (found := children(value)) is None:
        return value
    items = {key: filled(expected.get(key, NONE), item, absent) for key, item in found.items()}
    for key in () if isinstance(value, tuple) else optional_keys(spec):
        if key not in items:
            items[key] = map_leaves(lambda _: absent, expected[key])
    return like(value, items)


def filled_batch(spec: Spec, batch: Any) -> Any:
    """`filled` for a batch, with a None for each row."""
    count = next((len(leaf) for leaf in flatten(batch).values() if isinstance(leaf, Sized)), 0)
    return filled(spec, batch, [None] * count)


def match(nest: Any, value: Any, path: tuple[Key, ...] = ()) -> list[Any]:
    """What `value` has at each leaf of `nest`. Raises if it is nested otherwise."""
    expected = children(nest)
    if expected is None:
        return [value]
    found = children(value)
    if (
        found is None
        or isinstance(nest, tuple) != isinstance(value, tuple)
        or found.keys() != expected.keys()
    ):
        where = f"at {name_of(path)!r}, " if path else ""
        keyed = found is not None and not isinstance(nest, tuple) and not isinstance(value, tuple)
        if found is not None and keyed:
            missing = [f"no {key!r}" for key in expected if key not in found]
            extra = [f"an extra {key!r}" for key in found if key not in expected]
            difference = ", ".join((missing + extra)[:8])
        else:
            difference = _outline(value)
        way_out = ""
        if keyed and path:
            way_out = '; a spec with Column("json") there takes any keys'
        elif keyed:
            way_out = "; with spec=, a key that it calls optional may be absent"
        raise SpecError(f"{where}expected {_outline(nest)}, found {difference}{way_out}")
    return [leaf for key in expected for leaf in match(expected[key], found[key], (*path, key))]


def _outline(node: Any) -> str:
    items = children(node)
    if isinstance(column := getattr(node, "column", node), Column):  # it, or a chunk of it
        return f"one column of {column}"
    if items is None:
        return "None" if node is None else f"a {type(node).__name__}"
    if isinstance(node, tuple) and not hasattr(node, "_fields"):
        return f"a tuple of {len(node)}"
    keys = ", ".join(map(repr, list(items)[:8])) + (", ..." if len(items) > 8 else "")
    return f"a {'namedtuple' if isinstance(node, tuple) else 'dict'} of ({keys})"


def as_spec(spec: object) -> Any:
    """A user's spec, in which a bare dtype stands for a scalar, as a nest of columns."""

    def column(leaf: Any) -> Column:
        if isinstance(leaf, list):
            raise SpecError(f"a spec's leaves are dtypes or colsnap.Column, found {leaf!r}")
        if leaf is None:
            return NONE
        return leaf if isinstance(leaf, Column) else Column(leaf)

    return map_leaves(column, spec)


def join_specs(stored: Spec, other: Spec) -> Any:
    """The narrowest spec that holds the elements of both, nested as `stored` is."""
    joined = []
    for (name, mine), theirs in zip(flatten(stored).items(), match(stored, other), strict=True):
        if children(theirs) is not None:
            way_out = "; copy that side first with the other's spec" if mine.is_json else ""
            raise SpecError(f"column {name!r}: expected {mine}, found {_outline(theirs)}{way_out}")
        column = mine.join(theirs)
        # Numbers that were written without names may stand for anything.
        unnamed = any(side.dtype is not None and not side.classes for side in (mine, theirs))
        if column is None or (column.classes and unnamed):
            way_out = mine.way_out(theirs)
            raise SpecError(f"column {name!r}: expected {mine}, found {theirs}{way_out}")
        causes = {
            cause: getattr(theirs, cause)
            for cause in ("variable_since", "optional_since")
            if column != mine and getattr(column, cause) is None
        }
        joined.append(replace(column, **causes) if causes else column)
    return unflatten(stored, joined)


def with_classes_of(stored: Spec, given: Spec) -> Any:
    """A user's spec for an append, with the stored class names where it leaves them out."""
    known = flatten(stored)

    def named(name: str, column: Column) -> Column:
        mine = known.get(name, column)
        takes = mine.base == column.base and not column.classes and column.stored_as == "numbers"
        return replace(column, classes=mine.classes) if takes else column

    return _map(named, given)


def resolve(spec: Spec, wanted: Key) -> list[str]:
    """The names of the columns at or under `wanted`: a top-level key, a name or a key path."""
    return resolver(spec)(wanted)


def resolver(spec: Spec) -> Callable[[Key], list[str]]:
    """`resolve` for many keys, none of which then costs a walk through the whole spec."""
    names = list(flatten(spec))
    under: dict[str, list[str]] = {}
    for name in names:
        for prefix in accumulate(name.split("/"), "{}/{}".format):
            under.setdefault(prefix, []).append(name)

    def resolve(wanted: Key) -> list[str]:
        path = wanted if isinstance(wanted, tuple) else (wanted,)
        if found := under.get(name_of(path)) or under.get(str(wanted)):
            return list(found)
        raise UsageError(f"there is no column {wanted!r}; the columns are {names[:50]}")

    return resolve


def listed(columns: Any) -> list[Key]:
    """The `columns=` option, which may be one column alone, as a list."""
    is_many = isinstance(columns, Iterable) and not isinstance(columns, str)
    return list(columns) if is_many else [columns]


def names_under(spec: Spec, wanted: list[Key]) -> set[str]:
    """`resolve` for each of several."""
    if not wanted:
        raise UsageError("columns= is empty; name at least one column, or pass None for all")
    return set().union(*map(resolver(spec), wanted))


def select(spec: Spec, keep: Container[str]) -> Any:
    """The part of `spec` that has the columns of these names."""

    def prune(node: Any) -> Any:
        items = children(node)
        if items is None:
            return node
        kept = {key: part for key, item in items.items() if (part := prune(item)) is not None}
        return like(node, kept) if kept else None

    return prune(_map(lambda name, leaf: leaf if name in keep else None, spec))


def to_json(spec: Any) -> dict[str, Any]:
    """A spec as manifests record it."""
    items = children(spec)
    if items is None:
        return {"column": spec.to_json()}
    nodes = [to_json(item) for item in items.values()]
    if not isinstance(spec, tuple):
        return {"dict": nodes, "keys": list(items)}
    if hasattr(spec, "_fields"):
        return {"tuple": nodes, "keys": list(items), "name": type(spec).__name__}
    return {"tuple": nodes}


def from_json(node: dict[str, Any]) -> Any:
    """The inverse of `to_json`."""
    if "column" in node:
        return Column.from_json(node["column"])
    if "dict" in node:
        return dict(zip(node["keys"], map(from_json, node["dict"]), strict=True))
    items = tuple(map(from_json, node["tuple"]))
    return named_tuple(node["name"], tuple(node["keys"]))._make(items) if "name" in node else items
