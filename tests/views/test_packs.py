"""Packs, against their documents."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_holds

import colsnap

PADS = {"ids": 7, "labels": -100}


def document(number, length):
    """Every id is its own, so a piece tells where it comes from."""
    ids = np.arange(length, dtype="i4") + number * 100_000
    return {"number": number, "ids": ids, "labels": -ids.astype("i8")}


def written(path, lengths, first=1, **options):
    elements = [document(number, length) for number, length in enumerate(lengths, first)]
    return colsnap.write(path, elements, **options), elements


def segments_of(packs, name="ids", pad=7):
    """The segments of each pack, once the padding and the added columns have been checked."""
    batch, found = packs[:], []
    for values, positions, segments in zip(
        batch[name], batch["position_ids"], batch["segment_ids"], strict=True
    ):
        sizes = np.bincount(segments)
        used = len(values) - sizes[0]
        assert used and sizes[1:].all() and (values[used:] == pad).all()
        assert segments[:used].tolist() == np.arange(1, len(sizes)).repeat(sizes[1:]).tolist()
        assert positions.tolist() == [n for size in sizes[1:] for n in range(size)] + [0] * sizes[0]
        found.append(np.split(values[:used], sizes[1:-1].cumsum()))
    return found


def assert_packs(packs, documents, length, overlong="split", name="ids", pad=7):
    expected = Counter()
    for one in documents:
        stop = {"split": len(one), "truncate": length, "drop": 0}[overlong]
        starts = range(0, stop if len(one) > length else len(one), length)
        expected.update(one[at : at + length].tobytes() for at in starts)
    found = segments_of(packs, name, pad)
    assert Counter(segment.tobytes() for pack in found for segment in pack) == expected


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Documents over many shards, compressed, unmapped, of one length, and with huge ones."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("packs")
    huge = [*rng.integers(0, 300, 20), 9000, 3, 4097, 20_000]
    made = [
        written(folder / "0", rng.integers(0, 70, 80), 100, shard_size=1024),
        written(folder / "1", huge, 200, shard_size=50_000, compression="zstd"),
        written(folder / "2", [6] * 9, 300),
        written(folder / "3", huge[::-1], 400, shard_size=50_000),
    ]
    return [*made, (colsnap.open(folder / "3", mmap=False), made[3][1])]


def draw_view(data, corpora, depth):
    if not depth:
        return corpora[data.draw(st.integers(0, len(corpora) - 1))]
    ds, elements = draw_view(data, corpora, depth - 1)
    if data.draw(st.booleans()) or not elements:
        other, more = draw_view(data, corpora, 0)
        return colsnap.concat([ds, other]), elements + more
    picks = data.draw(st.lists(st.integers(0, len(elements) - 1), max_size=30))
    return ds.select(picks), [elements[i] for i in picks]


@settings(max_examples=60)
@given(st.data(), st.integers(0, 2), st.integers(20, 400), st.integers(0, 3))
def test_packs_of_any_view_hold_each_piece_once(corpora, data, depth, length, seed):
    ds, elements = draw_view(data, corpora, depth)
    overlong = data.draw(st.sampled_from(["split", "truncate", "drop"]))
    packs = ds.pack(length, ["labels", "ids"], overlong=overlong, pad=PADS, seed=seed)
    assert list(packs.spec) == ["ids", "labels", "position_ids", "segment_ids"]
    for name, pad in PADS.items():
        assert_packs(packs, [element[name] for element in elements], length, overlong, name, pad)
    copy = pickle.loads(pickle.dumps(packs))
    assert repr(copy) == repr(packs)
    assert_holds(copy.select(slice(40)), list(packs.select(slice(40))))
