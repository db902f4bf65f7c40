"""What every outside format is read as."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from colsnap.codecs import nest
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import SpecError


class Part(NamedTuple):
    """One file of foreign data, which another process can read as the whole would."""

    file: Location
    batches: Callable[[], Iterator[Any]]


@dataclass(frozen=True)
class Foreign:
    """Data in an outside format, recognised but not yet read.

    Attributes:
        kind: what was recognised, in words.
        batches: starts a lazy stream of batches, as `Writer.write_batch` takes them.
        spec: the spec, if the files or the user state it. Otherwise the batches imply it.
        metadata: what the files say about themselves.
        count: the number of elements, if the files state it.
        parts: gives the files, unless the data cannot be read in parts.
        learn: for foreign data whose parts may raise `Restart`. Given a `map` over files, it reads
            them all, so that the next parts will not.
    """

    kind: str
    batches: Callable[[], Iterator[Any]]
    spec: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    parts: Callable[[], list[Part]] | None = None
    learn: Callable[[Callable[[Any, Any], Iterable[Any]]], None] | None = None


def selected(foreign: Foreign, columns: list[Any]) -> Foreign:
    """Only some columns of foreign data whose batches are nests."""

    def parts() -> list[Part]:
        found = foreign.parts() if foreign.parts else []
        return [Part(file, partial(_selected, batches, columns)) for file, batches in found]

    return replace(
        foreign,
        batches=partial(_selected, foreign.batches, columns),
        spec=None if foreign.spec is None else _select(foreign.spec, columns),
        parts=parts if foreign.parts else None,
    )


def _select(whole: Any, columns: list[Any]) -> Any:
    return nest.select(whole, nest.names_under(whole, columns))


def _selected(batches: Callable[[], Iterator[Any]], columns: list[Any]) -> Iterator[Any]:
    return (_select(batch, columns) for batch in batches())


def each_file(
    read: Callable[..., Iterator[Any]], files: Iterable[Location], *args: Any
) -> Callable[[], list[Part]]:
    """`Foreign.parts`, for a format whose batches are `read(files, *args)`."""
    return lambda: [Part(file, partial(read, [file], *args)) for file in files]


class Restart(Exception):
    """Raised by a stream of batches: discard what it gave, and start `Foreign.batches` again.

    A format that stores no spec is read on a guess from its first batch, which saves a pass. When
    a later batch refutes the guess, the stream first learns all that it needs, and then raises
    this. So it happens at most once.
    """


def opaque_spec(spec: Any) -> Any:
    """The spec for records that are kept as they are. The user's may give the column a name."""
    if spec is None:
        return Column("bytes")
    if [column.form for column in nest.flatten(spec).values()] != ["bytes"]:
        raise SpecError(f"these records make one column of bytes, but the spec is {spec!r:.200}")
    return spec
