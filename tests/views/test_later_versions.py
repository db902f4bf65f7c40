"""A state loads on a later version, unless a column that is read has other values there."""

import json

import numpy as np
import pytest

import colsnap

VIEWS = {
    "plain": lambda ds: ds,
    "select": lambda ds: ds.select(slice(None, None, 2)),
    "concat": lambda ds: colsnap.concat([ds, ds.select([3, 1])]),
    "mix": lambda ds: colsnap.mix([ds, ds.select([3, 1])], [3, 1]),
}


@pytest.fixture
def path(tmp_path):
    colsnap.write(tmp_path / "data", ({"id": i, "label": i % 3} for i in range(40)))
    return tmp_path / "data"


def steps(path, view="plain", **options):
    return VIEWS[view](colsnap.open(path, **options)).iterate(4, shuffle=True)


def saved_and_next(iterator):
    next(iterator)
    return json.loads(json.dumps(iterator.state_dict())), next(iterator)["id"].tolist()


def resumed(iterator, state):
    iterator.load_state_dict(state)
    return next(iterator)["id"].tolist()


@pytest.mark.parametrize("view", VIEWS)
def test_a_state_loads_after_columns_that_it_does_not_read_were_written(path, view):
    state, expected = saved_and_next(steps(path, view))
    colsnap.add_columns(path, {"score": np.ones(40)})
    assert resumed(steps(path, view), state) == expected
    colsnap.add_columns(path, {"label": np.zeros(40, int), "score": np.zeros(40)}, replace=True)
    assert resumed(steps(path, view, columns=["id", "score"]), state) == expected
    with pytest.raises(colsnap.UsageError, match="column 'label' has other values"):
        steps(path, view).load_state_dict(state)


def test_a_state_knows_the_values_of_an_added_column(path):
    colsnap.add_columns(path, {"score": np.ones(40)})
    state, expected = saved_and_next(steps(path, columns=["id"]))
    assert resumed(steps(path), state) == resumed(steps(path, version=1), state) == expected
    colsnap.add_columns(path, {"score": np.zeros(40)}, replace=True)
    with pytest.raises(colsnap.UsageError, match="column 'score' has other values"):
        steps(path).load_state_dict(state)


def test_a_state_is_refused_after_an_append(path):
    colsnap.add_columns(path, {"score": np.ones(40)})
    state, _ = saved_and_next(steps(path))
    colsnap.write(path, [{"id": 40, "label": 0, "score": 1.0}], mode="append")
    with pytest.raises(colsnap.UsageError, match="other data"):
        steps(path).load_state_dict(state)


def test_a_repr_names_the_values_that_are_read(path):
    before = [repr(colsnap.open(path, columns=[name])) for name in ("id", "label")]
    colsnap.add_columns(path, {"label": np.zeros(40, int)}, replace=True)
    after = [repr(colsnap.open(path, columns=[name])) for name in ("id", "label")]
    assert after[0] == before[0]
    assert after[1] != before[1]
