"""Brings data in from other formats."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Unpack

from tqdm import tqdm

from colsnap.codecs.aliases import ColumnNames, Spec
from colsnap.dataset import Dataset
from colsnap.engine.catalog import builds
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.write.writer import ShardOptions, Writer
from colsnap.errors import SplitError, UsageError
from colsnap.formats.base.foreign import Foreign, Restart
from colsnap.formats.recognise import ForeignSource, open_foreign

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from colsnap.jobs.parallel.workers import Workers


def progress_bar(action: str, total: int | None, wanted: bool) -> tqdm[Any]:
    """A count of elements on stderr, shown only on a terminal."""
    disable = None if wanted else True
    return tqdm(desc=action, total=total, unit=" elements", disable=disable, leave=False)


def convert(
    source: ForeignSource,
    path: PathLike,
    *,
    split: str | None = None,
    format: str | None = None,
    columns: ColumnNames | None = None,
    spec: Spec | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: bool = True,
    workers: int | None = None,
    executor: Executor | Literal["ray"] | None = None,
    storage_options: StorageOptions = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    date_format: str | None = None,
    quotes: bool | None = None,
    **options: Unpack[ShardOptions],
) -> Dataset:
    """Copy data in another format to a dataset at `path`, in one commit, and return the dataset.

    Args:
        source: a file, a folder, a pattern or a list of these, in a format that the manual's page
            on converting lists; an Arrow table, stream or data frame; or a Hugging Face dataset.
        path: the dataset's folder.
        split: which of the source's splits to copy, or `"all"`. Needed if it has several.
        format: such as `"csv"` or `"files"`. By default it is told from the contents.
        columns: the columns to copy, by default all: top-level keys, or names such as `"a/b"`.
        spec: a spec that takes the place of the one that the source stores or implies.
        metadata: added to what the source says about itself.
        progress: whether to show progress, if stderr is a terminal.
        workers: convert the files with `build`, on this many processes and resumably.
        executor: the same, on `"ray"` or a `concurrent.futures` executor.
        storage_options: for the source and the dataset, where they are in a bucket.
        encoding: of text files, by default UTF-8.
        delimiter: between the fields of a CSV file.
        decimal: the decimal mark of a CSV file, `"."` or `","`.
        header_row: which line of a CSV file names the columns.
        date_format: how a CSV file spells dates, such as `"%d/%m/%Y"`.
        quotes: whether quotes may enclose the cells of a CSV file. False takes them as text.
        options: `Writer`'s `mode`, `compression` and `shard_size`.
    """
    if metadata is not None and not isinstance(metadata, Mapping):
        raise UsageError(f"metadata must be a dict, found a {type(metadata).__name__}")
    root = locate(path, storage_options)
    for given in source if isinstance(source, list | tuple) else [source]:
        if isinstance(given, str | os.PathLike) and locate(given, storage_options) == root:
            raise UsageError(f"{root} is the source; the dataset needs a path of its own")
    found = open_foreign(
        source,
        spec,
        columns,
        storage_options,
        split=split,
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header_row=header_row,
        date_format=date_format,
        quotes=quotes,
    )
    metadata = {**found.metadata, **(metadata or {})}
    if workers is not None or executor is not None:
        from colsnap.jobs.parallel.workers import Workers

        pool, settings = Workers(workers, executor), {"spec": found.spec, "metadata": metadata}
        done = (
            _in_parts(found, root, pool, progress, settings | dict(options))
            if found.parts
            else None
        )
        if done is not None:
            return done
    while True:
        with (
            suppress(Restart),
            progress_bar("convert", found.count, progress) as bar,
            Writer(root, spec=found.spec, metadata=metadata, **options) as writer,
        ):
            first = len(writer)
            for batch in found.batches():
                before = len(writer)
                writer.write_batch(batch)
                bar.update(len(writer) - before)
            found.check_count(len(writer) - first)
        if writer.manifest is not None:
            return Dataset(Reader(writer.root, writer.manifest))


def _in_parts(
    found: Foreign, root: Location, workers: Workers, progress: bool, options: dict[str, Any]
) -> Dataset | None:
    """Convert each file as a split of a build. None if only one writer can make them fit."""
    from colsnap.engine.write import receipts
    from colsnap.jobs.fingerprint.walk import Fingerprint
    from colsnap.jobs.parallel.job import Job

    def map_files(task: Any, files: Any) -> list[Any]:
        with workers.run(task, files, Fingerprint()) as results:
            return [result() for _, result in results]

    assert found.parts
    must_learn = bool(builds.files(root))  # an earlier run may have had to, so its keys differ
    while True:
        if must_learn and found.learn:
            found.learn(map_files)
        files, reads = zip(*found.parts(), strict=True)
        job = Job(
            root, operator.call, reads, options, batched=True, titles=files, check=found.check_count
        )
        try:
            return Dataset(Reader(root, job.write(workers, progress)))
        except SplitError as error:
            if not isinstance(error.__cause__, Restart):
                raise
            must_learn = True
            job.discard()
        except receipts.Misfit as error:
            # A null struct in one file changes how the others are stored.
            logging.getLogger("colsnap").warning("starting over in one process, since %s", error)
            job.discard()
            return None
