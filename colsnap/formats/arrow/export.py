"""Writes files of record batches, whatever their format."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from colsnap.codecs import arrow_types
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.codecs.arrow import nested, to_features
from colsnap.engine.read.source import Source
from colsnap.errors import SpecError
from colsnap.formats.base.streams import Piece
from colsnap.formats.base.target import Advance, Settings, Target, part_names
from colsnap.views import arrow

_ROW_GROUP_BYTES = 64 << 20


class _Collector(io.RawIOBase):
    """A file for pyarrow to write to, which keeps the bytes until they are taken."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(memoryview(data).cast("B"))
        return len(data)

    def take(self) -> list[Piece]:
        taken, self._pieces = self._pieces, []
        return taken


def _unfit_for_lists(source: Source) -> set[str]:
    """The columns of tensors in which some row's shape is more than nested lists can tell."""

    def hides_a_size(name: str) -> bool:
        chunks = (chunk for (chunk,) in source.only([name]).chunks(0, source.count))
        return any(nested.hides_a_size(c.shapes, c.column) for c in chunks if c.shapes is not None)

    return {
        name or arrow_types.LONE_NAME
        for name, column in source.columns.items()
        if nested.is_tensor(column) and None in column.dims[1:] and hides_a_size(name)
    }


def target(
    source: Source, settings: Settings, new_writer: Callable[..., Any], *, as_features: bool
) -> Target:
    """The layout of files that are written by pyarrow's `new_writer(file, schema)`.

    They have the types of `to_arrow`, or `as_features` those that Hugging Face loads.
    """
    own = arrow_types.schema_of(source.spec, source.metadata, extensions=not as_features)
    laid_out = to_features.laid_out(own, _unfit_for_lists(source)) if as_features else None
    schema, convert = laid_out or (own, None)

    def contents(rows: range, advance: Advance) -> Iterator[Piece]:
        step, file = source.step(_ROW_GROUP_BYTES), _Collector()
        batches = arrow.batches(source, own, rows.start, rows.stop, step)
        try:
            with new_writer(file, schema) as writer:
                for batch in arrow_batches.resized(own, batches, _ROW_GROUP_BYTES):
                    writer.write_batch(convert(batch) if convert else batch)
                    yield from file.take()
                    advance(len(batch))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
            raise SpecError(f"cannot export as {settings.format}: {error}") from None
        yield from file.take()

    suffix = f".{settings.format}"  # Polars refuses a folder whose files differ in that
    return Target(contents, part_names(settings.shards, suffix), blank_name=f"empty{suffix}")
