"""Deleting and updating scattered rows, and shuffled batches after many such edits."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa

import colsnap
from bench import corpora, system
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH
from bench.timing import seconds, seconds_each
from bench.workloads import expect

EDITED, UPDATES, ROUNDS = 1000, 100, 7
NEW = {"label": -1, "text": "corrected", "user": "corrected"}

# Takes a dataset, some ids and the column to update, or None to delete. Gives the call to time.
Editor = Callable[[Path, np.ndarray, str | None], Callable[[], object]]


def run(bench: Bench) -> Iterator[Row]:
    editors: dict[str, Editor] = {"colsnap": _colsnap}
    if "lance" in bench.store_names:
        editors |= {"lance": _lance_by_address, "lance, indexed": _lance_by_key}
    for name, make in corpora.TABLES.items():
        table, folder = make(bench.quick), bench.scratch()
        folder.mkdir()
        for column in (None, "label", table.column_names[-1]):
            yield from _editing(bench, name, table, column, editors, folder / "edited")
        if name == "docs":
            yield from _reading(bench, name, table, folder)
        shutil.rmtree(folder)


def _colsnap(path: Path, ids: np.ndarray, column: str | None) -> Callable[[], object]:
    indices = np.flatnonzero(np.isin(colsnap.open(path, "id")[:]["id"], ids))
    if column is None:
        return partial(colsnap.delete, path, indices)
    return partial(colsnap.update, path, indices, {column: [NEW[column]] * len(ids)})


def _lance(path: Path, where: str, column: str | None) -> None:
    ds = import_module("lance").dataset(path)
    ds.delete(where) if column is None else ds.update({column: repr(NEW[column])}, where)


def _lance_by_address(path: Path, ids: np.ndarray, column: str | None) -> Callable[[], object]:
    found = import_module("lance").dataset(path).to_table(columns=["id"], with_row_id=True)
    rows = found["_rowid"].to_numpy()[np.isin(found["id"], ids)]
    return partial(_lance, path, f"_rowid in {tuple(rows.tolist())}", column)


def _lance_by_key(path: Path, ids: np.ndarray, column: str | None) -> Callable[[], object]:
    if not (ds := import_module("lance").dataset(path)).has_index:
        ds.create_scalar_index("id", "BTREE")
    return partial(_lance, path, f"id in {tuple(ids.tolist())}", column)


def _sizes(path: Path) -> dict[Path, int]:
    return {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}


def _editing(
    bench: Bench,
    name: str,
    table: pa.Table,
    column: str | None,
    editors: dict[str, Editor],
    folder: Path,
) -> Iterator[Row]:
    """Each round edits other rows, from the path to a commit that is on the disk."""
    count = EDITED // 10 if bench.quick else EDITED
    rounds = np.random.default_rng(0).choice(len(table), (ROUNDS, count), replace=False)
    written: dict[str, list[int]] = {store: [] for store in editors}
    folder.mkdir()
    for store in editors:
        system.sync(corpora.write(store.partition(",")[0], table, folder / store))
    whole = sum(_sizes(folder / "colsnap").values())

    def timed(store: str) -> float:
        call = editors[store](path := folder / store, rounds[len(written[store])], column)
        system.sync(path)
        before, taken = _sizes(path), seconds(call)
        if store != "colsnap":  # which has synced its files itself
            taken += seconds(system.sync, path)
        written[store].append(sum(n for file, n in _sizes(path).items() if file not in before))
        return taken

    figures = bench.race({store: partial(timed, store) for store in editors}, ROUNDS, 10)
    for store in editors:
        path, touched = folder / store, rounds[: len(written[store])].ravel()
        if store == "colsnap":
            found = colsnap.open(path, ["id", column or "id"]).to_arrow()
        else:
            found = import_module("lance").dataset(path).to_table(columns=[*{"id", column or "id"}])
        mine = found.filter(np.isin(found["id"], touched))
        expect(len(found) - len(mine), len(table) - len(touched), store)
        expect(
            mine[column or "id"].to_pylist(), [NEW[column]] * len(touched) if column else [], store
        )
    shutil.rmtree(folder)
    what = "labels" if column == "label" else "strings"
    work = f"update {count:,} {what}" if column else f"delete {count:,} rows"
    yield Row(work, name, figures, [faster(2)])
    most = {store: float(max(sizes)) for store, sizes in written.items()}
    yield Row(f"bytes written to {work}", name, most, [within(1, "1%")], {"1%": whole / 100}, "B")


def _reading(bench: Bench, name: str, table: pa.Table, folder: Path) -> Iterator[Row]:
    before = colsnap.open(corpora.write("colsnap", table, folder / "before"))
    random, count = np.random.default_rng(1), len(table) // 1000
    path = shutil.copytree(folder / "before", folder / "deleted")
    edited = {"1% is deleted": colsnap.delete(path, random.choice(len(table), 10 * count, False))}
    for column in ("label", "text"):
        path = shutil.copytree(folder / "before", folder / column)
        for _ in range(UPDATES):
            indices, donors = random.choice(len(table), (2, count))
            colsnap.update(path, indices, {column: before[donors][column]})
        edited[f"{UPDATES} updates of {column}"] = ds = colsnap.open(path)
        expect(ds[indices[-1:]][column], before[donors[-1:]][column], column)

    def epoch(ds: colsnap.Dataset, limit: float) -> float:
        seed = int(random.integers(1 << 30))
        return seconds_each(len, ds.iterate(BATCH, shuffle=True, seed=seed), bench.limit(limit))

    for ds in (before, *edited.values()):
        epoch(ds, 60)  # so that pages are mapped and blocks checked
    for title, ds in edited.items():
        figures = bench.race(
            {"colsnap": partial(epoch, ds, 0.3), "before": partial(epoch, before, 0.3)}, 7, 3
        )
        baseline = {"before": figures.pop("before")}
        yield Row(f"shuffled after {title}", name, figures, [within(1.5, "before")], baseline)
