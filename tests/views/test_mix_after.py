"""A mix that goes on after another: nothing repeats, and nothing is skipped."""

import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colsnap

SIZES = [7, 40, 1500, 23]
APART = 10_000  # between the ids of two datasets


def write(path, number, size):
    ids = range(number * APART, number * APART + size)
    return colsnap.write(path, ({"id": i, "tokens": np.full(1 + i % 5, i)} for i in ids))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return [write(folder / str(number), number, size) for number, size in enumerate(SIZES)]


def ids(steps, count):
    return [i for batch in islice(steps, count) for i in batch["id"].tolist()]


def saved(steps):
    state = steps.state_dict()
    assert json.loads(json.dumps(state)) == state
    return state


def assert_whole_epochs(drawn, number, size):
    own = [i - number * APART for i in drawn if i // APART == number]
    for start in range(0, len(own), size):
        assert len(set(own[start : start + size])) == len(own[start : start + size])


phases = st.tuples(
    st.dictionaries(st.integers(0, 3), st.integers(0, 5)).filter(lambda w: any(w.values())),
    st.integers(1, 9),
    st.integers(0, 30),
)


@settings(max_examples=40, deadline=None)
@given(st.lists(phases, min_size=2, max_size=5), st.sampled_from([False, True, "blocks"]))
def test_any_history_of_mixes_takes_each_dataset_through_whole_epochs(four, history, shuffle):
    state, drawn = None, []
    for weights, size, count in history:
        datasets = [four[number] for number in weights]
        mixed = colsnap.mix(datasets, weights.values(), after=state)
        assert mixed.given() == [sum(i // APART == n for i in drawn) for n in weights]
        steps = mixed.iterate(size, shuffle, 5)
        drawn += ids(steps, count)
        assert steps.position == len(drawn)
        assert mixed.given(steps) == [sum(i // APART == n for i in drawn) for n in weights]
        state, coming = saved(steps), ids(steps, 5)
        for again in (mixed, colsnap.mix(datasets, weights.values())):
            resumed = again.iterate(size, shuffle, 5)
            resumed.load_state_dict(state)
            assert saved(resumed) == state
            assert ids(pickle.loads(pickle.dumps(resumed)), 5) == coming == ids(resumed, 5)
    for number, size in enumerate(SIZES):
        assert_whole_epochs(drawn, number, size)
        if not shuffle:
            own = [i % APART for i in drawn if i // APART == number]
            assert own == [n % size for n in range(len(own))]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_dataset_keeps_its_own_stream_through_every_change(four, shuffle):
    a, b, c, _ = four
    whole = ids(colsnap.mix([a, b], [0, 1]).iterate(500, shuffle), 1)
    steps, drawn = None, []
    for datasets, weights in [
        ([a, b], [1, 1]),
        ([c], [1]),
        ([c, a], [2, 1]),
        ([b, c], [0.7, 0.11]),
    ]:
        steps = colsnap.mix(datasets, weights, after=steps).iterate(13, shuffle)
        drawn += [i for i in ids(steps, 9) if i // APART == 1]
    assert len(drawn) > 3 * len(b)
    assert drawn == whole[: len(drawn)]


def test_the_same_weights_give_the_same_stream(four):
    steps = colsnap.mix(four, [1, 2, 3, 0.123]).iterate(8, True, start=10**15)
    following = colsnap.mix(four, [1, 2, 3, 0.123], after=steps)
    assert ids(following.iterate(8, True), 20) == ids(steps, 20)
    assert ids(following.iterate(8, True, start=160), 20) == ids(steps, 20)


@pytest.mark.parametrize(("ranks", "size"), [(2, 6), (3, 4), (12, 1)])
def test_ranks_share_the_steps_of_a_continued_mix(four, ranks, size):
    state = saved(colsnap.mix(four[:3], [1, 1, 1]).iterate(5, True, start=1001))
    mixed = colsnap.mix(four[1:], [1, 5, 2], after=state)
    each = [mixed.iterate(size, True, rank=rank, world_size=ranks) for rank in range(ranks)]
    alone = mixed.iterate(12, True)
    for _ in range(20):
        assert sorted(i for steps in each for i in ids(steps, 1)) == sorted(ids(alone, 1))
    assert all(saved(steps) == saved(alone) for steps in each)


def test_a_dataset_that_is_listed_twice_has_two_places(four):
    a, b = four[2], four[1]
    steps = colsnap.mix([a, b, a], [1, 0, 3]).iterate(shuffle=True, start=400)
    once = colsnap.mix([b, a], [0, 1], after=steps)
    assert once.given() == [0, 100]
    thrice = colsnap.mix([a, a, a], [1, 1, 1], after=once.iterate(shuffle=True, start=5))
    assert thrice.given() == [105, 300, 0]
    assert "[105, 300, 0]" in repr(thrice)
    salts = [entry["salt"] for entry in saved(thrice.iterate(shuffle=True))["datasets"]]
    assert salts == ["0:", "2:", "3:"]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_mix_goes_on_after_one_dataset_by_itself(four, shuffle):
    steps = four[1].iterate(10, shuffle, 3, epochs=None)
    ids(steps, 5)
    mixed = colsnap.mix(four[:2], [1, 1], after=saved(steps))
    own = [i for i in ids(mixed.iterate(100, shuffle, 3), 2) if i // APART == 1]
    assert own[:90] == ids(steps, 9)
    with pytest.raises(colsnap.UsageError, match="neither a mix's nor"):
        colsnap.mix(four[2:], [1, 1], after=steps)


def test_a_mix_loads_the_state_that_it_follows_and_no_other_of_that_mix(four):
    earlier = colsnap.mix(four[:2], [1, 1]).iterate(4, True, start=30)
    state = {**saved(earlier), "trainer": [0, 7]}
    for datasets in (four[:2], four[1:3]):
        mixed = colsnap.mix(datasets, [1, 4], after=state)
        steps = mixed.iterate(4, True)
        coming = ids(steps, 10)
        steps.load_state_dict(state)
        assert ids(steps, 10) == coming
        before = saved(steps)
        with pytest.raises(colsnap.UsageError, match="as after="):
            steps.load_state_dict(saved(earlier.skip(1)))
        assert saved(steps) == before


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": "blocks", "seed": 1}])
def test_another_order_than_the_states_is_refused(four, options):
    state = saved(colsnap.mix(four, [1] * 4).iterate(shuffle=True, seed=1, start=9))
    with pytest.raises(colsnap.UsageError, match="shuffle=True, seed=1, and under"):
        colsnap.mix(four, [1, 2, 3, 4], after=state).iterate(**options)
    with pytest.raises(colsnap.UsageError, match="another order: its s"):
        colsnap.mix(four, [1] * 4).iterate(**options).load_state_dict(state)


def test_a_later_version_with_the_same_elements_goes_on(tmp_path, four):
    path = tmp_path / "ds"
    steps = colsnap.mix([write(path, 9, 5000), four[0]], [1, 1]).iterate(10, "blocks", start=100)
    state, coming = saved(steps), [i for i in ids(steps, 10) if i > APART]

    def own(dataset, state=state):
        return ids(colsnap.mix([dataset], [1], after=state).iterate(len(coming), "blocks"), 1)

    wider = colsnap.add_columns(path, lambda _: {"big": bytes(20_000)})
    assert wider.iterate(1, "blocks").state_dict()["block"] != state["datasets"][0]["block"]
    assert own(wider) == coming
    colsnap.add_columns(path, lambda e: {"tokens": e["tokens"] + 1}, replace=True)
    assert own(colsnap.open(path, ["id"])) == coming
    assert own(colsnap.open(path)) == coming


def test_corrected_values_go_on_after_a_state_that_no_longer_loads(tmp_path):
    steps = colsnap.mix([write(tmp_path, 0, 50)], [1]).iterate(5, True, start=10)
    state, coming = saved(steps), ids(steps, 8)
    corrected = colsnap.update(tmp_path, coming[:1], {"tokens": [np.array([-1])]})
    with pytest.raises(colsnap.UsageError, match="'tokens' has other values"):
        colsnap.mix([corrected], [1]).iterate(5, True).load_state_dict(state)
    steps = colsnap.mix([corrected], [1], after=state).iterate(5, True)
    assert next(steps)["tokens"][0].tolist() == [-1]
    steps.load_state_dict(state)  # as a trainer does
    assert ids(steps, 8) == coming


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds.pack(8),
        lambda ds: ds.windows("tokens", 2, cross=False),
        lambda ds: ds.clips(1, 2, by="id"),
        lambda ds: ds.filter(lambda batch: batch["id"] > 0).pack(8),
        lambda ds: ds.sort("id"),
    ],
)
def test_a_view_that_an_update_has_rearranged_never_silently_begins_again(tmp_path, view):
    older = write(tmp_path, 0, 50)
    steps = colsnap.mix([view(older)], [1]).iterate(start=2)
    swapped = older[[4, 1]]["tokens"]  # so there are as many tokens as before
    newer = colsnap.update(tmp_path, [1, 4], {"tokens": swapped, "id": [0, 0]})
    with pytest.raises(colsnap.UsageError, match="open it with version=1,"):
        colsnap.mix([view(newer)], [1], after=steps)
    assert colsnap.mix([view(colsnap.open(tmp_path, version=1))], [1], after=steps).given() == [2]
    assert colsnap.mix([view(newer), view(older)], [1, 0], after=steps).given() == [0, 2]


def test_a_filter_by_a_column_that_is_not_read_never_silently_begins_again(tmp_path):
    def packs():
        return colsnap.open(tmp_path).filter(lambda batch: batch["id"] > 0).pack(8)

    write(tmp_path, 0, 50)
    steps = colsnap.mix([packs()], [1]).iterate(start=2)
    scored = colsnap.add_columns(tmp_path, {"score": np.arange(50)})
    assert colsnap.mix([scored.sort("score").pack(8)], [1], after=steps).given() == [0]
    colsnap.update(tmp_path, [9], {"id": [0]})
    with pytest.raises(colsnap.UsageError, match="dataset 0 reads another version"):
        colsnap.mix([packs()], [1], after=steps)


def test_an_appended_dataset_never_silently_begins_again(tmp_path):
    older = write(tmp_path / "ds", 0, 10)
    state = saved(colsnap.mix([older.select(slice(2, None))], [1]).iterate(start=4))
    newer = colsnap.write(tmp_path / "ds", [{"id": 10, "tokens": np.arange(2)}], mode="append")
    with pytest.raises(colsnap.UsageError, match="dataset 0 reads another version"):
        colsnap.mix([newer.select(slice(2, None))], [1], after=state)
    both = [newer.select(slice(len(older), None)), older.select(slice(2, None))]
    assert colsnap.mix(both, [1, 1], after=state).given() == [0, 4]
    assert colsnap.mix([newer], [1], after={**state, "datasets": []}).given() == [0]
    assert colsnap.mix([older], [1], after=state).given() == [0]


def test_a_state_keeps_its_blocks_under_other_columns(tmp_path):
    rows = ({"id": i, "big": bytes(20_000)} for i in range(5000))
    wide, narrow = colsnap.write(tmp_path / "d", rows), colsnap.open(tmp_path / "d", ["id"])
    for shape in (lambda ds: ds, lambda ds: colsnap.mix([ds, ds], [1, 2])):
        steps, resumed = (shape(ds).iterate(50, "blocks", start=50) for ds in (wide, narrow))
        state = saved(steps)
        assert ids(resumed, 3) != (coming := ids(steps, 3))
        resumed.load_state_dict(state)
        assert saved(resumed) == state
        assert ids(resumed, 3) == coming


def test_source_numbers_the_dataset_of_each_element(four):
    datasets = [four[0], colsnap.concat([four[1].select([]), four[1]]), *four[2:]]
    mixed = colsnap.mix(datasets, [1, 2, 3, 4], source="from/where")
    assert mixed.spec == {**four[0].spec, "from/where": colsnap.Column("int64")}
    plain = colsnap.mix(datasets, [1, 2, 3, 4]).iterate(64, True, start=5)
    steps = pickle.loads(pickle.dumps(mixed)).iterate(64, True, pad=True)
    steps.load_state_dict(saved(plain))
    for batch in islice(steps, 20):
        assert batch["id"].tolist() == ids(plain, 1)
        assert batch["from/where"].tolist() == (batch["id"] // APART).tolist()
    assert all(e["from/where"] == e["id"] // APART for e in islice(mixed.iterate(), 100))


def test_a_continued_mix_and_its_iterator_pickle_small(four):
    mixed = colsnap.mix(four, [1, 1e-4, 2, 3], after=colsnap.mix(four, [1] * 4).iterate(start=9))
    assert len(pickle.dumps(mixed.iterate(8))) < 4000


def test_mistakes_are_named(four, tmp_path):
    state = saved(colsnap.mix(four, [1] * 4).iterate())
    entry = state["datasets"][0]
    for options, message in [
        ({"after": 5}, "a dict from state_dict"),
        ({"after": colsnap.mix(four, [1] * 4)}, "a dict from state_dict"),
        ({"after": {**state, "position": -1}}, "position"),
        ({"after": {**state, "datasets": 3}}, "must be a list"),
        ({"after": {**state, "datasets": [3]}}, "where a dataset stands"),
        ({"after": {**state, "datasets": [{**entry, "given": -1}]}}, "where a dataset stands"),
        ({"after": {**state, "datasets": [{**entry, "later": 1}]}}, "where a dataset stands"),
        ({"after": four[0].iterate(budget=9, by="tokens")}, "takes no budget="),
        ({"after": four[0].iterate(weights="id")}, "takes no weights="),
        ({"source": "id"}, "already have a column 'id'"),
        ({"source": True}, "name of a new column"),
    ]:
        with pytest.raises(colsnap.UsageError, match=message):
            colsnap.mix(four, [1] * 4, **options)
    with pytest.raises(colsnap.UsageError, match="must be dicts"):
        colsnap.mix([colsnap.write(tmp_path / "bare", [1, 2])], [1], source="from")


@pytest.fixture
def released():
    ds = colsnap.open(Path(__file__).parents[1] / "released" / "format-1" / "none", ["nest"])
    return ds, ds.select([3, 1, 4, 0, 9])


def numbers(steps):
    return next(steps)["nest"][0][0].tolist()


ROWS, BLOCKS = "a95f8b472434c3a98e8d8c9072ae98ed", "01c55aa578c399817753d10356828b5c"


@pytest.mark.parametrize(
    ("options", "mix", "batch"),
    [
        ({"shuffle": False}, ROWS, [7, 0, 8, 9, 9, 10, 3, 11, 0, 1, 1, 2]),
        ({"shuffle": True, "seed": 7}, ROWS, [7, 9, 3, 9, 1, 1, 1, 2, 5, 4, 9, 2]),
        ({"shuffle": "blocks", "seed": 7}, BLOCKS, [4, 0, 6, 2, 1, 8, 1, 0, 11, 9, 1, 8]),
    ],
)
def test_a_state_of_release_0_2_0_goes_on_through_an_iterator(released, options, mix, batch):
    state = {"data": "7fee931efe63cfd1095671bfdbaa9e9f", **options, "mix": mix, "position": 1000}
    with pytest.raises(colsnap.UsageError, match="pass that iterator"):
        colsnap.mix(released, [1, 1], after=state)
    steps = colsnap.mix(released, [2, 1]).iterate(12, **options)
    steps.load_state_dict(state)
    following = colsnap.mix(released[::-1], [1, 1], after=steps)
    assert following.given() == [333, 667]
    assert numbers(steps) == batch
    resumed = following.iterate(12, **options)
    first = numbers(resumed)
    resumed.load_state_dict(state)
    assert numbers(resumed) == first


def test_a_continued_order_and_its_state_never_change(released):
    ds, some = released
    earlier = colsnap.mix([ds, some], [2, 1]).iterate(12, True, 7, start=1000)
    steps = colsnap.mix([ds.select([11, 10, 8]), ds], [1, 3], after=earlier).iterate(12, True, 7)
    assert numbers(steps) == [7, 11, 3, 9, 1, 2, 5, 8, 9, 10, 2, 8]
    state = saved(steps)
    assert state["position"] == 1012
    assert [(entry["salt"], entry["given"]) for entry in state["datasets"]] == [
        ("2:", 3),
        ("0:", 676),
        ("1:", 333),
    ]
    assert state["datasets"][1] == {
        "data": "fc5dd2dfa6a8bf85361eeb7d00c5e8a5",
        "salt": "0:",
        "given": 676,
        "lineage": "a89bb48d5b3b7d30",
        "stored": "e6507549995d4fba",
        "version": 4,
    }


def test_packed_datasets_mix_by_tokens_and_go_on(four):
    def packs():
        return [four[1].pack(16), four[2].pack(16, seed=3)]

    def rows(steps, count):
        return [tuple(e["tokens"].tolist()) for e in islice(steps, count)]

    steps = colsnap.mix(packs(), [1, 3]).iterate(shuffle=True)
    seen = rows(steps, 12)
    mixed = colsnap.mix([*packs()[::-1], four[2].pack(16)], [1, 1, 0], after=saved(steps))
    assert mixed.given() == [9, 3, 0]
    seen += rows(mixed.iterate(shuffle=True), 8)
    assert len(set(seen)) == 20
