"""Windows over several columns, of any rank, and inside elements. `test_views.py` nests them."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_holds

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.read.source import Source

NAMES = ["frames", "reward"]


class Foreign(Source):
    """A source that is neither stored nor a view."""

    def __init__(self, source):
        super().__init__(source.spec, source.count, source.fingerprint, source.nbytes)
        self._source = source

    def take(self, indices, copy):
        return self._source.take(indices, copy)

    def origins(self):
        return self._source.origins()

    def _without_others(self, names):
        return Foreign(self._source.only(names))

    def __reduce__(self):
        return Foreign, (self._source,)


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Datasets of the same episodes, whose first shards have rows of one shape."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("episodes")
    elements = [
        {"frames": rng.integers(0, 3, (n, 2, 3), "i2"), "reward": rng.random(n), "task": "walk"}
        for n in [70] * 4 + [0, 1, 5000, *rng.integers(0, 90, 20)]
    ]
    plain = colsnap.write(folder / "plain", elements, shard_size=2000)
    zstd = colsnap.write(folder / "zstd", elements, shard_size=20_000, compression="zstd")
    others = colsnap.open(folder / "plain", mmap=False), colsnap.Dataset(Foreign(source_of(plain)))
    return [plain, zstd, *others], elements


def cut(elements, length, stride, cross):
    if cross and elements:
        elements = [{name: np.concatenate([e[name] for e in elements]) for name in NAMES}]
    return [
        {name: element[name][at : at + length] for name in NAMES}
        for element in elements
        for at in range(0, len(element["reward"]) - length + 1, stride)
    ]


@settings(max_examples=50)
@given(st.data(), st.integers(1, 80), st.integers(30, 90), st.booleans())
def test_windows_of_aligned_columns(episodes, data, length, stride, cross):
    stores, elements = episodes
    ds = data.draw(st.sampled_from(stores))
    if data.draw(st.booleans()):
        picks = data.draw(st.lists(st.integers(0, len(ds) - 1), max_size=9))
        ds = colsnap.concat([ds.select(picks), stores[0].select(slice(3, 6))])
        elements = [elements[at] for at in picks] + elements[3:6]
    windows = ds.windows(NAMES[::-1], length, stride, cross=cross)
    expected = cut(elements, length, stride, cross)
    assert_holds(pickle.loads(pickle.dumps(windows)), expected)
    assert_holds(windows.windows(NAMES, 7, 40, cross=not cross), cut(expected, 7, 40, not cross))
    if expected:
        part = windows.read(-1, "frames", slice(length // 2, None))
        np.testing.assert_array_equal(part, expected[-1]["frames"][length // 2 :])


@pytest.mark.parametrize("lengths", [[30_000] * 300, [30_000, 0, 7, 100_000, 3, 20_000] * 60])
def test_short_windows_of_compressed_rows_keep_few_of_those_in_memory(tmp_path, lengths):
    items = np.arange(sum(lengths), dtype="i4") // 5
    rows = np.split(items, np.cumsum(lengths)[:-1])
    ds = colsnap.write(tmp_path, rows, compression="zstd", shard_size=1 << 24)
    windows = ds.windows(None, 12)
    picks = np.random.default_rng(0).integers(0, len(windows), 600)
    picks = np.append(picks, np.cumsum(lengths)[:-1] // 12)  # which join rows, and shards
    tracemalloc.start()
    found = windows[picks]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, items[picks[:, None] * 12 + np.arange(12)])
    assert peak < 16 << 20


@pytest.mark.parametrize("stride", [300, 1000, 1700])
def test_neighbouring_windows_of_large_compressed_rows(tmp_path, stride):
    lengths = [90_000, 7, 0, 200_000, 20_000, 90_001] * 2
    items = np.arange(sum(lengths), dtype="i4") // 3 * 7
    rows = np.split(items, np.cumsum(lengths)[:-1])
    windows = colsnap.write(tmp_path, rows, compression="zstd", shard_size=1 << 20).windows(
        None, 1000, stride
    )
    every = np.arange(len(windows))
    for picks in every, every[::-1], np.random.default_rng(0).choice(every, len(every)):
        expected = items[picks[:, None] * stride + np.arange(1000)]
        np.testing.assert_array_equal(windows[picks], expected)


def test_packs_of_any_source(episodes):
    stores, _ = episodes
    packs = [ds.pack(100, NAMES, pad=dict.fromkeys(NAMES, -1)) for ds in stores]
    for other in packs[1:]:
        assert_holds(other, list(packs[0]))


def test_arguments_past_every_row(episodes):
    ds, elements = episodes[0][0], episodes[1]
    assert_holds(ds.windows(NAMES, 80, 2**70, cross=False), cut(elements, 80, 2**70, False))
    assert len(ds.windows(NAMES, 5001, cross=False)) == 0


def test_a_tuple_is_a_path_or_else_several_columns(tmp_path):
    row = np.arange(4)
    ds = colsnap.write(tmp_path, [{"a": ("x", row, -row), "b": row}])
    assert ds.windows(("a", 2), 2)[1]["a"][0].tolist() == [-2, -3]
    windows = ds.windows(("a/1", "a/2", "b"), 2)
    narrow = source_of(windows).only(["a/1", "b"]).only(["a/0"])
    assert narrow.read(range(2))[0].tolist() == [[0, -1], [-2, -3]]
    assert narrow.fingerprint == source_of(windows).fingerprint


def test_mistakes_are_refused_by_name(tmp_path):
    rows = [{"a": np.zeros(n), "b": np.zeros(n % 3), "c": np.zeros((2, n))} for n in range(1, 5)]
    ds = colsnap.write(tmp_path, rows)
    for make, cause in (
        (lambda: ds.windows(["a", "b"], 2), "element 2 has a length of 3 in 'a' and of 0 in 'b'"),
        (lambda: ds.windows(["a", "b"], 2, cross=False), "element 2 has a length"),
        (lambda: ds.windows("c", 2), r"only the first dimension varies.* float64\[2, \?\]"),
        (lambda: ds.windows("a", 2, cross="no"), "cross must be"),
    ):
        with pytest.raises(colsnap.UsageError, match=cause):
            make()
