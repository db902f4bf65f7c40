"""Feeds Arrow to a writer."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Key, Spec
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.codecs.arrow import inward as arrow_in
from colsnap.codecs.arrow import outward as arrow_out
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import UNTYPED, Column
from colsnap.engine.write.intake import Intake, Moment
from colsnap.errors import FormatError, SpecError

Places: TypeAlias = dict[tuple[Key, ...], pa.DataType]
"""Where in a spec a column of Arrow pages is needed, and of which type."""


def write(intake: Intake, data: object) -> None:
    """Add the rows of a table, batch or stream: all of them, or after an error none."""
    schema, stream, _ = arrow_batches.open_stream(data, _asked_for(intake))
    start, enforced = intake.mark(), intake.enforced
    try:
        for batch in arrow_batches.resized(schema, stream):
            chunks = arrow_in.chunks_of(batch, intake.spec, enforced)
            if intake.spec is not None and (places := arrow_in.outgrown(intake.spec, chunks)):
                start = _rewrite(intake, places, start.elements)
            if isinstance(data, arrow_batches.Owned):
                for chunk in nest.flatten(chunks).values():
                    chunk.owned = True
            intake.write_batch(chunks)
    except BaseException:
        intake.rewind(start)
        raise


def _asked_for(intake: Intake) -> Spec | None:
    """The spec, less Arrow types that only came from the data, and would take JSON as its text."""
    if intake.enforced or intake.spec is None:
        return intake.spec
    spec: Spec = nest.map_leaves(lambda c: UNTYPED if c.kind == "arrow" else c, intake.spec)
    return spec


def _rewrite(intake: Intake, places: Places, marked: int) -> Moment:
    """Start over with Arrow pages in these places. Returns the new mark for `marked` elements.

    A null struct, or a null within a list, has no native form, and Arrow's schemas seldom say that
    none will come.
    """
    if (written := intake.uncommitted()) is None:
        path, type = next(iter(places.items()))
        raise SpecError(
            f"the batch at element {intake.count}, column {'/'.join(map(str, path))!r}: a null "
            "struct, or a null within a list, does not fit "
            f"{'the spec' if intake.enforced else 'what is committed'}; "
            f"write the dataset with a spec that has the Arrow type {type} there"
        )
    try:
        return intake.start_over(written, partial(_paged, places), marked)
    except pa.ArrowException as error:
        raise FormatError(f"cannot make room for a null in the elements so far: {error}") from error


def _paged(places: Places, batch: Batch, count: int) -> Batch:
    def as_pages(node: Any, path: tuple[Key, ...]) -> Chunk:
        array = arrow_out.as_type(node, places[path], count)
        return Chunk(Column(array.type, optional=bool(array.null_count)), count, array)

    return nest.replaced(batch, places, as_pages)
