"""Views and mixes, against plain lists."""

import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_holds, every_kind, exact, unbatch
from test_iterate import flat, numbers

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.read import memory
from colsnap.engine.read.paging import DiskAdvice


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Token datasets: over many shards, compressed, of fixed length, and with keys reordered."""
    rng, folder, made = np.random.default_rng(0), tmp_path_factory.mktemp("views"), []
    for number, (lengths, options) in enumerate(
        [
            (rng.integers(0, 30, 60), {"shard_size": 512}),
            (rng.integers(0, 200, 30), {"shard_size": 4096, "compression": "zstd"}),
            ([6] * 9, {}),
            ([0, 0, 3, 0], {}),
        ]
    ):
        elements = [
            {"id": np.int64(100 * number + i), "tokens": rng.integers(0, 9, n, "i4")}
            for i, n in enumerate(lengths)
        ]
        written = [dict(reversed(e.items())) for e in elements] if number == 3 else elements
        made.append((colsnap.write(folder / str(number), written, **options), elements))
    return made


def windows_of(elements, length, stride):
    items = np.concatenate([np.empty(0, "i4"), *(element["tokens"] for element in elements)])
    return [{"tokens": items[at : at + length]} for at in range(0, len(items) - length + 1, stride)]


def draw_view(data, corpora, depth):
    """Selections and concatenations in any nesting, with the elements that they should hold."""
    kind = data.draw(st.sampled_from(["slice", "indices", "concat"])) if depth else "stored"
    if kind == "stored":
        return corpora[data.draw(st.integers(0, len(corpora) - 1))]
    ds, elements = draw_view(data, corpora, depth - 1)
    if kind == "concat":
        other, more = draw_view(data, corpora, data.draw(st.integers(0, depth - 1)))
        return colsnap.concat([ds, other]), elements + more
    if kind == "slice" or not elements:
        start, stop = data.draw(st.integers(0, 9)), data.draw(st.none() | st.integers(-9, 70))
        key = data.draw(st.just(slice(start, stop)) | st.slices(len(elements)))
        return ds.select(key), elements[key]
    picks = data.draw(st.lists(st.integers(-len(elements), len(elements) - 1), max_size=20))
    return ds.select(picks), [elements[i] for i in picks]


@settings(max_examples=150)
@given(st.data(), st.integers(0, 3), st.integers(1, 90), st.integers(3, 90))
def test_views_nest_pickle_and_cut_into_windows(corpora, data, depth, length, stride):
    ds, elements = draw_view(data, corpora, depth)
    assert_holds(ds, elements)
    assert [exact(ds[i]) for i in range(len(ds))] == list(map(exact, elements))
    windows, expected = ds.windows("tokens", length, stride), windows_of(elements, length, stride)
    assert_holds(windows, expected)
    again = colsnap.concat([windows.select(slice(None, None, -3)), ds.windows("tokens", 50)])
    expected = windows_of(expected[::-3] + windows_of(elements, 50, 50), 64, 64)
    nested = again.windows("tokens", 64)
    copy = pickle.loads(pickle.dumps(nested))
    assert repr(copy) == repr(nested)
    assert_holds(copy, expected)


def test_a_stride_past_the_end_gives_the_first_window(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"tokens": np.arange(9)}] * 5)
    windows = pickle.loads(pickle.dumps(ds.windows("tokens", 3, 2**64)))
    assert windows[:]["tokens"].tolist() == [[0, 1, 2]]
    assert windows.windows("tokens", 2)[0]["tokens"].tolist() == [0, 1]


def test_views_hold_every_kind_and_can_be_written_out(tmp_path):
    elements = every_kind(30)
    cuts = [elements[:3], elements[3:6], elements[6:]]  # the first have narrower specs
    parts = [colsnap.write(tmp_path / str(n), part) for n, part in enumerate(cuts)]
    stored = colsnap.write(tmp_path / "whole", elements)
    joined = colsnap.concat(parts)
    assert joined.spec == stored.spec and joined.version is None
    picks = [29, 0, 4, 4, 17]
    for number, (view, rows) in enumerate([(joined, range(30)), (joined.select(picks), picks)]):
        expected = [stored[row] for row in rows]
        assert_holds(view, expected)
        assert [exact(view[i]) for i in range(len(view))] == list(map(exact, expected))
        with colsnap.Writer(tmp_path / f"copy{number}", spec=view.spec) as writer:
            for chunks in source_of(view).chunks(0, len(view)):
                writer.write_batch(source_of(view).nest(iter(chunks)))
        assert_holds(colsnap.open(tmp_path / f"copy{number}"), expected)
    joined.verify()


def test_a_column_of_empty_lists_takes_its_type_from_the_other_dataset(tmp_path):
    empty = colsnap.write(tmp_path / "a", [[], []])
    for name, row in (("b", np.arange(3)), ("c", np.arange(0))):
        joined = colsnap.concat([empty, colsnap.write(tmp_path / name, [row])])
        assert_holds(joined, [np.arange(0), np.arange(0), row])
        assert len(joined.windows(None, 1)) == len(row)


def test_stored_parts_and_selections_of_them_are_read_in_one_gather(corpora):
    parts = [ds for ds, _ in corpora] + [corpora[0][0].select([7, 2, 3])]
    joined = colsnap.concat(parts)
    assert source_of(joined).fan_out() == 1
    assert len({source_of(ds.windows("tokens", 8)).fan_out() for ds in (joined, parts[0])}) == 1


def test_parts_whose_columns_are_stored_differently_still_join(tmp_path):
    def write(name, start, keys="ab"):
        rows = ({key: i * n for n, key in enumerate(keys, 1)} for i in range(start, start + 4))
        return colsnap.write(tmp_path / name, rows, shard_size=16)

    def added(name, start):
        write(name, start, "a")
        return colsnap.add_columns(tmp_path / name, lambda element: {"b": 2 * element["a"]})

    write("wide", 16, "abc")
    chosen = colsnap.open(tmp_path / "wide", ["a", "b"])
    joined = colsnap.concat([write("0", 0), added("1", 4), write("2", 8), added("3", 12), chosen])
    assert_holds(joined, [{"a": np.int64(i), "b": np.int64(2 * i)} for i in range(20)])
    colsnap.write(tmp_path / "pairs", [(1, 2)])
    halves = colsnap.concat([colsnap.open(tmp_path / "pairs", [place]) for place in (1, 0)])
    assert halves[[0, 1]][0].tolist() == [2, 1]


def test_a_concat_says_which_part_has_gone(tmp_path):
    joined = colsnap.concat([colsnap.write(tmp_path / name, range(3)) for name in ("a", "b")])
    next((tmp_path / "b/shards").iterdir()).unlink()
    with pytest.raises(colsnap.CorruptError, match=r"missing.*b/shards"):
        joined[[0, 5]]
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(colsnap.NotFoundError, match="b' was moved or deleted"):
        joined[[0, 5]]
    assert joined[[2, 0]].tolist() == [2, 0]


def test_a_selection_is_its_own_copy_and_collapses():
    ds, picks = numbers(10**10), np.array([5, 9, 2, 7])
    view = ds.select(picks)
    picks[:] = 0
    inner = view.select([True, False, True, True])
    assert flat(inner) == [5, 2, 7] and source_of(inner).source is source_of(ds)
    assert repr(inner) == repr(ds.select([5, 2, 7])) != repr(ds.select([5, 7, 2]))
    assert repr(ds.select([2, 4, 6])) == repr(ds.select(slice(2, 7, 2)))
    assert ds.select(range(10**9, 10**10)).select(slice(None, None, -2))[1] == 10**10 - 3


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_view_shuffles_and_resumes(corpora, shuffle):
    def view():
        return colsnap.concat([ds for ds, _ in corpora]).select(slice(5, 99)).windows("tokens", 8)

    steps, resumed = view().iterate(4, shuffle), view().iterate(4, shuffle)
    next(steps)
    resumed.load_state_dict(steps.state_dict())
    assert exact(list(resumed)) == exact(list(steps))
    with pytest.raises(colsnap.UsageError, match="other data"):
        view().windows("tokens", 4).iterate(4, shuffle).load_state_dict(steps.state_dict())


def test_views_pass_announcements_on():
    first, second = numbers(10, cold=True), numbers(10, cold=True)
    view = source_of(colsnap.concat([first, second.select([9, 3, 4])]).select([11, 2, 0]))
    view.announce(np.array([0, 1]), "next")
    assert view.is_cold()
    assert (source_of(first).log, source_of(second).log) == (
        [("announce", [2])],
        [("announce", [3])],
    )


@pytest.mark.parametrize("key", [slice(2, None), [8, 1, 5, 3]])
def test_windows_announce_their_items(tmp_path, monkeypatch, key):
    ds = colsnap.write(tmp_path / "d", (np.full(5000 + i, i, "u1") for i in range(9)))
    windows, heard = ds.select(key).windows(None, 100), []
    expected = windows[60].tobytes()
    monkeypatch.setattr(DiskAdvice, "announce_all", lambda _, *spans, every: heard.append(spans))
    monkeypatch.setattr(DiskAdvice, "is_cold", lambda _: True)
    source_of(windows).announce(np.array([60]), "next")
    assert any(expected in data for spans in heard for data in memory.copies(*spans))


def test_impossible_views_are_refused(corpora, tmp_path):
    ds = corpora[0][0]
    odd = colsnap.write(tmp_path / "d", [{"id": "a", "tokens": [1]}, {"id": "b", "tokens": None}])
    for make, error, cause in (
        (lambda: ds.select([60]), colsnap.RangeError, "index 60"),
        (lambda: ds.select(range(61)), colsnap.RangeError, "index 60"),
        (lambda: ds.select(3), colsnap.RangeError, "one dimension"),
        (lambda: colsnap.concat([]), colsnap.UsageError, "one or more datasets"),
        (lambda: colsnap.concat(ds), colsnap.UsageError, "a list"),
        (lambda: colsnap.concat([ds, odd]), colsnap.SpecError, "dataset 1 .* column 'id'"),
        (lambda: ds.windows("id", 4), colsnap.UsageError, "'id' is int64"),
        (lambda: ds.windows(None, 4), colsnap.UsageError, "one column"),
        (lambda: ds.windows("tokens", 0), colsnap.UsageError, "length"),
        (lambda: odd.windows("tokens", 4), colsnap.UsageError, "is optional"),
        (lambda: colsnap.mix([ds, ds], [1]), colsnap.UsageError, "a weight for each"),
        (lambda: colsnap.mix([ds, ds], [1, -1]), colsnap.UsageError, "a weight for each"),
        (lambda: colsnap.mix([ds], [np.nan]), colsnap.UsageError, "a weight for each"),
        (lambda: colsnap.mix([ds, ds], [1, 1e-12]), colsnap.UsageError, "at least"),
        (lambda: colsnap.mix([ds, ds.select([])], [1, 1]), colsnap.UsageError, "1 is empty"),
        (lambda: colsnap.mix([ds], [1]).iterate(epochs=2), colsnap.UsageError, "no epochs"),
    ):
        with pytest.raises(error, match=cause):
            make()


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_each_source_of_a_mix_goes_through_its_own_epochs(shuffle):
    ds = numbers(3000)
    sources = [ds.select(range(20)), ds.select(range(1000, 3000)), ds.select([])]
    drawn = np.array(flat(islice(colsnap.mix(sources, [1, 4, 0]).iterate(50, shuffle), 100)))
    assert ((drawn < 20).reshape(-1, 5).sum(1) == 1).all()
    for epochs, source in zip(
        (drawn[drawn < 20].reshape(50, 20), drawn[drawn >= 20].reshape(2, 2000)),
        sources,
        strict=False,
    ):
        assert (np.sort(epochs) == source[:]).all()
        assert len(np.unique(epochs, axis=0)) == (len(epochs) if shuffle else 1)


def test_a_mix_restores_far_along_on_other_ranks(corpora):
    mix = colsnap.mix([ds for ds, _ in corpora], [0.5, 0.3, 0.15, 0.05])
    steps = mix.iterate(12, True, start=10**15)
    next(steps)
    state, ranks = steps.state_dict(), []
    for rank in range(3):
        ranks.append(pickle.loads(pickle.dumps(mix)).iterate(4, True, rank=rank, world_size=3))
        ranks[-1].load_state_dict(state)
    for _ in range(5):
        shared = [row for rank in ranks for row in unbatch(mix.spec, next(rank))]
        alone = unbatch(mix.spec, next(steps))
        assert sorted(map(repr, map(exact, shared))) == sorted(map(repr, map(exact, alone)))
    with pytest.raises(colsnap.UsageError, match="another order"):
        colsnap.mix([ds for ds, _ in corpora], [1] * 4).iterate(4, True).load_state_dict(state)


@pytest.mark.parametrize(
    ("sources", "ranks", "size", "steps"),
    [(1000, 8, 125, 2000), (2, 2, 1, 20_000), (3, 5, 3277, 50), (16, 3, 7, 8000)],
)
def test_each_rank_of_a_mix_gets_the_share_of_every_dataset(sources, ranks, size, steps):
    ds = numbers(3000)
    mix = colsnap.mix([ds.select([number]) for number in range(sources)], [1] * sources)
    shares = [
        np.array(list(islice(mix.iterate(size, rank=rank, world_size=ranks), steps)))
        for rank in range(ranks)
    ]
    together = np.array(list(islice(mix.iterate(size * ranks), steps)))
    assert np.array_equal(np.sort(np.hstack(shares)), np.sort(together))
    for share in shares:
        counts = np.bincount(share.ravel(), minlength=sources)
        assert np.abs(counts / counts.mean() - 1).max() < 0.1
        assert sources < 1000 or len(np.unique(share, axis=0)) == steps


def test_a_copy_of_a_dataset_is_read_from_its_own_folder(tmp_path):
    original = colsnap.write(tmp_path / "a", range(5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    both = colsnap.concat([original, colsnap.open(tmp_path / "b")])
    shutil.rmtree(tmp_path / "b")
    assert both[[4, 0]].tolist() == [4, 0]
    with pytest.raises(colsnap.NotFoundError, match="moved or deleted"):
        both[[9, 0]]


def test_a_concat_shares_the_shards_that_its_parts_have_mapped_and_checked(tmp_path):
    ids = np.arange(4000, dtype="i4")
    first = colsnap.write(
        tmp_path / "a", ({"x": i, "y": -1.0 * i} for i in ids[:2000]), shard_size=9000
    )
    second = colsnap.write(tmp_path / "b", ({"y": -1.0 * i, "x": i} for i in ids[2000:]))
    both = colsnap.concat([first, second])
    first[:], both[[2000, 0]]
    for name in "ab":
        shutil.rmtree(tmp_path / name)
    second[:]
    picks = np.random.default_rng(0).permutation(4000)
    for _ in range(8):
        batch = both[picks]
        assert np.array_equal(batch["x"], picks) and np.array_equal(batch["y"], -picks)
    assert both[3999]["x"] == 3999
    assert source_of(both).route.targets[0].tables[0].settled
