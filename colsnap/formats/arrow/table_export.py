"""Writes Parquet and Arrow IPC files."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

from colsnap.codecs import arrow_types
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.base.target import Target, part_names
from colsnap.views import arrow

_ROW_GROUP_BYTES = 64 << 20


def target(source: Source, format: str, compression: str | None, shards: int) -> Target:
    """The plan for `"parquet"` or `"arrow"`."""
    schema = arrow_types.schema_of(source.spec, source.metadata)

    def write(file: Location, rows: range, advance: Callable[[int], Any]) -> None:
        batches = arrow.batches(
            source, schema, rows.start, rows.stop, source.step(_ROW_GROUP_BYTES)
        )
        try:
            with file.create() as stream, _writer(stream, schema, format, compression) as writer:
                for batch in arrow_batches.resized(schema, batches, _ROW_GROUP_BYTES):
                    writer.write_batch(batch)
                    advance(len(batch))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
            raise SpecError(f"cannot export as {format}: {error}") from None

    return Target(write, part_names(shards, f".{format}"))


def _writer(stream: IO[bytes], schema: Any, format: str, compression: str | None) -> Any:
    if format == "arrow":
        return pa.ipc.new_file(
            stream, schema, options=pa.ipc.IpcWriteOptions(compression=compression)
        )
    from pyarrow import parquet

    return parquet.ParquetWriter(
        stream, schema, compression=compression or "snappy", write_page_checksum=True
    )
