"""Arrow in and out, and how soon the command answers."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import colsnap
from bench import system, timing
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, faster, within

WIDE_ROWS, WIDE_COLUMNS = 5_000_000, 16
TWO_STEPS = "read+write_batch"


def run(bench: Bench) -> Iterator[Row]:
    scale, rng = QUICK_DIVISOR if bench.quick else 1, np.random.default_rng(0)
    table = _wide(rng, WIDE_ROWS // scale, WIDE_COLUMNS)
    colsnap.convert(table, path := bench.scratch(), progress=False)
    yield _allocated(path)
    if find_spec("duckdb"):
        yield from _sums(bench, table, path)
    del table
    for name, make in TABLES.items():
        yield _import(bench, name, make(rng, scale))
    yield _shuffled(bench, _nested(rng, scale))
    yield from _start_up(bench, path)


def _wide(rng: Any, rows: int, columns: int) -> pa.Table:
    makers = (partial(rng.random, rows), partial(rng.integers, 0, 1000, rows))
    return pa.table({f"c{at}": makers[at % 2]() for at in range(columns)})


def _lists(rng: Any, rows: int, most: int, items: Callable[[int], Any]) -> pa.Array:
    offsets = np.append(0, rng.integers(0, most, rows).cumsum())
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items(offsets[-1]))


def _words(rng: Any, count: int) -> pa.Array:
    return pa.array(rng.integers(0, 10**6, count)).cast(pa.string())


def _tokens(rng: Any, scale: int) -> pa.Table:
    return pa.table({"ids": _lists(rng, 60_000 // scale, 512, partial(rng.integers, 0, 50_000))})


def _nested(rng: Any, scale: int) -> pa.Table:
    def records(count: int) -> pa.Array:
        return pa.StructArray.from_arrays([rng.random(count), _words(rng, count)], ["x", "name"])

    rows = 100_000 // scale
    tags, boxes = _lists(rng, rows, 5, partial(_words, rng)), _lists(rng, rows, 9, records)
    gaps = pa.array(rng.random(rows), mask=rng.random(rows) < 0.1)
    return pa.table({"meta": records(rows), "tags": tags, "boxes": boxes, "gaps": gaps})


TABLES: dict[str, Callable[[Any, int], pa.Table]] = {
    "numbers": lambda rng, scale: _wide(rng, 2_000_000 // scale, 8),
    "500 cols": lambda rng, scale: _wide(rng, 30_000 // scale, 500),
    "words": lambda rng, scale: pa.table({k: _words(rng, 2_000_000 // scale) for k in "abc"}),
    "tokens": _tokens,
    "nested": _nested,
}


def _allocated(path: Path) -> Row:
    colsnap.open(path).to_arrow()  # for its imports
    ds, before = colsnap.open(path), pa.default_memory_pool().total_bytes_allocated()
    tracemalloc.start()
    table = ds.to_arrow()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    peak += pa.default_memory_pool().total_bytes_allocated() - before
    targets, sizes = [within(0.01, "its size")], {"its size": table.nbytes}
    return Row("to_arrow, memory allocated", "wide", {"colsnap": peak}, targets, sizes, "B")


def _sums(bench: Bench, table: pa.Table, path: Path) -> Iterator[Row]:
    """A first query opens the files and checks every block. Later ones reuse the open dataset."""
    import duckdb

    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    pq.write_table(table, parquet := bench.scratch())
    if "lance" in bench.store_names:
        import lance

        lance.write_dataset(table, folder := bench.scratch())

    def compare(column: str, kind: str) -> Iterator[Row]:
        def query(relation: Callable[[], Any]) -> None:
            assert np.isclose(float(relation().sum(column).fetchall()[0][0]), expected)

        expected, opened = table[column].to_numpy().sum(), colsnap.open(path, [column])
        relations = {
            "colsnap": lambda: db.from_arrow(colsnap.open(path, [column])),
            "again": lambda: db.from_arrow(opened),
            "floor": lambda: db.from_arrow(table.select([column])),  # Arrow in memory
            "parquet": lambda: db.read_parquet(str(parquet)),
        }
        if "lance" in bench.store_names:
            theirs = lance.dataset(folder)
            relations["lance"] = lambda: db.from_arrow(theirs.scanner([column]).to_reader())
        found = bench.race({n: partial(timing.seconds, query, r) for n, r in relations.items()}, 21)
        again = found.pop("again")
        yield Row("DuckDB sum, first query", kind, found, [faster(2)])
        yield Row("DuckDB sum, later queries", kind, found | {"colsnap": again}, [faster(2)])

    yield from compare("c0", "floats")
    yield from compare("c1", "integers")


def _import(bench: Bench, name: str, table: pa.Table) -> Row:
    pq.write_table(table, file := bench.scratch())

    def in_two_steps(path: Path) -> None:
        with colsnap.Writer(path) as writer:
            writer.write_batch(pq.read_table(file))

    def sample(work: Callable[[Path], Any]) -> float:
        system.warm_memory(3 * table.nbytes)
        taken = timing.seconds(work, path := bench.scratch())
        assert len(colsnap.open(path)) == len(table)
        shutil.rmtree(path)
        return taken

    works = {"colsnap": partial(colsnap.convert, file, progress=False), TWO_STEPS: in_two_steps}
    figures = bench.race({key: partial(sample, work) for key, work in works.items()}, budget=2.5)
    return Row("convert from Parquet", name, figures, [within(1.3, TWO_STEPS)])


def _shuffled(bench: Bench, table: pa.Table) -> Row:
    """Open the data, and give all of its rows in a random order as one table."""
    order = np.random.default_rng(0).permutation(len(table))
    colsnap.convert(table, path := bench.scratch(), progress=False)
    with pa.ipc.new_file(file := str(bench.scratch()), table.schema) as writer:
        writer.write_table(table)
    works = {
        "colsnap": lambda: colsnap.open(path).select(order).to_arrow(),
        "arrow": lambda: pa.ipc.open_file(pa.memory_map(file)).read_all().take(order),
    }
    if "lance" in bench.store_names:
        import lance

        lance.write_dataset(table, folder := bench.scratch())
        works["lance"] = lambda: lance.dataset(folder).to_table().take(order)
    expected = table.take(order[:100]).to_pylist()
    assert all(work()[:100].to_pylist() == expected for work in works.values())
    figures = bench.race({name: partial(timing.seconds, work) for name, work in works.items()})
    return Row("to_arrow, shuffled", "nested", figures, [faster(1)])


def _start_up(bench: Bench, path: Path) -> Iterator[Row]:
    commands = {
        "numpy": ["-c", "import numpy"],
        "import colsnap": ["-c", "import colsnap"],
        "colsnap info": ["-m", "colsnap", "info", str(path)],
    }
    launch = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    samplers = {
        name: partial(timing.seconds, launch, [sys.executable, *command])
        for name, command in commands.items()
    }
    found = bench.race(samplers, 21, 4)
    for name, factor in (("import colsnap", 1.3), ("colsnap info", 1.5)):
        figures = {"colsnap": found[name], "numpy": found["numpy"]}
        yield Row(f"{name}, whole process", "wide", figures, [within(factor, "numpy")])
