"""A split is the same everywhere and for ever, and keeps groups on their sides."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import colsnap
from colsnap import Column, Ragged, Sparse

pytestmark = pytest.mark.usefixtures("in_a_folder")


def sides(ds, *arguments, **options):
    return [side[:]["n"].tolist() for side in ds.train_test_split(*arguments, **options)]


def numbered(values, path="a", first=0, **options):
    return colsnap.write(path, ({"n": n, "k": k} for n, k in enumerate(values, first)), **options)


@pytest.mark.parametrize(
    ("count", "size", "expected"),
    [(30, 0.1, 3), (30, 0.11, 4), (30, 7, 7), (30, 0, 0), (30, 1.0, 30), (2000, 0.25, 500)],
)
def test_the_sides_share_out_the_elements_in_order(count, size, expected):
    train, test = sides(numbered(range(count)), size)
    assert len(test) == expected
    assert sorted(train + test) == list(range(count))
    assert (train, test) == (sorted(train), sorted(test))


def test_a_view_and_an_empty_dataset_split():
    ds = numbered(range(20))
    train, test = sides(ds.select(slice(None, None, -2)), 0.5)
    assert sorted(train + test) == list(range(1, 20, 2))
    assert sides(ds.select([]), 0.5) == sides(ds.select([]), 0.5, by="k") == [[], []]


@pytest.mark.parametrize(
    ("count", "seed", "expected"),
    [(20, 0, [0, 4, 7, 9]), (20, 1, [1, 3, 7, 8]), (5000, 0, [2042, 2582, 4201, 4763])],
)
def test_the_choice_of_elements_never_changes(count, seed, expected):
    assert sides(numbered(range(count)), 4, seed)[1] == expected


@pytest.mark.parametrize(
    ("key", "seed", "expected"),
    [
        (lambda n: n - 5, 0, [0, 7, 8, 11]),
        (lambda n: n - 5, 1, [1, 2, 3, 5, 7, 9, 10, 12]),
        (lambda n: f"é{n}", 0, [2, 3, 4, 8, 9, 12, 14]),
        (lambda n: n / 4, 0, [1, 2, 3, 8, 9, 10, 12, 15]),
        (lambda n: np.int32([n, 1]), 0, [3, 10, 11, 15]),
        (lambda n: {"b": n, "a": None}, 0, [0, 3, 10, 13, 15]),
        (lambda n: np.datetime64(n, "D"), 0, [1, 2, 5, 6, 8, 9, 11, 12]),
        (lambda n: Ragged([n], [0, 1]), 0, [0, 6, 9, 11, 12]),
        (lambda n: Sparse([[0]], [n], [2]), 0, [0, 9, 14]),
    ],
)
def test_the_choice_of_groups_never_changes(key, seed, expected):
    assert sides(numbered(map(key, range(16))), 0.3, seed, "k")[1] == expected


def test_groups_stay_together_and_meet_the_share():
    keys = np.random.default_rng(0).integers(0, 2000, 6000)
    ds = numbered({"a": key // 50, "b": str(key % 50)} for key in keys)
    train, test = (set(keys[side]) for side in sides(ds, 0.2, by=["k/a", "k/b"]))
    assert not train & test
    assert 0.17 < len(test) / len(train | test) < 0.23
    assert test < set(keys[sides(ds, 0.3, by=["k/a", "k/b"])[1]])
    assert [len(sides(ds, size, by="k")[1]) for size in (0.0, 1.0)] == [0, 6000]


STRUCT = Column(pa.struct({"z": pa.int64(), "a": pa.string()}))


@pytest.mark.parametrize(
    ("key", "column", "later", "by"),
    [
        (int, None, 1000, "k"),
        (int, None, None, "k"),
        (str, None, None, "k"),
        (lambda n: n / 2 if n else float("nan"), None, None, "k"),
        (lambda n: np.datetime64(n or "NaT", "s"), None, None, "k"),
        (lambda n: np.full((2, 2), n), None, np.ones((1, 3), int), "k"),
        (Decimal, None, Decimal("0.125"), "k"),
        (lambda n: None, None, "text", "k"),
        (int, None, [{"now": "JSON"}], "k"),
        (lambda n: f'"{n}\n', None, [{"now": "JSON"}], "k"),
        (lambda n: n / 2, None, [{"now": "JSON"}], "k"),
        (lambda n: [n, 1], None, [{"now": "JSON"}], "k"),
        (lambda n: {"z": n, "a": "x"}, STRUCT, {"z": "text"}, "k"),
        (lambda n: {"z": n, "a": "x"}, STRUCT, {"z": "text"}, "k/z"),
    ],
)
def test_a_group_keeps_its_side_after_an_append_that_widens(key, column, later, by):
    keys, spec = list(map(key, range(40))), column and {"n": "int64", "k": column}
    before = numbered(keys, spec=spec)
    after = numbered([later, *keys], first=99, mode="append")
    assert after.spec != before.spec or later == 1000
    test = sides(before, 0.5, by=by)[1]
    assert [n for n in sides(after, 0.5, by=by)[1] if n != 99] == test + [n + 100 for n in test]


def test_a_value_has_one_side_in_any_type_of_number():
    kinds = [int, np.uint8, float, np.float16, Decimal]
    found = [sides(numbered(map(k, range(40)), k.__name__), 0.5, by="k") for k in kinds]
    assert found == [found[0]] * len(kinds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([size], "test_size") for size in (-1, 6, 1.5, float("nan"), True, "0.1", None)),
        ([2, 0, "k"], "a share"),
        ([0.5, None], "seed"),
        ([0.5, 0, "nope"], "no column"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(colsnap.UsageError, match=message):
        numbered(range(5)).train_test_split(*arguments)
