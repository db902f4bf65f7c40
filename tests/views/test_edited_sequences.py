"""Packs, windows, clips, budgets and weights over edited datasets, against lists of their rows."""

import pickle
from itertools import count, groupby

import numpy as np
import pytest

import colsnap

VIEWS = {
    "stored": (lambda ds: ds, lambda rows: rows),
    "filter": (
        lambda ds: ds.filter(lambda batch: batch["weight"] > 0),
        lambda rows: [row for row in rows if row["weight"] > 0],
    ),
    "sort": (lambda ds: ds.sort("weight"), lambda rows: sorted(rows, key=lambda r: r["weight"])),
}


@pytest.fixture(scope="module", params=[None, "zstd"])
def edited(request, tmp_path_factory):
    """The path of a dataset after updates, deletes and appends in turn, and its rows."""
    path, rng, numbers = tmp_path_factory.mktemp("edited"), np.random.default_rng(0), count()

    def values():
        number, length = next(numbers), rng.choice([0, 1, 3, 9, 20, 20, 20, 40, 40, 5000])
        ids = np.arange(length, dtype="i4") + 10_000 * number
        return {"ids": ids, "state": np.full(2, number), "weight": number % 3}

    rows = [{"episode": n // 7, **values()} for n in range(40)]
    colsnap.write(path, rows, compression=request.param)
    for _ in range(3):
        for at in (chosen := rng.choice(len(rows), 6, replace=False).tolist()):
            rows[at] = rows[at] | values()
        colsnap.update(path, chosen, {key: [rows[at][key] for at in chosen] for key in values()})
        colsnap.delete(path, gone := sorted({0, chosen[0], *rng.choice(len(rows), 4).tolist()}))
        added = [{"episode": -len(rows), **values()} for _ in range(5)]
        rows = [row for at, row in enumerate(rows) if at not in gone] + added
        colsnap.write(path, added, mode="append")
    return path, rows


@pytest.fixture(params=VIEWS)
def viewed(request, edited):
    (path, rows), (view, viewed_rows) = edited, VIEWS[request.param]
    return view(colsnap.open(path)), viewed_rows(rows)


def as_bag(arrays):
    return sorted(array.tobytes() for array in arrays)


def assert_rows(view, name, expected):
    assert len(view) == len(expected) > 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(view))[:][name], expected)
    many = np.arange(1000) * 7 % len(view)  # enough for clips to be read as ranges
    np.testing.assert_array_equal(view[many][name], np.array(expected)[many])
    for shuffle in (True, "blocks", "lanes"):
        found = [row for batch in view.iterate(50, shuffle) for row in batch[name]]
        assert as_bag(found) == as_bag(expected)


def test_packs(viewed):
    ds, rows = viewed
    expected = [row["ids"][at : at + 64] for row in rows for at in range(0, len(row["ids"]), 64)]
    found = [
        pack["ids"][pack["segment_ids"] == segment]
        for pack in ds.pack(64).iterate(shuffle=True)
        for segment in range(1, pack["segment_ids"].max() + 1)
    ]
    assert as_bag(found) == as_bag(expected)


@pytest.mark.parametrize("cross", [True, False])
def test_windows(viewed, cross):
    ds, rows = viewed
    runs = [row["ids"] for row in rows]
    runs = [np.concatenate(runs)] if cross else runs
    expected = [run[at : at + 16] for run in runs for at in range(0, len(run) - 15, 11)]
    assert_rows(ds.windows("ids", 16, 11, cross=cross), "ids", expected)


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("columns", [None, ["episode", "state", "weight"]])
def test_clips(edited, kind, columns):
    (path, rows), (view, viewed_rows) = edited, VIEWS[kind]
    runs = groupby(viewed_rows(rows), lambda row: row["episode"])
    episodes = [np.array([row["state"] for row in run]) for _, run in runs]
    expected = [states[at : at + 3] for states in episodes for at in range(len(states) - 2)]
    assert_rows(view(colsnap.open(path, columns)).clips(3, by="episode"), "state", expected)


def test_budgets_and_weights(viewed):
    ds, rows = viewed
    batches = [batch["ids"] for batch in ds.iterate(budget=5000, by="ids", shuffle=True)]
    assert all(len(batch) * max(map(len, batch)) <= 5000 for batch in batches)
    assert as_bag(row for batch in batches for row in batch) == as_bag(row["ids"] for row in rows)
    drawn = {int(one["state"][0]) for one in ds.iterate(weights="weight", epochs=30)}
    assert drawn == {row["state"][0] for row in rows if row["weight"]}
