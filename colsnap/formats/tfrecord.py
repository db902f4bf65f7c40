"""Reads TFRecord files of `Example`, of `SequenceExample`, or of opaque records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk, offsets_of, split
from colsnap.codecs.column import NONE, Column, numpy_dtype
from colsnap.codecs.stage import encode_rows
from colsnap.codecs.tensors import Array, Ragged
from colsnap.engine.storage import Location
from colsnap.errors import FormatError, SpecError
from colsnap.formats import features, framing, wire
from colsnap.formats.features import SECTIONS, Feature, Key
from colsnap.formats.foreign import Foreign, Part, Restart, each_file, opaque_spec
from colsnap.formats.framing import TFRECORD, Records
from colsnap.formats.wire import Spans, Strings

_BATCH_CELLS = 4 << 20  # a feature that a record lacks takes a slot all the same


def recognises(file: Location) -> bool:
    """Whether the file's contents start with a sound record header, or are empty."""
    head = TFRECORD.open(file).head(12)
    return not head or TFRECORD.starts(head)


def open_records(files: Sequence[Location], spec: Any) -> Foreign:
    """TFRecord files, one after another. A spec that is just `bytes` keeps the records opaque."""
    may_be_opaque = spec is None or list(nest.flatten(spec).values()) == [Column("bytes")]
    if spec == Column("bytes") or (may_be_opaque and not _holds_examples(files)):
        spec = opaque_spec(spec)
        batches, parts = partial(_opaque, files, spec), each_file(_opaque, files, spec)
        return Foreign("TFRecord of opaque records", batches, spec, parts=parts)
    found = _Examples(files, spec)
    learn = found.learn if spec is None else None
    return Foreign("TFRecord of Examples", found.batches, spec, parts=found.parts, learn=learn)


def _records(files: Sequence[Location]) -> Iterator[Records]:
    return framing.interleave([framing.Shard(files, TFRECORD, 1)])


def _opaque(files: Sequence[Location], spec: Any) -> Iterator[Any]:
    for batch in _records(files):
        records = batch.payloads.copy()
        chunk = Chunk(Column("bytes"), len(batch), records.values, records.offsets)
        yield nest.unflatten(spec, [chunk])


def _holds_examples(files: Sequence[Location]) -> bool:
    """Judged by the first record that is long enough to hold a feature."""
    for batch in _records(files):
        if len(first := batch.payloads[batch.payloads.sizes > 4][:1]):
            try:
                return bool(features.parse(first))
            except FormatError:
                return False
            except SpecError:
                return True
    return False


class _Seen(NamedTuple):
    """What a feature has held so far."""

    dtype: str | None = None
    fewest: float = math.inf  # values in a record, or in a step
    most: float = -math.inf

    def column(self, listed: bool) -> Column:
        if self.dtype is None and not listed:
            return NONE
        dtype = self.dtype or "float32"
        if not listed:
            return Column(dtype, () if self.fewest == self.most == 1 else (None,))
        if self.fewest != self.most or not self.most:
            return Column(dtype, (None, None), kind="ragged")
        return Column(dtype, (None,) if self.most == 1 else (None, int(self.most)))


def _merged(seen: dict[Key, _Seen], more: dict[Key, _Seen]) -> dict[Key, _Seen]:
    seen = dict(seen)
    for key, new in more.items():
        dtype, fewest, most = seen.get(key, _Seen())
        if dtype and new.dtype not in (None, dtype):
            raise features.mixed_types(key.name, [dtype, str(new.dtype)])
        seen[key] = _Seen(dtype or new.dtype, min(fewest, new.fewest), max(most, new.most))
    features.refuse_too_many(len(seen))
    return seen


def _seen_in(file: Location) -> dict[Key, _Seen]:
    examples = _Examples([file], None)
    for records in _records([file]):
        examples.seen = records.parse(examples._survey)[1]
    return examples.seen


class _Examples:
    def __init__(self, files: Sequence[Location], spec: Any) -> None:
        self.files, self.spec = files, spec
        self.seen: dict[Key, _Seen] = {}
        self.columns: dict[Key, Column] = {}
        if spec is not None:
            self.columns = dict(
                zip(features.keys_of(spec), nest.flatten(spec).values(), strict=True)
            )
            if not self.columns:
                raise SpecError("the spec names no feature")
            for key, column in self.columns.items():
                if column != NONE and not features.is_flat(column, key.listed):
                    raise SpecError(f"feature {key.name!r} cannot be read as {column}")

    def __colsnap_key__(self) -> Any:
        """What the batches depend on, however many records it took to learn the columns."""
        return list(self.files), self.spec, self.columns

    def parts(self) -> list[Part]:
        """Each file, with the columns that are known, or else that the first batch suggests."""
        if self.spec is None and not self.seen:
            for records in islice(_records(self.files), 1):
                self.seen = records.parse(self._survey)[1]
        parts = []
        for file in self.files:
            one = _Examples([file], self.spec)
            if self.spec is None:
                one.seen = self.seen
                one._settle()
            parts.append(Part(file, partial(one.batches, started=True)))
        return parts

    def learn(self, map_files: Callable[[Any, Any], Iterable[dict[Key, _Seen]]]) -> None:
        """Survey every file."""
        for seen in map_files(_seen_in, self.files):
            self.seen = _merged(self.seen, seen)

    def batches(self, started: bool = False) -> Iterator[Any]:
        stream = _records(self.files)
        for records in stream:
            found = None
            if self.spec is None:
                found, self.seen = records.parse(self._survey)
                if self._settle() and started:
                    for rest in stream:
                        self.seen = rest.parse(self._survey)[1]
                    self._settle()
                    raise Restart
            if self.columns:
                step = _BATCH_CELLS // len(self.columns) + 1
                if found is not None and len(records) <= step:
                    yield self._batch(records.payloads, found)
                else:
                    for start in range(0, len(records), step):
                        yield records.parse(self._batch, start, start + step)
            started = True

    def _survey(self, records: Spans) -> tuple[dict[Key, Feature], dict[Key, _Seen]]:
        found = features.parse(records)
        more = {
            key: _Seen(f.dtype, f.counts.min(), f.counts.max()) if len(f.counts) else _Seen(f.dtype)
            for key, f in found.items()
        }
        return found, _merged(self.seen, more)

    def _settle(self) -> bool:
        """Choose columns for all that has been seen, and say whether that changed them."""
        before = self.columns
        self.columns = {key: self.seen[key].column(key.listed) for key in sorted(self.seen)}
        return self.columns != before

    def _batch(self, records: Spans, found: dict[Key, Feature] | None = None) -> Any:
        found = features.parse(records) if found is None else found
        chunks = {}
        for key, column in self.columns.items():
            try:
                chunks[key] = _chunk(found.get(key), column, len(records), self.spec is not None)
            except SpecError as error:
                raise SpecError(f"feature {key.name!r}: expected {column}, found {error}") from None
        if self.spec is not None:
            return nest.unflatten(self.spec, chunks.values())
        sections = [{k.name: c for k, c in chunks.items() if k.listed == i} for i in (False, True)]
        return dict(zip(SECTIONS, sections, strict=True)) if sections[1] else sections[0]


def _chunk(feature: Feature | None, column: Column, count: int, enforced: bool) -> Chunk:
    """A feature of `count` records as `column`, or else as the narrowest form of it that fits."""
    valid = np.zeros(count, bool)
    if feature is not None:
        valid[feature.rows] = True
    if not valid.all():
        if enforced and not column.optional:
            raise SpecError("a record without it")
        column = replace(column, optional=True)
    if feature is None or not len(feature.rows):
        if column.shape != ():  # no row says what shape the column has
            return Chunk(NONE, count, np.empty(0, np.uint8), valid=valid)
        feature = Feature(np.empty(0, np.int64), None, None, np.empty(0, np.int64))

    values, counts = _cast(feature, column), feature.counts
    if feature.steps is not None:
        ends = offsets_of(counts)
        if column.kind == "ragged":
            flat = _objects(values, column) if isinstance(values, Strings) else values
            splits = (
                offsets_of(n).astype(column.splits_dtype) for n in split(counts, feature.steps)
            )
            return _rows(list(map(Ragged, split(flat, ends[feature.steps]), splits)), valid, column)
        _check_counts(counts, counts != math.prod(column.dims[1:]), "a step")
        counts = np.diff(ends[feature.steps])

    unit = math.prod(size for size in column.dims if size is not None)
    if None not in column.dims:
        _check_counts(counts, counts != unit, "a record")
    else:
        _check_counts(counts, counts % unit > 0, "a record")
    sizes = counts // max(unit, 1)  # of the dimension that varies
    if None in column.dims and (sizes == sizes[0]).all():
        column = replace(column, shape=_fill(column, int(sizes[0])))

    if column.dtype == "bytes" and len(column.dims) == 1:
        blobs = _string_vectors(values, counts)
        offsets = offsets_of(_spread(blobs.sizes, valid))
        return Chunk(column, count, blobs.values, offsets, valid=valid if column.optional else None)
    if column.form in ("blob", "str"):
        flat_rows = split(_objects(values, column), offsets_of(counts))
        shapes = (_fill(column, size) for size in sizes.tolist())
        return _rows(list(map(np.reshape, flat_rows, shapes)), valid, column)
    chunk = Chunk(column, count, values, valid=valid if column.optional else None)
    if column.form == "bytes":
        chunk.values, counts = values.values, values.sizes
    if column.row_items is None:
        chunk.offsets = offsets_of(_spread(counts, valid))
    else:
        chunk.values = _spread(values.reshape(len(counts), column.row_items), valid).ravel()
    if column.stores_shapes:
        shape = np.broadcast_arrays(*(sizes if size is None else size for size in column.dims))
        chunk.shapes = _spread(np.stack(shape, 1), valid)
    return chunk


def _string_vectors(strings: Strings, counts: Array) -> Strings:
    """Runs of strings as the blobs that `codecs.blobs.encode` would make of them one by one."""
    items = wire.join(wire.field(0x1A, [strings]), len(strings.sizes)).grouped(offsets_of(counts))
    shapes = wire.field(0x0A, wire.number_parts(counts))
    return wire.join(wire.field(0x0A, [*shapes, items]), len(counts))


def _fill(column: Column, size: int) -> tuple[int, ...]:
    return tuple(size if known is None else known for known in column.dims)


def _check_counts(counts: Array, wrong: Array, where: str) -> None:
    if wrong.any():
        raise SpecError(f"{where} with {counts[wrong][0]} values")


def _spread(rows: Array, valid: Array) -> Array:
    """The rows at the valid places, with zeros between."""
    if len(rows) == len(valid):
        return rows
    spread = np.zeros((len(valid), *rows.shape[1:]), rows.dtype)
    spread[valid] = rows
    return spread


def _rows(rows: list[Any], valid: Array, column: Column) -> Chunk:
    given = iter(rows)
    return encode_rows([next(given) if has else None for has in valid.tolist()], column)


def _objects(values: Any, column: Column) -> Array:
    strings = values.spans().tolist()
    try:
        return np.array(
            list(map(bytes.decode, strings)) if column.dtype == "str" else strings, object
        )
    except UnicodeError:
        raise SpecError("bytes that are not UTF-8") from None


def _cast(feature: Feature, column: Column) -> Any:
    """The values in the column's dtype, which must hold them exactly."""
    textual = column.dtype in ("bytes", "str")
    if feature.dtype is None:
        return Strings.of([]) if textual else np.empty(0, numpy_dtype(column.dtype or "float32"))
    if column.dtype is None or textual != (feature.dtype == "bytes"):
        raise SpecError(feature.dtype)
    if textual:
        return feature.values
    cast, lost = features.exactly(feature.values, numpy_dtype(column.dtype))
    if lost is not None:
        raise SpecError(f"the value {lost}")
    return cast
