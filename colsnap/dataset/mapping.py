"""`Dataset.map`: a build whose splits are ranges of a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from colsnap.dataset.iterating import Iterating
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.source import Source
from colsnap.engine.storage import PathLike, locate
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.jobs.fingerprint.inputs import Inputs, as_list
from colsnap.jobs.parallel.job import Job, ranges
from colsnap.jobs.parallel.workers import Workers
from colsnap.views.select import Select


def mapped(
    source: Source,
    function: Callable[[Any], Any],
    path: PathLike,
    batch_size: int | None,
    pool: tuple[int | None, Any],
    inputs: Inputs,
    key: str | None,
    progress: bool,
    options: dict[str, Any],
) -> Reader:
    """Write the new dataset, and open it. `pool` is the arguments `workers` and `executor`."""
    if not callable(function):
        raise UsageError(f"map takes a function and then a path, found {function!r:.80}")
    step = None if batch_size is None else whole("batch_size", batch_size, 1)
    storage_options, workers = options.pop("storage_options", None), Workers(*pool)
    root, spans = locate(path, storage_options), ranges(source.count, source.nbytes, step or 1)
    job = Job(
        root,
        partial(_results, function),
        # The batch size is in the splits, so that it counts even where `key` stands for the code.
        [(Select(source, span), step) for span in spans],
        options,
        step is not None,
        key,
        storage_options,
        home=function,
        titles=[f"elements {span.start} to {span.stop - 1}" for span in spans],
        merge=True,
        in_runs=True,
        inputs=as_list(inputs),
    )
    return Reader(root, job.write(workers, progress))


def _results(function: Callable[[Any], Any], split: tuple[Source, int | None]) -> Iterator[Any]:
    source, batch_size = split
    for value in Iterating(source).iterate(batch_size):
        yield function(value)  # `map` would take a StopIteration in there for the end
