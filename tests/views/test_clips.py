"""Clips, against lists of their steps."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_holds, every_kind, exact

import colsnap
from colsnap.dataset import source_of


def starts_of(episodes, length, stride):
    edges = [0, *(np.flatnonzero(np.diff(episodes)) + 1), len(episodes)]
    return [at for a, b in pairwise(edges) for at in range(a, b - length + 1, stride)]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """The same steps, plain and compressed. An episode's number comes up again later."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("steps")
    episodes = (np.arange(60) % 7).repeat(rng.integers(1, 40, 60))
    batch = {"episode": episodes, "state": rng.integers(0, 3, (len(episodes), 40, 2), "i4")}
    for name, compression in (("plain", None), ("zstd", "zstd")):
        with colsnap.Writer(folder / name, shard_size=50_000, compression=compression) as writer:
            writer.write_batch(batch)
    return [colsnap.open(folder / name) for name in ("plain", "zstd")], batch


@settings(max_examples=30)
@given(st.integers(0, 1), st.integers(1, 20), st.integers(1, 9), st.sampled_from("amsc"))
def test_clips_stay_in_their_episodes(steps, store, length, stride, kind):
    ds, rows = steps[0][store], np.arange(len(steps[0][0]))
    if kind == "m":
        ds, rows = ds.select(rows % 50 > 3), rows[rows % 50 > 3]
    elif kind == "s":
        ds, rows = ds.select(slice(33, -9)), rows[33:-9]
    elif kind == "c":
        ds, rows = colsnap.concat([ds.select(slice(99)), ds]), np.append(rows[:99], rows)
    starts = np.array(starts_of(steps[1]["episode"][rows], length, stride))
    expected = {n: one[rows[starts[:, None] + np.arange(length)]] for n, one in steps[1].items()}
    clips = pickle.loads(pickle.dumps(ds.clips(length, stride, by="episode")))
    for key in (slice(None), [5, 0, 5], -1):
        assert exact(clips[key]) == exact({name: one[key] for name, one in expected.items()})
    assert clips.read(3, "state", -1).tolist() == expected["state"][3, -1].tolist()


def test_values_that_do_not_stack_come_as_tuples(tmp_path):
    elements = [{"episode": str(n // 5), "step": step} for n, step in enumerate(every_kind(12))]
    ds = colsnap.write(tmp_path / "steps", elements)
    clips = ds.clips(3, 2, by="episode")
    assert len(clips) == 4
    for clip, start in zip(clips, (0, 2, 5, 7), strict=True):
        assert clip["episode"].tolist() == [str(start // 5)] * 3
        for name in ("tokens", "bytes", "text", "ragged", "fixed"):
            expected = [ds[start + at]["step"][name] for at in range(3)]
            assert exact(list(clip["step"][name])) == exact(expected)
    assert isinstance(clips[0]["step"]["tokens"], tuple)
    assert_holds(clips, list(clips))
    assert_holds(colsnap.write(tmp_path / "copy", clips), list(clips))
    assert exact(clips.read(1, "step/tokens/2")) == exact(ds[4]["step"]["tokens"])
    table = clips.to_arrow(["step/tokens/1", "episode"])
    assert table["episode"].to_pylist() == [one.tolist() for one in clips[:]["episode"]]


def test_episodes_are_found_across_reads(tmp_path):
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch({"episode": np.arange(600_000) >> 17, "x": np.arange(600_000)})
    clips = colsnap.open(tmp_path).clips(1 << 17, by="episode")
    assert clips[:]["x"][:, 0].tolist() == [n << 17 for n in range(4)]
    (origin,) = source_of(clips).only(["x"]).origins()
    assert origin.stored_names == ["episode", "x"]


def test_clips_nest_and_resume(steps):
    ds = steps[0][0]
    clips = ds.clips(4, 3, by="episode")
    assert len(ds.select([]).clips(4, by="episode")) == len(ds.clips(99, by="episode")) == 0
    assert_holds(colsnap.concat([clips.select([7]), clips.select([2])]), [clips[7], clips[2]])
    assert exact(clips.windows("state", 2)[1]["state"]) == exact(clips[0]["state"][2:])
    first, second = (colsnap.mix([clips, clips], [1, 2]).iterate(8, "blocks") for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    assert exact(next(first)) == exact(next(second))
    with pytest.raises(colsnap.UsageError, match="other data"):
        ds.clips(4, by="episode").iterate().load_state_dict(clips.iterate().state_dict())


def test_mistakes_are_refused_by_name(tmp_path):
    rows = [{"a": 1, "b": 0.5, "c": [1]}, {"a": None, "b": np.nan, "c": [1, 2]}]
    ds = colsnap.write(tmp_path, rows)
    for make, cause in (
        (lambda: ds.clips(2, by="a"), "element 1 is in no episode, since its 'a' is None"),
        (lambda: ds.clips(2, by="b"), "element 1 is in no episode, since its 'b' is NaN"),
        (lambda: ds.clips(2, by="c"), r"'c' is int64\[\?\]"),
        (lambda: ds.clips(2, by="d"), "no column 'd'"),
        (lambda: ds.clips(0, by="a"), "length must be"),
        (lambda: ds.clips(2, 0, by="a"), "stride must be"),
        (lambda: ds.clips(10**9, by="a"), "at most 16384 steps"),
    ):
        with pytest.raises(colsnap.UsageError, match=cause):
            make()
