"""`iterate(budget=, by=)`."""

import json
import pickle
from itertools import chain, product

import numpy as np
import pytest

import colsnap
from colsnap import Column, UsageError

BUDGET = {"budget": 400, "by": "tokens", "shuffle": True}


def dataset(path, lengths, **columns):
    rows = [np.full(length, number, np.int32) for number, length in enumerate(lengths)]
    with colsnap.Writer(path) as writer:
        writer.write_batch({"id": np.arange(len(rows)), "tokens": rows, **columns})
    return colsnap.open(path)


def ids(steps):
    return [batch["id"].tolist() for batch in steps]


def on_ranks(ds, ranks, state=None, **options):
    """Each rank's iterator."""
    made = [ds.iterate(rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for steps in made if state else ():
        steps.load_state_dict(state)
    return made


def interleaved(ranks):
    return [batch for step in zip(*map(ids, ranks), strict=True) for batch in step]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(0, 100, 600)
    seconds = np.random.default_rng(1).uniform(0.5, 9, 600).astype(np.float32)
    return dataset(tmp_path_factory.mktemp("budget") / "ds", lengths, seconds=seconds)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Long-tailed lengths, as numbers."""
    lengths = np.random.default_rng(0).lognormal(4.8, 1.1, 100_000).clip(1, 8000).astype(np.int32)
    path = tmp_path_factory.mktemp("budget") / "large"
    with colsnap.Writer(path) as writer:
        writer.write_batch({"id": np.arange(len(lengths)), "length": lengths})
    return colsnap.open(path)


@pytest.mark.parametrize(("shuffle", "multiple"), [(False, 1), (True, 1), (True, 16)])
def test_each_element_comes_once_in_batches_that_fit_when_padded(ds, shuffle, multiple):
    options = BUDGET | {"shuffle": shuffle, "pad": -1, "pad_multiple": multiple}
    batches = list(steps := ds.iterate(**options))
    assert sorted(chain(*ids(batches))) == list(range(600))
    for batch in batches:
        values, mask = batch["tokens"].values, batch["tokens"].mask
        assert values.size <= 400 and not values.shape[1] % multiple
        assert (values == np.where(mask, batch["id"][:, None], -1)).all()
    assert steps.stats.elements == steps.position == 600
    assert ids(ds.iterate(**options | {"pad": None}, prefetch=2)) == ids(batches)


def test_epochs_have_other_batches_but_as_many(ds):
    for options in (BUDGET, {"budget": 40.5, "by": "seconds", "shuffle": True}):
        epochs = [ids(ds.iterate(**options, epoch=epoch)) for epoch in range(3)]
        assert len(set(map(len, epochs))) == 1
        assert ids(ds.iterate(**options, epochs=3)) == list(chain(*epochs))
        first, second = ({frozenset(batch) for batch in epoch} for epoch in epochs[:2])
        assert len(first & second) < len(first) / 10
    unshuffled = ids(ds.iterate(budget=400, by="tokens", epochs=2))
    assert unshuffled == 2 * ids(ds.iterate(budget=400, by="tokens"))


def test_a_column_of_numbers_counts_as_it_is(ds):
    for batch in ds.iterate(budget=40.5, by="seconds", shuffle=True, pad=True, pad_multiple=160):
        assert 25 < len(batch["id"]) * float(batch["seconds"].max()) <= 40.5


@pytest.mark.parametrize("budget", [8192, 16_384, 65_536])
def test_padding_is_slight_and_ranks_get_similar_costs(large, budget):
    lengths = [b["length"] for b in large.iterate(budget=budget, by="length", shuffle=True)]
    costs = np.array([len(batch) * batch.max() for batch in lengths])
    assert costs.max() <= budget and costs.mean() > 0.9 * budget
    assert 1 - sum(map(np.sum, lengths)) / costs.sum() < 0.03
    for first, least in ((0, 0.975), (4, 0.95)):  # a resume on other ranks may split the groups
        steps = costs[first:][: (len(costs) - first) // 8 * 8].reshape(-1, 8)
        assert (steps.mean(1) / steps.max(1)).mean() > least


def test_a_step_says_nothing_of_the_lengths_in_later_ones(large):
    """Long rows fill this budget least, so evening out the ranks brings them together."""
    batches = large.iterate(budget=8192, by="length", shuffle=True)
    longest = np.log([batch["length"].max() for batch in batches])
    steps = longest[: len(longest) // 8 * 8].reshape(-1, 8).mean(1)
    for lag in (1, 2, 4, 16):
        assert abs(np.corrcoef(steps[:-lag], steps[lag:])[0, 1]) < 0.15


@pytest.mark.parametrize("ranks", [2, 3, 7, 16])
def test_ranks_share_the_same_batches_but_for_the_last(ds, ranks):
    alone, shared = ids(ds.iterate(**BUDGET)), interleaved(on_ranks(ds, ranks, **BUDGET))
    assert len(shared) == -(-len(alone) // ranks) * ranks and all(shared)
    assert shared[: -2 * ranks] == alone[: len(shared) - 2 * ranks]
    assert list(chain(*shared)) == list(chain(*alone))
    kept = interleaved(on_ranks(ds, ranks, **BUDGET, drop_last=True, epochs=2))
    assert kept[: len(kept) // 2] == alone[: len(alone) // ranks * ranks]


@pytest.mark.parametrize("seed", range(25))
def test_a_resume_from_any_step_on_any_ranks_gives_the_rest(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, rng.choice([4, 12, 21]), rng.integers(2, 30))
    ds, ranks, others = dataset(tmp_path / "ds", lengths), *rng.integers(1, 6, 2).tolist()
    options = BUDGET | {"budget": 20, "epochs": 2, "seed": seed}
    stream = list(chain(*ids(ds.iterate(**options))))
    options |= {"uneven": "repeat"}
    running, whole = on_ranks(ds, ranks, **options), interleaved(on_ranks(ds, ranks, **options))
    assert all(0 < len(batch) * max(1, lengths[batch].max()) <= 20 for batch in whole)
    for step in range(len(whole) // ranks):
        state = json.loads(json.dumps(running[0].state_dict()))
        assert all(steps.state_dict() == state for steps in running)
        assert on_ranks(ds, ranks, **options)[-1].skip_steps(step).state_dict() == state
        assert interleaved(on_ranks(ds, ranks, state, **options)) == whole[step * ranks :]
        rest = map(ids, on_ranks(ds, others, state, **options | {"uneven": "allow"}))
        assert sorted(chain(*chain(*rest))) == sorted(stream[state["position"] :])
        list(map(next, running))


def test_a_start_inside_a_batch_gives_what_is_left_of_it(ds):
    whole = ids(ds.iterate(**BUDGET))
    start = len(whole[0]) + 1
    assert ids(ds.iterate(**BUDGET, start=start)) == [whole[1][1:], *whole[2:]]


def test_uneven_decides_where_batches_cannot_be_split(tmp_path):
    ds = dataset(tmp_path / "ds", [300, 301, 302, 303, 304, 100, 101])
    alone = ids(ds.iterate(**BUDGET))
    assert len(alone) == 6 and len(interleaved(on_ranks(ds, 7, **BUDGET))) == 7
    for steps in on_ranks(ds, 4, **BUDGET):
        with pytest.raises(UsageError, match="budget of 400: pass uneven="):
            next(steps)
    assert interleaved(on_ranks(ds, 4, **BUDGET, uneven="drop")) == alone[:4]
    repeated = interleaved(on_ranks(ds, 4, **BUDGET, uneven="repeat"))
    assert repeated == alone + [[id] for id in list(chain(*alone))[:2]]
    allowed = list(map(ids, on_ranks(ds, 4, **BUDGET, uneven="allow")))
    assert allowed == [alone[rank::4] for rank in range(4)]


def test_a_state_refuses_other_batches(ds):
    state = ds.iterate(**BUDGET).skip_steps(3).state_dict()
    others = {
        "budget": [BUDGET | {"budget": 401}, {"batch_size": 4, "shuffle": True}],
        "lengths": [BUDGET | {"by": "seconds"}],
        "pad_multiple": [BUDGET | {"pad_multiple": 8}],
        "seed": [BUDGET | {"seed": 1}],
    }
    for key, options in ((key, one) for key, some in others.items() for one in some):
        with pytest.raises(UsageError, match=f"its {key} is"):
            ds.iterate(**options).load_state_dict(state)
    with pytest.raises(UsageError, match="its budget is None"):
        ds.iterate(**BUDGET).load_state_dict(ds.iterate(4, True).state_dict())


def test_views_take_a_budget(ds):
    view = colsnap.concat([ds.select(slice(None, 300, -1)), ds.select([7, 3, 3])])
    batches = list(view.iterate(**BUDGET, pad=True))
    assert sorted(chain(*ids(batches))) == sorted(view[:]["id"])
    assert max(batch["tokens"].values.size for batch in batches) <= 400
    assert not list(ds.select([]).iterate(**BUDGET))


def test_text_and_nones_count_and_empty_rows_count_as_one(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"text": text} for text in ["abc", None, ""] * 9])
    sizes = [len(batch["text"]) for batch in ds.iterate(budget=9)]
    assert sizes == [3, 3, 3, 9, 9]


def test_an_iterator_pickles_without_its_plan(large):
    steps = large.iterate(budget=16_384, by="length", shuffle=True).skip_steps(5)
    next(steps)
    assert len(pickled := pickle.dumps(steps)) < 5000
    assert ids(pickle.loads(pickled)) == ids(steps)


def test_the_order_never_changes(tmp_path):
    small = dataset(tmp_path / "small", [number * 7 % 11 for number in range(16)])
    assert ids(small.iterate(budget=24, by="tokens", shuffle=True, seed=1, epoch=2)) == [
        [12, 15, 1],
        [7, 10, 4],
        [2, 0, 11, 13, 8, 5],
        [14, 6],
        [3, 9],
    ]
    assert ids(small.iterate(budget=24, by="tokens")) == [
        [3, 6],
        [9, 14],
        [1, 12, 15],
        [4, 7, 10],
        [0, 2, 5, 8, 11, 13],
    ]
    with colsnap.Writer(tmp_path / "many") as writer:
        numbers = np.arange(20_000)
        writer.write_batch({"id": numbers, "seconds": numbers * 7919 % 1009 / 32})
    options = {"budget": 100, "by": "seconds", "shuffle": True, "rank": 4, "world_size": 11}
    batches = ids(colsnap.open(tmp_path / "many").iterate(**options))
    assert (len(batches), batches[0], batches[150], batches[-1]) == (
        323,
        [8406, 9626, 3117, 7153, 11400, 14948, 7364, 9903],
        [10687, 12428, 17196, 12217, 8392, 7106],
        [17379, 1169, 12024, 14807],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 98}, r"element \d+ has a length of 99 in column 'tokens', which is over"),
        ({"budget": 100, "pad_multiple": 8}, "or 104 when padded"),
        ({"by": "seconds", "budget": 8.5}, r"element 1 has a length of 8.57"),
        *(({"budget": bad}, "above 0") for bad in (0, -1, np.nan, np.inf, "9", True)),
        ({"budget": None, "batch_size": 2}, "by= needs a budget"),
        ({"by": "seconds", "pad_multiple": 8}, "pad_multiple needs pad="),
        ({"by": None}, "needs by="),
        ({"batch_size": 4}, "no batch_size"),
        ({"weights": "seconds"}, "or weights"),
        ({"shuffle": "blocks"}, "no shuffle but"),
    ],
)
def test_mistakes_are_raised_at_once(ds, options, message):
    with pytest.raises(UsageError, match=message):
        ds.iterate(**BUDGET | options)


def test_what_cannot_be_measured_is_refused(ds, tmp_path):
    with pytest.raises(UsageError, match="no mix"):
        colsnap.mix([ds, ds], [1, 2]).iterate(**BUDGET)
    for number, bad in enumerate([-1.0, np.nan, np.inf, None]):
        odd = colsnap.write(tmp_path / str(number), [{"seconds": s} for s in (1.0, 0.0, bad)])
        with pytest.raises(UsageError, match="element 2"):
            odd.iterate(budget=5, by="seconds")
    mels = colsnap.write(tmp_path / "mels", [{"mel": np.zeros((4, n))} for n in (1, 50)])
    with pytest.raises(UsageError, match="another one varies"):
        mels.iterate(budget=10, by="mel")


@pytest.mark.parametrize("varies", [v for v in product([False, True], repeat=3) if any(v)])
def test_a_mask_covers_the_dimensions_that_vary(tmp_path, varies):
    shapes = [np.where(varies, sizes, 4) for sizes in ([1, 4, 2], [3, 2, 4])]
    column = Column("int8", [None if one else 4 for one in varies], optional=True)
    rows = [{"x": np.ones(shape, np.int8)} for shape in shapes] + [{"x": None}]
    ds = colsnap.write(tmp_path / "ds", rows, spec={"x": column})
    padded = next(ds.iterate(3, pad=True, pad_multiple=2))["x"]
    right = padded.values.any(tuple(1 + axis for axis in range(3) if not varies[axis]))
    for one in (padded, pickle.loads(pickle.dumps(padded))):
        assert isinstance(one, colsnap.Padded) and len(one) == 2 and one.mask.dtype == bool
        assert one.mask.shape == right.shape and (one.mask == right).all()
