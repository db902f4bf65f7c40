"""One pass over a source as Arrow, a piece at a time, that keeps a small result for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from colsnap.codecs.arrow_arrays import to_numbers
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import STEP_BYTES, Source
from colsnap.errors import UsageError
from colsnap.views import arrow
from colsnap.views.select import Select

REFUSALS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, pa.ArrowKeyError)
_MAX_THREADS = 8  # each holds a piece
_KEPT_STEP = 1 << 28


def batches(source: Source, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Every element, in order, for a caller that keeps them all."""
    return arrow.batches(source, schema, 0, source.count, source.step(_KEPT_STEP))


def by_table(
    source: Source,
    schema: pa.Schema,
    compute: Callable[[pa.Table], Array],
    dtype: DTypeLike,
    size: int = STEP_BYTES,
) -> Array:
    """What `compute` gives for each element. It gets about `size` bytes at a time, on threads."""
    source, places = _as_stored(source)
    found, step = np.empty(source.count, dtype), source.step(size)

    def fill(start: int) -> None:
        stop = min(start + step, source.count)
        table = pa.Table.from_batches(arrow.batches(source, schema, start, stop, step), schema)
        found[slice(start, stop) if places is None else places[start:stop]] = compute(table)

    starts = range(0, source.count, step)
    if len(starts) > 1:
        with ThreadPoolExecutor(min(pa.cpu_count(), _MAX_THREADS), "colsnap-pass") as pool:
            list(pool.map(fill, starts))
    elif starts:
        fill(0)
    return found


def _as_stored(source: Source) -> tuple[Source, Array | None]:
    """A shuffled view in the order of its files, and where each element was before."""
    picks = source.picks if isinstance(source, Select) else range(0)
    if isinstance(picks, range) or not np.count_nonzero(picks[1:] < picks[:-1]):
        return source, None
    places = picks.argsort()
    return Select(source, places), places


def as_mask(flags: Any) -> Array:
    """Arrow's booleans as NumPy's, with False for a null."""
    if isinstance(flags, pa.ChunkedArray):
        flags = flags.combine_chunks()
    return to_numbers(flags.fill_null(False) if flags.null_count else flags, "bool")


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns pyarrow's refusal of an argument into a `UsageError` that starts with `failure`."""
    try:
        yield
    except REFUSALS as error:
        raise UsageError(f"{failure}: {str(error).partition(chr(10))[0]:.400}") from None
