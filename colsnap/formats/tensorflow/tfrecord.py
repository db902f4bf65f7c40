"""TFRecord files of `Example`, of `SequenceExample`, or of opaque records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import NONE, Column, numpy_dtype
from colsnap.codecs.forms import meaning
from colsnap.codecs.protobuf import arrays
from colsnap.codecs.protobuf.arrays import Arrays
from colsnap.codecs.protobuf.wire import Spans, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import FormatError, SpecError
from colsnap.formats.base import streams
from colsnap.formats.base.foreign import Foreign, Part, Request, Restart, each_file, opaque_spec
from colsnap.formats.tensorflow import features, framing
from colsnap.formats.tensorflow.features import SECTIONS, Feature, Key
from colsnap.formats.tensorflow.framing import TFRECORD, Records
from colsnap.formats.tensorflow.tfrecord_export import target

__all__ = ["chunks_of", "read", "recognises", "target"]

_EXAMPLES = "TFRecord of Examples"
_JUDGED_RECORDS = 100
_BATCH_CELLS = 4 << 20  # a feature that a record lacks takes a slot all the same


def recognises(file: Location, head: bytes) -> bool:
    """Whether the file, plain or compressed, starts with a record's header and its CRC."""
    return TFRECORD.starts(head) or TFRECORD.starts(
        bytes(streams.open_compressed(file, head).read(12))
    )


def read(request: Request) -> Foreign:
    """TFRecord files, one after another. A spec that is just `bytes` keeps the records opaque."""
    files, spec = request.files, request.spec
    may_be_opaque = spec is None or list(nest.flatten(spec).values()) == [Column("bytes")]
    if spec == Column("bytes") or (may_be_opaque and not _holds_examples(files)):
        spec = opaque_spec(spec)
        batches, parts = partial(_opaque, files, spec), each_file(_opaque, files, spec)
        return Foreign("TFRecord of opaque records", batches, spec, parts=parts)
    if spec is not None:
        given = spec, _named_by(spec)
        batches, parts = partial(_specified, files, *given), each_file(_specified, files, *given)
        return Foreign(_EXAMPLES, batches, spec, parts=parts)
    seen: dict[Key, _Seen] = {}

    def guessed_parts() -> list[Part]:
        seen.update(seen or _seen_in(files, 1))
        return [Part(f, partial(_guessed, [f], dict(sorted(seen.items())), True)) for f in files]

    def learn(map_files: Callable[[Any, Any], Iterable[dict[Key, _Seen]]]) -> None:
        for more in map_files(_seen_in, [[file] for file in files]):
            _note(seen, more)

    return Foreign(_EXAMPLES, partial(_guessed, files, seen), parts=guessed_parts, learn=learn)


def _records(files: Sequence[Location]) -> Iterator[Records]:
    return framing.interleave([files], TFRECORD)


def _opaque(files: Sequence[Location], spec: Spec) -> Iterator[Any]:
    for batch in _records(files):
        yield nest.unflatten(spec, [arrays.of_bytes(Column("bytes"), batch.payloads.copy())])


def _holds_examples(files: Sequence[Location]) -> bool:
    """Judged by the first record with a value. Other messages may parse as names without any."""
    left = _JUDGED_RECORDS
    for batch in framing.interleave([files], TFRECORD, peek=True):
        for at in np.flatnonzero(batch.payloads.sizes > 4).tolist():
            try:
                found = features.parse(batch.payloads[at : at + 1])
            except FormatError:
                return False
            except SpecError:
                return True
            if any(feature.dtype or feature.steps is not None for feature in found.values()):
                return True
            if not (left := left - 1):
                return False
    return False


def _named_by(spec: Spec) -> dict[Key, Column]:
    """The features that a user's spec asks for."""
    columns = dict(zip(features.keys_of(spec), nest.flatten(spec).values(), strict=True))
    if not columns:
        raise SpecError("the spec names no feature")
    for key, column in columns.items():
        if column != NONE and not features.is_flat(column, key.listed):
            raise SpecError(f"feature {key.name!r} cannot be read as {column}")
    return columns


def _specified(files: Sequence[Location], spec: Spec, columns: dict[Key, Column]) -> Iterator[Any]:
    for records in _records(files):
        for chunks in _in_steps(records, columns, True):
            yield nest.unflatten(spec, chunks.values())


class _Seen(NamedTuple):
    """What a feature has held so far."""

    dtype: str | None = None
    width: int | None = None  # the values in each record or step, or 0 if that sets no shape

    def column(self, listed: bool) -> Column:
        if not listed:
            return Column(self.dtype, () if self.width == 1 else (None,)) if self.dtype else NONE
        if not self.width:
            return Column(self.dtype or "float32", (None, None), kind="ragged")
        return Column(self.dtype, (None,) if self.width == 1 else (None, self.width))


def _note(seen: dict[Key, _Seen], more: dict[Key, _Seen]) -> None:
    for key, new in more.items():
        dtype, width = seen.get(key, new)
        if dtype and new.dtype not in (None, dtype):
            raise features.mixed_types(key.name, [dtype, str(new.dtype)])
        widths = {width, new.width} - {None}
        seen[key] = _Seen(dtype or new.dtype, 0 if len(widths) > 1 else next(iter(widths), None))
    features.refuse_too_many(len(seen))


def _survey(seen: dict[Key, _Seen], records: Spans) -> dict[Key, Feature]:
    """The features of some records, which are noted in `seen`."""
    found, more = features.parse(records), {}
    for key, feature in found.items():
        width = int(feature.counts[0]) if len(feature.counts) else None
        if width and ((feature.counts != width).any() or (width > 1 and not key.listed)):
            width = 0
        more[key] = _Seen(feature.dtype, width)
    _note(seen, more)
    return found


def _seen_in(files: Sequence[Location], batches: int | None = None) -> dict[Key, _Seen]:
    seen: dict[Key, _Seen] = {}
    for records in islice(_records(files), batches):
        records.parse(partial(_survey, seen))
    return seen


def _guessed(
    files: Sequence[Location], seen: dict[Key, _Seen], bound: bool = False
) -> Iterator[Any]:
    """Batches in the columns that `seen` implies. Once `bound` to those, a change is a restart."""

    def implied() -> dict[Key, Column]:
        return {key: seen[key].column(key.listed) for key in sorted(seen)}

    stream, columns = _records(files), implied()
    for records in stream:
        before, found = dict(seen), records.parse(partial(_survey, seen))
        if seen != before and (wider := implied()) != columns:
            if bound:
                for rest in stream:
                    rest.parse(partial(_survey, seen))
                raise Restart
            columns = wider
        bound = True
        for chunks in _in_steps(records, columns, False, found) if columns else ():
            sections = [{k.name: c for k, c in chunks.items() if k.listed == i} for i in (0, 1)]
            yield dict(zip(SECTIONS, sections, strict=True)) if sections[1] else sections[0]


def _in_steps(
    records: Records, columns: dict[Key, Column], enforced: bool, found: Any = None
) -> Iterator[dict[Key, Chunk]]:
    """Records as chunks of bounded size. `found` is their features, if those are parsed."""

    def chunks(some: Spans) -> dict[Key, Chunk]:
        return chunks_of(some, columns, enforced, found if len(some) == len(records) else None)

    for start in range(0, len(records), step := _BATCH_CELLS // len(columns) + 1):
        yield records.parse(chunks, start, start + step)


def chunks_of(
    examples: Spans, columns: dict[Key, Column], enforced: bool = True, found: Any = None
) -> dict[Key, Chunk]:
    """Some features of serialized Examples. `found` is all their features, if those are parsed."""
    held, made = found or features.parse(examples), {}
    for key, column in columns.items():
        try:
            chunk = _chunk(held.get(key), column.bare, len(examples), enforced)
            made[key] = meaning.restored(chunk, column)
        except SpecError as error:
            raise SpecError(f"feature {key.name!r}: expected {column}, found {error}") from None
    return made


def _chunk(feature: Feature | None, column: Column, count: int, enforced: bool) -> Chunk:
    """A feature of `count` records in the narrowest form of `column` that holds it."""
    valid = np.zeros(count, bool)
    if feature is not None:
        valid[feature.rows] = True
    if enforced and not column.optional and not valid.all():
        raise SpecError("a record without it")
    if feature is None or not len(feature.rows):
        if column.shape != ():  # no row says what shape the column has
            return Chunk(NONE, count, np.empty(0, np.uint8), valid=valid)
        feature = Feature(np.empty(0, np.int64), None, None, np.empty(0, np.int64))
    tensors = _tensors(feature, column)
    settled = column.shape == () or (column.kind == "ragged" and column.dims[0] is None)
    found = column if settled else arrays.column_of(column.kind, tensors)
    return arrays.to_chunk(found, tensors, owned=True).spread(valid)


def _tensors(feature: Feature, column: Column) -> list[Arrays]:
    values, counts, steps = _cast(feature, column), feature.counts, feature.steps
    offsets = offsets_of(counts)
    if steps is not None:
        offsets = offsets[steps]
        if column.kind == "ragged":
            splits = arrays.splits_of(counts, steps, column.splits_dtype)
            return [splits, arrays.vectors(column.dtype, values, offsets)]
        _check_counts(counts, counts != math.prod(column.dims[1:]), "a step")
        counts = np.diff(offsets)
    unit = math.prod(size for size in column.dims if size is not None)
    _check_counts(counts, counts % unit > 0 if None in column.dims else counts != unit, "a record")
    shapes = np.empty((len(counts), len(column.dims)), np.int64)
    for axis, size in enumerate(column.dims):
        shapes[:, axis] = counts // unit if size is None else size
    return [Arrays(column.dtype, shapes, values, offsets)]


def _check_counts(counts: Array, wrong: Array, where: str) -> None:
    if wrong.any():
        raise SpecError(f"{where} with {counts[wrong][0]} values")


def _cast(feature: Feature, column: Column) -> Any:
    """The values in the column's dtype, which must hold them exactly."""
    textual = column.dtype in ("bytes", "str")
    if feature.dtype is None:
        return Strings.of([]) if textual else np.empty(0, numpy_dtype(column.dtype or "float32"))
    if column.dtype is None or textual != (feature.dtype == "bytes"):
        raise SpecError(feature.dtype)
    if column.dtype == "str" and not feature.values.is_text():
        raise SpecError("bytes that are not UTF-8")
    if textual:
        return feature.values
    cast, lost = arrays.exactly(feature.values, numpy_dtype(column.dtype))
    if lost is not None:
        raise SpecError(f"the value {lost}")
    return cast
