"""Arrow IPC files, with a footer (Feather) or as a stream."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from colsnap.codecs.aliases import Key
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.formats.arrow import export, tables
from colsnap.formats.arrow.files import Opened
from colsnap.formats.base.foreign import Foreign, Request
from colsnap.formats.base.target import Settings, Target


def read(request: Request) -> Foreign:
    """Arrow IPC files end to end."""
    # A column shares a buffer with those that were left out, and would keep them alive.
    return tables.open_files("Arrow IPC", _open, request, own_buffers=False)


def target(source: Source, settings: Settings) -> Target:
    """The layout of Arrow IPC files with a footer."""
    options = pa.ipc.IpcWriteOptions(compression=settings.compression)
    writer = partial(pa.ipc.new_file, options=options)
    return export.target(source, settings, writer, as_features=False)


def _open(stream: IO[bytes], location: Location | None, columns: list[Key] | None) -> Opened:
    # Unmapped, each record batch is read whole, with all of its columns, however large it is.
    mapped = location.map() if location else None
    stream.seek(0)
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    data = stream if mapped is None else pa.py_buffer(mapped)
    reader = pa.ipc.open_file(data) if has_footer else pa.ipc.open_stream(data)

    def batches(names: list[str]) -> Iterator[Any]:
        wanted = set(names)
        places = [at for at, name in enumerate(reader.schema.names) if name in wanted]
        for batch in (
            map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        ):
            batch = batch if len(places) == batch.num_columns else batch.select(places)
            batch.validate(full=True)  # the reader trusts the file's offsets
            yield batch

    return Opened(reader.schema, reader.count_rows() if has_footer else None, batches)
