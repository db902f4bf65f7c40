"""Parquet files, read a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from colsnap.codecs import arrow_arrays, arrow_types
from colsnap.codecs.aliases import Key
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.arrow import export, tables
from colsnap.formats.arrow.files import Opened
from colsnap.formats.base.foreign import Foreign, Request
from colsnap.formats.base.target import Settings, Target

_FIRST_ROWS = 1024
_READ_BUFFER = 1 << 16  # for each column; without one, its whole row group is read at once


def read(request: Request) -> Foreign:
    """Parquet files end to end."""
    return tables.open_files("Parquet", _open, request, own_buffers=True)


def target(source: Source, settings: Settings) -> Target:
    """The layout of Parquet files, whose pages have checksums."""
    compression = settings.compression or "snappy"
    writer = partial(parquet.ParquetWriter, compression=compression, write_page_checksum=True)
    return export.target(source, settings, writer, as_features=True)


def _open(stream: IO[bytes], location: Location | None, columns: list[Key] | None) -> Opened:
    def reopen(unit: str, metadata: Any = None) -> Any:
        return parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_READ_BUFFER,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )

    file = reopen("us")
    old = _int96_columns(file, columns)
    if old and _needs_nanoseconds(file, fine := reopen("ns", file.metadata), old):
        file = fine

    def batches(names: list[str]) -> Iterator[Any]:
        budget, count = 2 * arrow_batches.batch_bytes(names), 0
        # The file states only encoded sizes, so each batch sets the length of the next.
        for batch in file.reader.iter_batches(
            _first_rows(file, budget), range(file.num_row_groups), _leaves(file, names)
        ):
            count += len(batch)
            rows = budget * len(batch) // max(len(batch), batch.nbytes, 1)
            file.reader.set_batch_size(max(1, min(rows, 64 * len(batch))))
            yield batch
        if count != file.metadata.num_rows:
            raise ValueError(f"it has {count} rows, and should have {file.metadata.num_rows}")

    return Opened(file.schema_arrow, file.metadata.num_rows, batches)


def _first_rows(file: Any, budget: int) -> int:
    group = file.metadata.row_group(0) if file.num_row_groups else None
    rows = budget * group.num_rows // max(1, group.total_byte_size) if group else 1
    return max(1, min(_FIRST_ROWS, rows))


def _leaves(file: Any, names: list[str]) -> list[int]:
    """The stored columns under these names. pyarrow's own look-up splits a name at its dots."""
    wanted = set(names)
    return [at for at, path in enumerate(file.reader.column_paths) if path[0] in wanted]


def _int96_columns(file: Any, columns: list[Any] | None) -> list[str]:
    paths, schema = file.reader.column_paths, file.schema
    names = [path[0] for at, path in enumerate(paths) if schema.column(at).physical_type == "INT96"]
    wanted = [f"{key[0] if isinstance(key, tuple) else key}/" for key in columns or ()]
    return [n for n in names if not columns or any(key.startswith(f"{n}/") for key in wanted)]


def _needs_nanoseconds(coarse: Any, fine: Any, names: list[str]) -> bool:
    """Spark's INT96 times have any year and nanoseconds, and each of Arrow's units loses one."""
    leaves, groups = _leaves(coarse, names), range(coarse.num_row_groups)
    precise = distant = False
    streams = (file.reader.iter_batches(1 << 16, groups, leaves) for file in (coarse, fine))
    for batches in zip(*streams, strict=True):
        parts = (arrow_arrays.parts(batch.to_struct_array()) for batch in batches)
        for pair in zip(*parts, strict=True):
            if pair[0].type != pair[1].type and pa.types.is_timestamp(pair[0].type):
                us, ns = (arrow_arrays.to_numbers(times.drop_null()) for times in pair)
                precise |= bool(np.count_nonzero(us * 1000 != ns))  # both wrap alike
                distant |= bool(np.count_nonzero(us != ns // 1000))
    if precise and distant:
        raise SpecError(
            f"the INT96 times in {names} have both nanoseconds and years outside "
            f"1678 to 2261, which no Arrow type holds; {arrow_types.LEAVE_OUT}"
        )
    return precise
