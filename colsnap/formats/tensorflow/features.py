"""Parses many `Example` or `SequenceExample` messages at once, feature by feature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import expand, offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.protobuf import proto, wire
from colsnap.codecs.protobuf.wire import IrregularError, Spans, Strings
from colsnap.codecs.tensors import Array
from colsnap.errors import Error, FormatError, SpecError

SECTIONS = ("context", "feature_lists")
TAGS = {"bytes": 0x0A, "float32": 0x12, "int64": 0x1A}  # of each kind of list in a Feature
MAX_FEATURES = 20_000
HINT = "to keep the records unparsed, give the spec bytes"

# An Example is a SequenceExample without feature lists.
_Example = proto.declare(
    Example="1 Features context, 2 FeatureLists lists",
    Features="1 Entry[] entries",
    Entry="1 bytes key, 2 Feature value",
    FeatureLists="1 ListEntry[] entries",
    ListEntry="1 bytes key, 2 Steps value",
    Steps="1 Feature[] steps",
    Feature="1 Strings strings, 2 Floats floats, 3 Integers integers",
    Strings="1 bytes[] values",
    Floats="1 fixed32[] values",
    Integers="1 int64[] values",
).Example


class Key(NamedTuple):
    """A feature's name, and whether it is among the feature lists."""

    listed: bool
    name: str


@dataclass(slots=True)
class Feature:
    """One feature of a batch of records."""

    rows: Array  # the records that have it
    dtype: str | None  # None if it never has a list
    values: Any  # end to end: an array of numbers, or `Strings`
    counts: Array  # of the values in each of `rows`, or in each step of a feature list
    steps: Array | None = None  # of a feature list: each row's offset in `counts`


def keys_of(spec: Spec) -> list[Key]:
    """The feature that each leaf of a spec stands for. Nested names are joined by slashes."""

    def paths(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if (items := nest.children(node)) is None:
            yield path
        for key, item in (items or {}).items():
            yield from paths(item, (*path, str(key)))

    sections = spec if isinstance(spec, dict) else {}
    sequence = "feature_lists" in sections and set(sections) <= set(SECTIONS)
    if sequence and all(isinstance(section, dict) for section in sections.values()):
        keys = [Key(path[0] != "context", "/".join(path[1:])) for path in paths(spec, ())]
    else:
        keys = [Key(False, "/".join(path) if path else "value") for path in paths(spec, ())]
    if len(set(keys)) < len(keys):
        twice = next(key.name for key in keys if keys.count(key) > 1)
        raise SpecError(f"two columns would be the one feature {twice!r}")
    return keys


def is_flat(column: Column, listed: bool) -> bool:
    """Whether a list of values, or a list of such lists, is enough to tell a row of `column`."""
    dims = column.dims
    if column.kind == "ragged":
        return listed and len(dims) == 2
    if column.kind != "dense" or column.dtype == "variant" or column.shape is None:
        return False
    if listed:
        return bool(dims) and all(dims[1:])
    return None not in dims or (dims.count(None) == 1 and 0 not in dims)


def parse(records: Spans) -> dict[Key, Feature]:
    """The features of some records. Raises ValueError if one is no Example."""
    try:
        return records.read(_parse, _rewritten)
    except Error:
        raise
    except ValueError:
        raise FormatError(f"a record is no Example or SequenceExample; {HINT}") from None


def _rewritten(record: bytes) -> bytes:
    """Fields that an Example does not have are kept, so that they are refused and not lost."""
    return bytes(proto.parse(_Example, record).SerializeToString())


def _parse(records: Spans) -> dict[Key, Feature]:
    features = {}
    for listed, section in enumerate(records.fields(0x0A, 0x12)):
        entries, offsets = section.repeated(0x0A)
        if not len(entries):
            continue
        keys, bodies = entries.fields(0x0A, 0x12)
        names, codes = keys.copy().distinct()
        refuse_too_many(len(names))
        owners = np.repeat(np.arange(len(records)), np.diff(offsets))
        if listed:
            bodies, steps = bodies.repeated(0x0A)
        lists = _Lists(bodies)
        groups = split(
            np.argsort(codes.astype(np.uint16), kind="stable"), offsets_of(np.bincount(codes))
        )
        for name, picks in zip(map(_text, names), groups, strict=True):
            rows = owners[picks]
            if (again := rows[1:] == rows[:-1]).any():  # in a map, a key's last entry counts
                last = np.append(~again, True)
                picks, rows = picks[last], rows[last]
            if listed:
                picks, step_offsets = _ranges(steps, picks)
                feature = Feature(rows, *lists.take(name, picks), step_offsets)
            else:
                held = lists.kinds[picks] > 0  # TensorFlow too takes no list as no feature
                feature = Feature(rows[held], *lists.take(name, picks[held]))
            # In a list of Examples, as TF Ranking writes, a whole feature is in place of a name.
            wire.require(feature.dtype is not None or not name.startswith("\n"))
            features[Key(bool(listed), name)] = feature
    return features


def refuse_too_many(features: int) -> None:
    """Raise if records have so many different features that their names must be data."""
    if features > MAX_FEATURES:
        raise FormatError(f"the records have over {MAX_FEATURES:,} different features; {HINT}")


def _text(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeError:
        raise IrregularError from None


def _ranges(offsets: Array, picks: Array) -> tuple[Array, Array]:
    counts = offsets[picks + 1] - offsets[picks]
    return expand(offsets[picks], counts), offsets_of(counts)


class _Lists:
    """The values in many Feature messages, decoded together whatever their keys."""

    def __init__(self, features: Spans) -> None:
        self.kinds = np.zeros(len(features), np.uint8)  # a bit for each of `TAGS`
        self._values: dict[int, tuple[str, Any, Array]] = {}
        lists = features.fields(*TAGS.values())
        for index, (dtype, spans) in enumerate(zip(TAGS, lists, strict=True)):
            if not spans.found.any():
                continue
            wire.require(not self.kinds[spans.found].any())
            self.kinds[spans.found] = 1 << index
            items, offsets = spans.repeated(0x0A)
            if dtype != "bytes":  # then each item is a run of packed numbers
                packed = items.copy()
                if dtype == "int64":
                    numbers, runs = wire.unpack_varints(packed)
                    packed = Strings(numbers.view(np.uint8), runs * 8)
                wire.require(not (packed.offsets & 3).any())
                items = packed.grouped(offsets)
            self._values[1 << index] = dtype, items, offsets

    def take(self, name: str, picks: Array) -> tuple[str | None, Any, Array]:
        """The dtype and values of some of the Features, and how many values each has."""
        kinds = int(np.bitwise_or.reduce(self.kinds[picks]))
        if not kinds:
            return None, np.empty(0), np.zeros(len(picks), np.int64)
        if kinds not in self._values:
            raise mixed_types(name, [d for i, d in enumerate(TAGS) if kinds >> i & 1])
        dtype, items, offsets = self._values[kinds]
        if dtype == "bytes":
            picks, offsets = _ranges(offsets, picks)
            return dtype, items[picks].copy(), np.diff(offsets)
        raw = items.take(picks)
        return dtype, raw.values.view(dtype), raw.sizes // np.dtype(dtype).itemsize


def mixed_types(name: str, dtypes: list[str]) -> SpecError:
    """The error for a feature whose kind of list changes."""
    return SpecError(f"feature {name!r} holds both {' and '.join(dtypes)}; {HINT}")
