"""Curating: each view from opening the data to its first batch, and `map` with a tokenizer."""

from __future__ import annotations

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pyarrow import compute

import colsnap
from bench import corpora
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH
from bench.timing import seconds
from bench.workloads import expect

WORKERS, MAP_BATCH = 2, 1000
_FRESH = {"keep_in_memory": True, "load_from_cache_file": False}

Outcome = tuple[int, list[int]]  # how many elements a view has, and the ids of its first batch


@dataclass(frozen=True)
class Work:
    """One call. For a filter or a find, `mask` and `sql` say the same as its argument."""

    method: Literal["filter", "sort", "find", "unique"]
    column: str
    mask: Callable[[Any], Any] = bool
    sql: str = ""
    values: tuple[int, ...] = ()


def _works(table: pa.Table) -> Iterator[Work]:
    ids = tuple(np.random.default_rng(1).choice(len(table), 1000, replace=False).tolist())
    yield Work("filter", "score", lambda score: compute.greater(score, 0.75), "score > 0.75")
    if "text" in table.column_names:
        word = partial(compute.match_substring, pattern="import")
        yield Work("filter", "text", word, "contains(text, 'import')")
    yield Work("sort", "score")
    yield Work("sort", "label")
    yield Work("find", "id", partial(compute.is_in, value_set=pa.array(ids)), f"id in {ids}", ids)
    yield Work("unique", table.column_names[-1])


def run(bench: Bench) -> Iterator[Row]:
    ways = {"colsnap": _colsnap, "floor": _floor, "lance": _lance, "datasets": _datasets}
    ways = {store: way for store, way in ways.items() if store in bench.store_names}
    for name, make in corpora.TABLES.items():
        table, folder = make(bench.quick), bench.scratch()
        folder.mkdir()
        paths = {store: corpora.write(store, table, folder / store) for store in ways}
        for work in _works(table):
            outcomes: dict[str, Outcome] = {}

            def timed(store: str, w: Work = work, at: Any = paths, to: Any = outcomes) -> float:
                return seconds(lambda: to.update({store: ways[store](at[store], w)}))

            figures = bench.race({store: partial(timed, store) for store in ways}, 5, 3)
            for store, (count, ids) in outcomes.items():
                expect(count, outcomes["colsnap"][0], store)
                if (store, work.method) != ("lance", "sort"):  # which is not stable
                    expect(ids, outcomes["colsnap"][1], store)
            yield Row(f"{work.method} by {work.column}", name, figures, [faster(2), within(1.25)])
        shutil.rmtree(folder)
        if name == "docs" and find_spec("tokenizers"):
            figures = _tokenizing(bench, table)
            yield Row("map a tokenizer", name, figures, [faster(1)])
            yield Row("map a tokenizer, beside it alone", name, figures, [within(1.1)])


def _colsnap(path: Path, work: Work) -> Outcome:
    ds = colsnap.open(path)
    if work.method == "filter":
        view = ds.filter(work.mask(compute.field(work.column)))
    elif work.method == "find":
        view = ds.select(ds.find(work.column, work.values))
    else:
        view = getattr(ds, work.method)(work.column)
    return len(view), view[:BATCH]["id"].tolist()


def _floor(path: Path, work: Work) -> Outcome:
    """pyarrow on a mapped file. It too finds only indices, and takes one batch."""
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    if work.method == "sort":
        indices = compute.sort_indices(table[work.column])
    elif work.method == "unique":
        numbered = pa.table({"key": table[work.column], "at": np.arange(len(table))})
        indices = np.sort(numbered.group_by("key").aggregate([("at", "min")])["at_min"])
    else:
        indices = compute.indices_nonzero(work.mask(table[work.column]))
    return len(indices), table.take(indices[:BATCH]).to_pydict()["id"]


def _lance(path: Path, work: Work) -> Outcome:
    ds = import_module("lance").dataset(path)
    if work.method == "unique":
        query = f"select min(_rowid) as _rowid from dataset group by {work.column} order by 1"
        found = pa.Table.from_batches(ds.sql(query).with_row_id(True).build().to_batch_records())
    else:
        option = {"order_by": [work.column]} if work.method == "sort" else {"filter": work.sql}
        found = ds.to_table(columns=[], with_row_id=True, **option)
    first = ds._take_rows(found["_rowid"][:BATCH].to_pylist())
    return len(found), first.to_pydict()["id"]


def _datasets(path: Path, work: Work) -> Outcome:
    ds = import_module("datasets").load_from_disk(path)
    if work.method == "sort":
        view = ds.sort(work.column, load_from_cache_file=False)
    elif work.method == "unique":  # its own `unique` gives values, and no elements
        repeats = ds.select_columns(work.column).to_pandas()[work.column].duplicated()
        view = ds.select(np.flatnonzero(~repeats), keep_in_memory=True)
    else:
        options = {"input_columns": work.column, "batched": True, "batch_size": 1 << 16}
        view = ds.with_format("arrow").filter(work.mask, **options, **_FRESH).with_format(None)
    return len(view), view[:BATCH]["id"]


def _tokenizing(bench: Bench, table: pa.Table) -> dict[str, float]:
    tokenizer, folder = import_module("tokenizers").ByteLevelBPETokenizer(), bench.scratch()
    texts = table["text"].to_pylist()
    batches = [texts[at : at + MAP_BATCH] for at in range(0, len(texts), MAP_BATCH)]
    tokenizer.train_from_iterator(texts[:20_000], 16_000, show_progress=False)
    expected = tokenizer.encode(texts[-1]).ids
    folder.mkdir()

    def tokens(batch: Any) -> dict[str, Any]:
        return {"tokens": [one.ids for one in tokenizer.encode_batch(batch["text"])]}

    def with_colsnap(source: Path, out: Path) -> None:
        ds = colsnap.open(source, "text")
        made = ds.map(tokens, out, batch_size=MAP_BATCH, workers=WORKERS, progress=False)
        expect((len(made), made[-1]["tokens"].tolist()), (len(texts), expected), "colsnap")

    def with_datasets(source: Path, out: Path) -> None:
        ds = import_module("datasets").load_from_disk(source).select_columns("text")
        out.mkdir()
        options = {"batched": True, "batch_size": MAP_BATCH, "num_proc": WORKERS}
        made = ds.map(tokens, remove_columns="text", cache_file_name=f"{out}/a.arrow", **options)
        expect((len(made), made[-1]["tokens"]), (len(texts), expected), "datasets")

    def timed(work: Callable[[Path, Path], None], source: Path) -> float:
        taken = seconds(work, source, folder / "out")
        shutil.rmtree(folder / "out")
        return taken

    def alone() -> None:
        """Forked processes that have the texts already, and store nothing."""

        def share(first: int) -> None:
            for batch in batches[first::WORKERS]:
                tokens({"text": batch})

        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=share, args=(first,)) for first in range(WORKERS)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            expect(worker.exitcode, 0, "the tokenizer alone")

    samplers = {"floor": partial(seconds, alone)}
    for store, work in ("colsnap", with_colsnap), ("datasets", with_datasets):
        if store in bench.store_names:
            samplers[store] = partial(timed, work, corpora.write(store, table, folder / store))
    with patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):  # a worker has one core
        figures = bench.race(samplers, 3, 25)
    shutil.rmtree(folder)
    return figures
