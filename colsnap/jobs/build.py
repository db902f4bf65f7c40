"""`build`: a dataset from a user's function over a list of splits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Literal

from colsnap.dataset import Dataset
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.errors import UsageError
from colsnap.jobs.fingerprint.inputs import Inputs
from colsnap.jobs.parallel.job import Job, Make
from colsnap.jobs.parallel.workers import Workers


def build(
    path: PathLike,
    make: Make,
    splits: Iterable[object],
    *,
    inputs: Inputs = (),
    workers: int | None = None,
    executor: Executor | Literal["ray"] | None = None,
    batched: bool = False,
    key: str | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Dataset:
    """Write the elements of every split, in parallel and in one commit, and return the dataset.

    After a failure or a kill, the same call goes on where the last one stopped.

    Args:
        path: the dataset's folder, which every worker must be able to reach.
        make: gives the elements of one split.
        splits: the pieces of the work, such as input files. The elements follow their order.
        inputs: what `make` reads besides the files that a split names: paths, patterns, addresses
            or datasets, or a function of one split that returns them. Work that an earlier call
            has left is used only while they are unchanged.
        workers: how many processes to start, by default one for each core. 0 works in this one.
        executor: `"ray"`, or a `concurrent.futures` executor to use instead.
        batched: whether `make` gives batches, as `Writer.write_batch` takes them.
        key: stands for `make` in place of its fingerprint. Change it whenever `make` changes.
        progress: whether to show progress, if stderr is a terminal.
        storage_options: for a path in a bucket.
        options: `Writer`'s `mode`, `compression`, `shard_size`, `spec` and `metadata`.
    """
    if not callable(make):
        raise UsageError(f"make must be a function of one split, found a {type(make).__name__}")
    if isinstance(splits, str | bytes | Mapping | set | frozenset) or not isinstance(
        splits, Iterable
    ):
        raise UsageError(f"splits must be a list, in order; found a {type(splits).__name__}")
    root, pool = locate(path, storage_options), Workers(workers, executor)
    job = Job(root, make, list(splits), options, batched, key, storage_options, inputs=inputs)
    return Dataset(Reader(root, job.write(pool, progress)))
