"""The lengths of stored rows, from the indexes alone."""

from __future__ import annotations

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.read.inside import read_exactly
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.shards import Shards
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Location, Span
from colsnap.index.picks import Picks, as_array, consecutive
from colsnap.index.runs import group

_INDEX_BYTES = 64  # for a row in all its indexes; a wrong guess only costs another request
_TAIL_END = 8192  # with the footer and the checksums of the indexes


def lengths_in(table: Table, name: str, picks: Picks) -> Array:
    """The first dimension of some rows of numbers, or the bytes of others. 0 for a None."""
    shards, picks, found = table.shards, table.rows_of(picks), np.empty(len(picks), np.int64)

    def read(number: int, start: int, stop: int) -> Array:
        segment = shards.open(number).segments[name]
        try:
            return _lengths(segment, start, stop)
        except ValueError as error:
            raise segment.impossible(error) from None

    if span := consecutive(picks):
        cover = list(table.runs.cover(span.start, span.stop))
        _expect(shards, [number for number, _, _ in cover])
        done = 0
        for number, start, stop in cover:
            found[done : (done := done + stop - start)] = read(number, start, stop)
        return found
    numbers, rows = table.runs.find(as_array(picks))
    groups = group(numbers.astype(np.min_scalar_type(len(shards))))  # these sort quickest
    _expect(shards, [number for number, _ in groups])
    for number, places in groups:
        first = int((own := rows[places]).min())
        found[places] = read(number, first, int(own.max()) + 1)[own - first]
    return found


def _expect(shards: Shards, numbers: list[int]) -> None:
    """`Shards.expect`, but for the middle of a tail that is nearly all checksums of large rows."""
    if not shards.remote:
        return
    requests: list[tuple[Location, list[Span]]] = []
    for owner, number in map(shards.owner, numbers):
        entry = owner.group.entry(number)
        (start, size), guess = entry.tail_span, _TAIL_END + _INDEX_BYTES * entry.rows
        ends = [(start, guess), (start + size - _TAIL_END, _TAIL_END)]
        if not owner.is_open(number):
            spans = ends if size > 4 * guess else [(start, size)]
            requests += [(owner.file(number), [span]) for span in spans]
    if requests:
        requests[0][0].fill_cache(requests)


def _lengths(segment: Segment, start: int, stop: int) -> Array:
    column, parts, shard = segment.column, segment.parts, segment.shard
    if "shapes" in parts:
        stride = segment.layout.strides["shapes"]
        (shapes,) = read_exactly(shard, [(parts["shapes"], start * stride, stop * stride)])
        found: Array = shapes.view(np.int64)[:: len(column.dims)]
    elif "offsets" in parts:
        (offsets,) = read_exactly(shard, [(parts["offsets"], 8 * start, 8 * stop + 8)])
        found = np.diff(offsets.view(np.int64))
    else:
        found = np.full(stop - start, column.dims[0] if column.dims else 0)
        if "valid" in parts:
            (packed,) = read_exactly(shard, [(parts["valid"], start // 8, -(-stop // 8))])
            found *= np.unpackbits(packed, bitorder="little")[start % 8 :][: stop - start]
    if found.min() < 0:
        raise ValueError("a row's length is negative")
    return found
