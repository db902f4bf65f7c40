"""What every outside format is written as, and the checks that their writers share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from colsnap.codecs.chunk import Chunk
from colsnap.codecs.protobuf import wire
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.base import streams
from colsnap.formats.base.streams import BATCH_BYTES, Piece

Advance: TypeAlias = Callable[[int], object]
"""Told how many more elements are done."""

Contents: TypeAlias = Callable[[range, Advance], Iterator[Piece]]
"""The bytes of a file that holds the elements with these numbers, of which there may be none."""


@dataclass(frozen=True)
class Settings:
    """What the user asked of `export`, checked against the format's row in the table.

    Attributes:
        format: one of the row's `writes`.
        place: where the export will be. A format writes nothing there itself.
    """

    format: str
    place: Location
    compression: str | None
    shards: int
    float32: bool


@dataclass(frozen=True)
class Target:
    """How to lay a dataset out in an outside format.

    Attributes:
        shards: the path of each data file in the export's folder. `[""]` if it is one bare file.
        in_turns: whether rows are dealt to the shards in turns, rather than in long runs.
        extras: the contents of any other files, by path.
        blank_name: a folder export also gets a hidden file with no elements. If the format's
            readers insist on a suffix, this is its name, inside a hidden folder.
    """

    contents: Contents
    shards: list[str]
    in_turns: bool = False
    extras: dict[str, bytes] = field(default_factory=dict)
    blank_name: str = ""


def encoded(
    source: Source, encode: Callable[[list[Chunk]], Piece], compression: str | None
) -> Contents:
    """Files that are what `encode` makes of each few rows, compressed as a whole."""

    @cache
    def cuts() -> list[int]:
        return [0, *accumulate(len(chunks[0]) for chunks in _runs(source, range(source.count)))]

    def pieces(rows: range, advance: Advance) -> Iterator[Piece]:
        for chunks in _runs(source, rows) if rows.step == 1 else _dealt(source, rows, cuts()):
            yield encode(chunks)
            advance(len(chunks[0]))

    return lambda rows, advance: streams.compress(pieces(rows, advance), compression)


def _runs(source: Source, rows: range) -> Iterator[list[Chunk]]:
    """Consecutive elements in runs of a few megabytes, however unequal their sizes."""
    # Framing and a CRC add to each tensor, which outweighs a small one.
    step = BATCH_BYTES // (source.nbytes // max(1, source.count) + 32 * len(source.columns)) + 1

    def bounded(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        count = chunks[0].count
        if count == 1 or sum(chunk.size(count) for chunk in chunks) <= 2 * BATCH_BYTES:
            yield chunks
        else:
            for half in ((0, count // 2), (count // 2, count)):
                yield from bounded([chunk.slice(*half) for chunk in chunks])

    for first in rows[::step]:
        for chunks in source.chunks(first, min(first + step, rows.stop)):
            yield from bounded(chunks)


def _dealt(source: Source, rows: range, cuts: list[int]) -> Iterator[list[Chunk]]:
    """Every few elements, again a few megabytes at a time. `cuts` are the edges of all `_runs`."""
    for start, stop in pairwise([*cuts[: -1 : rows.step], cuts[-1]]):
        if len(picks := np.arange(start + (rows.start - start) % rows.step, stop, rows.step)):
            yield source.as_chunks(source.read(picks, copy=False), int(picks[0]))


def part_names(shards: int, suffix: str) -> list[str]:
    """`Target.shards` for a format of single files."""
    digits = max(5, len(str(shards)))
    names = [f"part-{index:0{digits}}-of-{shards:0{digits}}{suffix}" for index in range(shards)]
    return names if shards > 1 else [""]


def records_of(name: str, chunk: Chunk) -> wire.Strings:
    """Rows of bytes or text that are to be records as they are."""
    refuse_none(name, chunk)
    assert chunk.offsets is not None
    records = wire.Strings(np.ascontiguousarray(chunk.values), chunk.offsets)
    refuse_oversize(name, records.sizes)
    return records


def refusal(name: str, problem: str) -> SpecError:
    """The error for a column that a format cannot hold."""
    return SpecError(f"cannot export {f'column {name!r}' if name else 'the column'}: {problem}")


def refuse_none(name: str, chunk: Chunk) -> None:
    """Raise if any row is None."""
    if chunk.valid is not None and not chunk.valid.all():
        raise refusal(name, "it holds None, which this format cannot")


def refuse_oversize(name: str, sizes: Any) -> None:
    """Raise if any of these messages is too large for protobuf."""
    if np.max(sizes) > wire.MAX_MESSAGE:
        raise refusal(name, "a row makes a record larger than the format's limit of 2 GiB")
