"""Elements with equal values: the first of each kind, and those that have given values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types
from xxhash import xxh3_64_intdigest

from colsnap.codecs.aliases import ColumnNames, Key
from colsnap.codecs.arrow import flat_rows, outward
from colsnap.codecs.arrow_arrays import from_numbers, to_lists, to_numbers
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import STEP_BYTES, Source
from colsnap.errors import SpecError, UsageError
from colsnap.index.ranking import stable_order
from colsnap.views import passes
from colsnap.views.by import By, Field, comparable
from colsnap.views.select import Select

# pyarrow's hash table keeps a copy of each value. Up to these sizes, that is no worse than hashes.
_SHORT_ROW, _MAX_HELD = 40, 1 << 30
_CACHED = 1 << 20  # values, whose hash table still fits a processor's cache
_DIGEST = np.dtype([("hash", np.uint64), ("size", np.int64)])


def firsts(source: Source, names: ColumnNames | None) -> Array:
    """The index of the first element with each distinct value, in rising order."""
    by = By(source, names)
    if not source.count:
        return np.empty(0, np.int64)
    fits = by.source.nbytes <= min(_SHORT_ROW * source.count, _MAX_HELD)
    return _by_values(by) if fits else _by_hashes(by)


def _by_values(by: By) -> Array:
    pieces = [map(comparable, by.arrays(b)) for b in passes.batches(by.source, by.schema)]
    keys = {
        str(at): _narrow(pa.chunked_array(own)) for at, own in enumerate(zip(*pieces, strict=True))
    }
    if len(keys) == 1 and _are_ids(keys["0"]):
        return _by_sorting(to_numbers(keys["0"].combine_chunks(), str(keys["0"].type)))
    table = pa.table({**keys, "index": from_numbers(np.arange(by.source.count))})
    found = table.group_by(list(keys)).aggregate([("index", "min")])
    return np.sort(to_numbers(found["index_min"].combine_chunks()))


def _are_ids(column: pa.ChunkedArray) -> bool:
    """Whether these are integers so far apart that a sort may be much quicker than a hash table."""
    if not types.is_integer(column.type) or column.null_count:
        return False
    low, high = (end.as_py() for end in compute.min_max(column).values())
    return bool(high - low > _CACHED)


def _by_sorting(numbers: Array) -> Array:
    order, kept = stable_order(numbers, False), np.zeros(len(numbers), bool)
    ranked = numbers[order]
    kept[order[np.append(True, ranked[1:] != ranked[:-1])]] = True
    return np.flatnonzero(kept)


def _narrow(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow groups strings several times quicker if their offsets have 32 bits."""
    is_small = flat_rows.is_string(column.type) and column.nbytes <= _MAX_HELD
    return column.cast(pa.binary()) if is_small else column


def _by_hashes(by: By) -> Array:
    """An element goes once its value has been compared with that of the first with its hash.

    Those that differ can only equal each other, so they start over, with another hash.
    """
    kept, left, seed = np.zeros(by.source.count, bool), np.arange(by.source.count), 0
    while len(left):
        digests = _digests(by, left, seed := seed + 1)
        leaders = _first_equal(digests["hash"])
        leads = leaders == np.arange(len(left))
        kept[left[leads]] = True
        rest = np.flatnonzero(~leads)
        differs = np.zeros(len(left), bool)
        for some in _pieces(rest, digests["size"][rest] + digests["size"][leaders[rest]]):
            differs[some] = _differ(by, left[some], left[leaders[some]])
        left = left[differs]
    return np.flatnonzero(kept)


def _digests(by: By, picks: Array, seed: int) -> Array:
    def digest(batch: pa.RecordBatch) -> Array:
        data, offsets = to_lists(flat_rows.as_bytes(by.arrays(batch)))
        bounds, found = offsets.tolist(), np.empty(len(batch), _DIGEST)
        rows = map(memoryview(data).__getitem__, map(slice, bounds, bounds[1:]))
        found["hash"] = np.fromiter(map(xxh3_64_intdigest, rows, repeat(seed)), np.uint64)
        found["size"] = np.diff(offsets)
        return found

    def digests(table: pa.Table) -> Array:
        return np.concatenate(list(map(digest, table.to_batches())))

    return passes.by_table(Select(by.source, picks), by.schema, digests, _DIGEST)


def _first_equal(numbers: Array) -> Array:
    """For each number, the first place that has it."""
    order = numbers.argsort()
    ranked = numbers[order]
    starts = np.flatnonzero(np.append(True, ranked[1:] != ranked[:-1]))
    found = np.empty_like(order)
    found[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(order)))
    return found


def _pieces(places: Array, sizes: Array) -> Iterator[Array]:
    """Neighbouring places whose sizes add up to about a step."""
    steps = (sizes + 16).cumsum() // STEP_BYTES
    cuts = [*np.flatnonzero(np.diff(steps, prepend=-1)).tolist(), len(places)]
    return (places[start:stop] for start, stop in pairwise(cuts))


def _differ(by: By, *sides: Array) -> Array:
    first, second = (
        pa.chunked_array(
            flat_rows.as_bytes(by.arrays(batch))
            for batch in passes.batches(Select(by.source, picks), by.schema)
        )
        for picks in sides
    )
    nulls_differ = passes.as_mask(compute.xor(first.is_null(), second.is_null()))
    differ: Array = passes.as_mask(compute.not_equal(first, second)) | nulls_differ
    return differ


def having(source: Source, name: Key | None, values: Any) -> Array:
    """The indices of the elements whose column has one of the values, in rising order."""
    by = By(source, None if name is None else [name])
    if len(by.fields) != 1:
        raise UsageError(f"find needs one column, and {name!r} stands for {len(by.fields)}")
    (field,), (blank,) = by.fields, by.blank()
    failure = f"cannot look for {values!r:.80} in {field}, which is {field.column}"
    try:
        wanted = _wanted(field, blank, _listed(values))
        compute.is_in(comparable(blank), wanted)
    except (*passes.REFUSALS, ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{failure}: {error}") from None

    sieve = _sieve(wanted) if types.is_integer(blank.type) else None

    def mask(table: pa.Table) -> Array:
        rows = pa.chunked_array(comparable(*by.arrays(batch)) for batch in table.to_batches())
        if sieve is None or rows.null_count:
            return passes.as_mask(compute.is_in(rows, wanted))
        found = np.concatenate([sieve.take(_low_bits(one, len(sieve))) for one in rows.chunks])
        maybe = np.flatnonzero(found)
        found[maybe] = passes.as_mask(compute.is_in(rows.take(from_numbers(maybe)), wanted))
        return found

    # Each piece pays for a hash table of the values, so it should outweigh them.
    size = max(STEP_BYTES, 4 * wanted.nbytes)
    with passes.explained(failure):
        return np.flatnonzero(passes.by_table(by.source, by.schema, mask, bool, size))


def _sieve(wanted: pa.Array) -> Array | None:
    """Which low bits some integers have. That rules out most rows far quicker than `is_in`."""
    if not types.is_integer(wanted.type):
        return None
    sieve = np.zeros(1 << min(64 * len(wanted), STEP_BYTES).bit_length(), bool)
    sieve[_low_bits(wanted.drop_null(), len(sieve))] = True
    return sieve


def _low_bits(integers: pa.Array, count: int) -> Array:
    low: Array = to_numbers(integers, str(integers.type)).astype(np.int64, copy=False) & count - 1
    return low


def _listed(values: Any) -> Any:
    """One value or many, as a list or a NumPy array."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    if hasattr(values, "__array__"):
        return np.atleast_1d(values)
    is_one = isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable)
    return [values] if is_one else list(values)


def _wanted(field: Field, blank: pa.Array, values: Any) -> pa.Array:
    """Values as `comparable` would give them if the field held them."""
    column, is_plain = field.column, comparable(blank) is blank
    if column.is_json:
        return field.json_array(values)
    if column.stored_as == "untyped":  # it holds only None, or []
        empty: object = [] if column.shape else None
        values = [one for one in values if one is None or (type(one) is list and one == empty)]
    if column.classes and not column.dims:
        values = _numbered(values, field)
    if column.item_dtype.kind in "mM" and not column.dims:
        return _stored(field, column, list(_in_unit(values, column)))
    if is_plain:
        try:
            given = pa.array(values)
        except OverflowError:  # which only uint64 may hold
            return pa.array(values, blank.type)
        return pa.nulls(len(given), blank.type) if given.null_count == len(given) else given
    if column.stored_as in ("arrow", "untyped"):
        return comparable(pa.array(values, blank.type))
    return _stored(field, replace(column, optional=True), list(values))


def _stored(field: Field, column: Column, values: list[Any]) -> pa.Array:
    """By way of the column's own form, for what pyarrow cannot convert."""
    chunk = fit.fit(field.column_name, values, column, 0, True)
    return comparable(outward.opened(outward.array_of(chunk), column))


def _in_unit(times: Iterable[Any], column: Column) -> Iterator[Any]:
    """Those of some times that the column's unit holds exactly."""
    for time in times:
        given = column.item_dtype.type(time)
        if time is None and column.optional:
            yield None
        elif (own := given.astype(column.item_dtype)) == given or np.isnat(given):
            yield own


def _numbered(values: Iterable[Any], field: Field) -> list[Any]:
    """Labels, with a number for each name of a class."""
    numbers = {name: number for number, name in enumerate(field.column.classes or ())}
    try:
        return [numbers[value] if isinstance(value, str) else value for value in values]
    except KeyError as error:
        raise SpecError(f"there is no class {error}") from None
