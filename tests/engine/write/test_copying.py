"""A dataset or a view that is given to a writer keeps its spec, its metadata and its values."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from samples import assert_holds, every_kind

import colsnap

COUNT = 12
METADATA = {"classes": ["cat", "dog"], "source": "here"}
VIEWS = {
    "whole": lambda ds: ds,
    "mask": lambda ds: ds.select(np.arange(COUNT) % 3 == 1),  # leaves out every None
    "shuffled": lambda ds: ds.select(np.random.default_rng(0).permutation(COUNT)),
    "slice": lambda ds: ds.select(slice(2, 7)),
    "one": lambda ds: ds.select([0]),
    "empty": lambda ds: ds.select(np.zeros(COUNT, bool)),
    "concat": lambda ds: colsnap.concat([ds.select([5, 1]), ds]),
}


def arrow_table():
    def column(value, type):
        return pa.array([value(i) if i % 3 else None for i in range(COUNT)], type)

    point = pa.struct([("x", pa.int8()), ("y", pa.string())])
    return pa.table(
        {
            "price": column(lambda i: Decimal(i) / 4, pa.decimal128(10, 2)),
            "map": column(lambda i: [("k", i), ("k", 0)], pa.map_(pa.string(), pa.int16())),
            "point": column(lambda i: {"x": i, "y": None}, point),
            "points": column(lambda i: [None, {"x": i, "y": "a"}], pa.list_(point)),
            "time": column(lambda i: i * 1001, pa.timestamp("ns", "Europe/Paris")),
            "clock": column(lambda i: i * 1000, pa.time64("ns")),
            "holes": column(lambda i: [0.5, None], pa.list_(pa.float32())),
            "label": column(lambda i: "ab"[i % 2], pa.string()).dictionary_encode(),
        }
    )


@pytest.fixture(scope="module")
def from_arrow(tmp_path_factory):
    path = tmp_path_factory.mktemp("copying") / "arrow"
    with colsnap.Writer(path, metadata=METADATA) as writer:
        writer.write_batch(arrow_table())
    return colsnap.open(path)


@pytest.fixture(scope="module")
def from_python(tmp_path_factory):
    path = tmp_path_factory.mktemp("copying") / "python"
    return colsnap.write(path, every_kind(COUNT), metadata=METADATA, shard_size=100_000)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("origin", ["from_arrow", "from_python"])
def test_a_copy_has_the_same_spec_metadata_and_values(tmp_path, request, origin, view):
    given = VIEWS[view](request.getfixturevalue(origin))
    colsnap.write(tmp_path, given)
    copy = colsnap.open(tmp_path)
    assert repr(copy.spec) == repr(given.spec) and copy.metadata == given.metadata
    assert_holds(copy, list(given))
    twice = colsnap.write(tmp_path, given, mode="append")
    assert twice.spec == given.spec and twice.metadata == given.metadata
    assert_holds(twice, [*given, *given])


def test_a_selection_keeps_what_python_values_cannot_hold(tmp_path, from_arrow):
    picks = [7, 3, 1, 2]
    copy = colsnap.write(tmp_path, from_arrow.select(picks))
    assert copy.to_arrow().equals(from_arrow.to_arrow().take(picks))


def test_the_users_own_spec_and_metadata_win(tmp_path, from_arrow):
    prices = colsnap.write(tmp_path / "prices", [Decimal("1.25"), None], metadata=METADATA)
    spec = colsnap.Column(pa.decimal128(20, 4), optional=True)
    copy = colsnap.write(tmp_path / "wider", prices, spec=spec, metadata={"source": "there"})
    assert (copy.spec, copy.metadata, list(copy)) == (spec, {"source": "there"}, list(prices))
    assert colsnap.write(tmp_path / "bare", prices, metadata={}).metadata == {}
    narrow = colsnap.Column(pa.decimal128(3, 2))
    assert colsnap.write(tmp_path / "narrow", prices.select([0]), spec=narrow).spec == narrow
    with pytest.raises(colsnap.SpecError, match="element 1"):
        colsnap.write(tmp_path / "refused", prices, spec=narrow)


def test_an_append_keeps_the_metadata_that_is_there(tmp_path):
    colsnap.write(tmp_path / "d", [1], metadata={"source": "first"})
    more = colsnap.write(tmp_path / "more", [None, 2], metadata=METADATA)
    with colsnap.Writer(tmp_path / "d", mode="append") as writer:
        writer.write(5)
        writer.write_all(more)
    ds = colsnap.open(tmp_path / "d")
    assert list(ds) == [1, 5, None, 2] and ds.metadata == METADATA | {"source": "first"}
    assert ds.spec.optional_since == 2


def test_a_struct_is_copied_between_one_column_and_several(tmp_path):
    several = colsnap.write(tmp_path / "several", [{"p": {"x": 1}}])
    spec = {"p": colsnap.Column(pa.struct([("x", pa.int64())]), optional=True)}
    one = colsnap.write(tmp_path / "one", several, spec=spec)
    assert one.spec == spec and list(one) == [{"p": {"x": 1}}]
    assert list(colsnap.write(tmp_path / "several", one, mode="append")) == [{"p": {"x": 1}}] * 2


def test_a_copy_does_not_name_the_elements_that_widened_the_original(tmp_path):
    ds = colsnap.write(tmp_path / "d", [[1]] * 9 + [[1, 2], None])
    spec = colsnap.write(tmp_path / "copy", ds.select(slice(0, 2))).spec
    assert spec == ds.spec and (spec.variable_since, spec.optional_since) == (None, None)


def test_a_dataset_that_never_had_an_element_fixes_no_nesting(tmp_path):
    with colsnap.Writer(tmp_path / "d") as writer:
        writer.write_all(colsnap.write(tmp_path / "blank", []))
        writer.write({"x": 1})
    assert list(colsnap.open(tmp_path / "d")) == [{"x": 1}]


def test_windows_are_copied_as_rows(tmp_path):
    windows = colsnap.write(tmp_path / "d", map(np.arange, range(9))).windows("", 5)
    assert_holds(colsnap.write(tmp_path / "copy", windows), list(windows))
