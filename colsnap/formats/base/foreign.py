"""What every outside format is read as."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Key, Spec
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.forms.fit import fit
from colsnap.engine.storage import Location
from colsnap.engine.write.intake import as_rows, speaks_arrow
from colsnap.errors import CorruptError, SpecError

T = TypeVar("T")


class TextOptions(NamedTuple):
    """What the user said of text files, as `convert` takes it. None where nothing was said."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    date_format: str | None = None
    quotes: bool | None = None


@dataclass(frozen=True)
class Request:
    """What a format is asked to read.

    Attributes:
        named: the paths and patterns as the user gave them.
        files: the data files among and below those, in order. Empty while folders are opened.
        spec: the user's spec, which takes the place of what the files store or imply.
        columns: the columns that are wanted. A format may give all; see `Foreign.picks_columns`.
        split: the user's choice, for `splits.choose`. `files` are of this split already.
        format: the user's choice among the `names` in the table.
        text: options, of which only those in the format's row can be set.
        by_split: for a tree whose source says which files make a split, the paths of each.
        stay_text: the columns that the source says are text, whatever they look like.
    """

    named: list[Location]
    files: list[Location]
    spec: Spec | None
    columns: list[Key] | None
    split: str | None = None
    format: str | None = None
    text: TextOptions = field(default_factory=TextOptions)
    by_split: dict[str, list[str]] = field(default_factory=dict)
    stay_text: frozenset[str] = frozenset()


class Part(NamedTuple):
    """One file of foreign data, which another process can read as the whole would."""

    file: Location
    batches: Callable[[], Iterator[Batch]]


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
        picks_columns: whether the format has itself left out the columns that are not wanted.
        places: the files and folders that the data is read from, which nothing may overwrite.
            A format need list only those that lie outside what the user named.
    """

    kind: str
    batches: Callable[[], Iterator[Batch]]
    spec: Spec | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    parts: Callable[[], list[Part]] | None = None
    learn: Callable[[Callable[[Any, Any], Iterable[Any]]], None] | None = None
    picks_columns: bool = False
    places: list[Location] = field(default_factory=list)

    def check_count(self, found: int) -> None:
        """Raise unless the source has as many elements as it states."""
        if self.count not in (None, found):
            raise CorruptError(
                f"the source ({self.kind}) states {self.count:,} elements, but has {found:,}"
            )


def changed(foreign: Foreign, change: Callable[[Batch], Batch]) -> Foreign:
    """Foreign data with a function, which must pickle, applied to each batch."""

    def parts() -> list[Part]:
        found = foreign.parts() if foreign.parts else []
        return [Part(file, partial(_changed, change, batches)) for file, batches in found]

    batches = partial(_changed, change, foreign.batches)
    return replace(foreign, batches=batches, parts=parts if foreign.parts else None)


def _changed(
    change: Callable[[Batch], Batch], batches: Callable[[], Iterator[Batch]]
) -> Iterator[Batch]:
    return (change(batch) for batch in batches())


def selected(foreign: Foreign, columns: list[Key]) -> Foreign:
    """Only some columns of foreign data whose batches are nests."""
    spec = None if foreign.spec is None else _select(columns, foreign.spec)
    return replace(changed(foreign, partial(_select, columns)), spec=spec)


def _select(columns: list[Any], whole: Any) -> Any:
    return nest.select(whole, nest.names_under(whole, columns))


def chunks_of(batch: Batch, spec: Spec | None, so_far: Spec | None = None, first: int = 0) -> Any:
    """One of a `Foreign`'s batches as a nest of chunks, given its `spec` and the one `so_far`."""
    enforced = spec is not None
    if speaks_arrow(batch):
        from colsnap.codecs.arrow import batches as arrow_batches
        from colsnap.codecs.arrow import inward as arrow_in

        schema, stream, _ = arrow_batches.open_stream(batch, spec)
        whole = next(arrow_batches.resized(schema, stream, sys.maxsize))
        batch = arrow_in.chunks_of(whole, spec if enforced else so_far, enforced)
        if not enforced:
            return batch
    if spec is None:
        spec = nest.map_leaves(lambda _: UNTYPED, batch)
    else:
        batch = nest.filled_batch(spec, batch)
    pairs = zip(nest.flatten(spec).items(), nest.match(spec, batch), strict=True)
    chunks = [
        fit(name, as_rows(name, leaf, column, enforced), column, first, False)
        for (name, column), leaf in pairs
    ]
    return nest.unflatten(spec, chunks)


def each_file(
    read: Callable[..., Iterator[Batch]], files: Iterable[Location], *args: Any
) -> Callable[[], list[Part]]:
    """`Foreign.parts`, for a format whose batches are `read(files, *args)`."""
    return lambda: [Part(file, partial(read, [file], *args)) for file in files]


class Restart(Exception):
    """Raised by a stream of batches: discard what it gave, and start `Foreign.batches` again.

    A format that stores no spec is read on a guess from its first batch, which saves a pass. When
    a later batch refutes the guess, the stream first learns all that it needs, or many times
    more than it knew, and then raises this. So it happens a few times at most.
    """


def settled(work: Callable[[], T]) -> T:
    """The result of work on a `Foreign`'s batches, which starts again at each `Restart`."""
    while True:
        with suppress(Restart):
            return work()


def opaque_spec(spec: Spec | None) -> Spec:
    """The spec for records that are kept as they are. The user's may give the column a name."""
    if spec is None:
        return Column("bytes")
    if [column.stored_as for column in nest.flatten(spec).values()] != ["bytes"]:
        raise SpecError(f"these records make one column of bytes, but the spec is {spec!r:.200}")
    return spec
