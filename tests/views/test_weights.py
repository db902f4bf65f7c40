"""`iterate(weights=)`."""

import pickle

import numpy as np
import pytest

import colsnap
from colsnap import UsageError
from colsnap.index.draws import _Line

COUNT = 2000


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    ids = np.arange(COUNT)
    with colsnap.Writer(path := tmp_path_factory.mktemp("weights") / "ds") as writer:
        rows = [np.full(1 + n % 3, n) for n in ids]
        writer.write_batch({"id": ids, "weight": (ids % 5).astype(np.float32), "row": rows})
    return colsnap.open(path)


def ids(steps):
    return np.concatenate([batch["id"] for batch in steps]).tolist()


def test_draws_are_independent_and_in_proportion(ds):
    drawn = np.array(ids(ds.iterate(500, weights="weight", epochs=50)))
    assert len(drawn) == 50 * COUNT and (drawn % 5).all()
    weights = np.arange(COUNT) % 5
    counts, expected = np.bincount(drawn)[weights > 0], 25 * weights[weights > 0]
    assert 0.88 < ((counts - expected) ** 2 / expected).mean() < 1.12
    for lag in (1, 2, 256, COUNT):
        assert abs(np.corrcoef(drawn[lag:], drawn[:-lag])[0, 1]) < 0.015


def test_the_draws_follow_from_the_proportions_and_the_seed(ds):
    first, weights = ids(ds.iterate(64, weights="weight")), np.arange(COUNT) % 5
    for same in (weights, weights.tolist(), weights * 2.0**1000, weights / 2.0**1000):
        assert ids(ds.iterate(7, True, weights=same)) == first
    assert [element["id"] for element in ds.iterate(weights="weight")] == first
    assert ids(ds.iterate(64, weights="weight", seed=1)) != first
    steps = ds.iterate(64, weights=(floats := weights.astype(float)))
    floats[:] = 1
    assert ids(pickle.loads(pickle.dumps(steps))) == ids(steps) == first


def test_an_element_that_is_drawn_twice_comes_as_two_copies(ds):
    rows = next(ds.iterate(40, weights=np.arange(COUNT) == 7))["row"]
    rows[0][:] = 0
    assert all(row.tolist() == [7, 7] for row in rows[1:])


@pytest.mark.parametrize("seed", range(20))
def test_the_guide_finds_what_a_search_would(seed):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, seed, count := rng.integers(1, 300)) * (rng.random(count) < 0.6)
    weights[rng.integers(count)] = 1
    line = _Line(weights)
    points = np.concatenate([rng.integers(0, line.length, 999), line.ends, line.ends - 1, [0]])
    points = points.clip(0, line.length - 1)
    assert (line.under(points) == line.ends.searchsorted(points, "right")).all()
    assert (np.diff(line.ends, prepend=0) > 0).tolist() == (weights > 0).tolist()


def test_a_state_resumes_on_other_ranks_and_refuses_other_weights(ds):
    view = colsnap.concat([ds.select(range(0, COUNT, 2)), ds.select([9, 8])])
    options = {"weights": "weight", "epochs": 2}
    steps = view.iterate(32, **options).skip_steps(40)
    state, ranks = steps.state_dict(), []
    assert len(pickle.dumps(steps)) < 5000
    for rank in range(3):
        ranks.append(view.iterate(5, rank=rank, world_size=3, **options))
        ranks[-1].load_state_dict(state)
    assert ids(batch for step in zip(*ranks, strict=True) for batch in step) == ids(steps)
    for other in (None, np.ones(len(view))):
        with pytest.raises(UsageError, match="its weights is"):
            view.iterate(32, True, epochs=2, weights=other).load_state_dict(state)
    assert not list(ds.select([]).iterate(4, weights="weight"))


def test_the_order_never_changes(ds):
    steps = ds.iterate(8, weights="weight", seed=3, epoch=2, start=1500)
    assert next(steps)["id"].tolist() == [1038, 529, 763, 378, 1694, 1178, 1747, 1193]


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf, None])
def test_a_bad_weight_is_named(tmp_path, bad):
    weights = [1.0, 0.0, bad, 2.0]
    ds = colsnap.write(tmp_path / "ds", [{"weight": weight} for weight in weights])
    for given in ("weight", weights):
        with pytest.raises(UsageError, match="element 2"):
            ds.iterate(2, weights=given)


def test_other_mistakes_are_raised_at_once(ds):
    mistakes = {
        "every weight is 0": np.zeros(COUNT),
        r"each of 2000 elements; found shape \(2,\)": [1, 2],
        r"found shape \(2000, 1\)": np.ones((COUNT, 1)),
        "found complex": np.ones(COUNT, complex),
        "found <U1": ["1"] * COUNT,
        "not one real number": "row",
    }
    for message, weights in mistakes.items():
        with pytest.raises(UsageError, match=message):
            ds.iterate(2, weights=weights)
    with pytest.raises(UsageError, match="no shuffle but"):
        ds.iterate(2, "blocks", weights="weight")
    with pytest.raises(UsageError, match="no mix"):
        colsnap.mix([ds, ds], [1, 2]).iterate(2, weights="weight")
