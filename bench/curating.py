"""Curating: each view from opening the data to its first batch."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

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
            by = "a string" if work.method == "unique" else work.column
            yield Row(f"{work.method} by {by}", name, figures, [faster(2), within(1.25)])
        shutil.rmtree(folder)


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
