"""What every outside format is written as, and the checks that their writers share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats import wire


@dataclass(frozen=True)
class Target:
    """How to lay a dataset out in an outside format.

    Attributes:
        encode: the bytes of some rows, from a chunk of each column.
        shards: the path of each data file in the export's folder. `[""]` if it is one bare file.
        compression: what to apply to each whole data file.
        in_turns: whether rows are dealt to the shards in turns, rather than in long runs.
        extras: the contents of any other files, by path.
    """

    encode: Callable[[list[Chunk]], Any]
    shards: list[str]
    compression: str | None
    in_turns: bool = False
    extras: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class TableTarget:
    """An outside format whose library writes each file itself.

    Attributes:
        write: makes a file of the elements from a start to a stop, and reports each step's count.
        shards: as for `Target`.
    """

    write: Callable[[Location, int, int, Callable[[int], Any]], None]
    shards: list[str]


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
