"""Plans of packs: valid, full, local, small, and the same for ever."""

from bisect import bisect_left, insort

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

from colsnap.index import packing
from colsnap.index.shuffle import noise


def pieces_of(lengths, length, overlong="split", seed=0):
    plan = packing.plan(np.asarray(lengths, np.int64), length, overlong, seed)
    return plan.pieces(np.arange(plan.packs), length)


def skewed(count):
    """Lengths with a long tail, which no library's generator has a say in."""
    bits = noise("lengths", count, "<u4").astype(np.int64)
    return (bits >> 8) % (16 << bits % 8)


def assert_valid(lengths, length):
    counts, rows, starts, sizes, _ = pieces_of(lengths, length)
    assert counts.all() and sizes.all()
    assert np.bincount(np.arange(len(counts)).repeat(counts), sizes).max(initial=0) <= length
    starts = starts % lengths[rows] + (lengths.cumsum() - lengths)[rows]
    sizes = sizes[starts.argsort()]
    assert np.array_equal(np.sort(starts), sizes.cumsum() - sizes) and sizes.sum() == lengths.sum()
    assert np.array_equal(np.bincount(rows, minlength=len(lengths)), -(-lengths // length))


@given(st.lists(st.integers(0, 300), max_size=200), st.integers(1, 130))
def test_every_item_is_in_one_pack(lengths, length):
    assert_valid(np.array(lengths, np.int64), length)


@pytest.mark.parametrize("length", [127, 128, 32_767, 32_768, 1 << 30])
def test_many_documents_at_the_limits_of_each_dtype(length):
    lengths = skewed(1 << 18)
    lengths[::1000], lengths[1::1000] = length, 6 * length - 1
    assert_valid(lengths, length)
    assert_valid(np.where(np.arange(1 << 17) % 9999, 0, 3 * length + 1), length)


def best_fit_decreasing(lengths, length):
    rooms = []
    for size in sorted(lengths.tolist(), reverse=True):
        at = bisect_left(rooms, size)
        insort(rooms, (rooms.pop(at) if at < len(rooms) else length) - size)
    return len(rooms)


@pytest.mark.parametrize("length", [512, 2048, 8192])
def test_the_fill_matches_best_fit_on_a_thousand_at_a_time(length):
    lengths = np.clip(skewed(30_000), 1, length)
    theirs = sum(best_fit_decreasing(some, length) for some in lengths.reshape(-1, 1000))
    assert len(pieces_of(lengths, length).counts) <= theirs


def test_consecutive_packs_stay_among_near_rows():
    counts, rows, *_ = pieces_of(skewed(200_000), 512)
    assert (np.maximum.accumulate(rows) - rows).max() < 3000
    first, second = np.array_split(counts[:300], 2)
    assert 0.7 < first.mean() / second.mean() < 1.4  # and not from long documents to short ones


@pytest.mark.parametrize("each", [1, 1500, 2048, 3600, 1 << 20 | 1500])
def test_a_plan_takes_at_most_16_bytes_a_document(each):
    plan = packing.plan(np.full(50_000, each), 2048, "split", 0)
    assert sum(array.nbytes for array in plan) <= 16 * 50_000


@pytest.mark.parametrize(
    ("count", "length", "overlong", "seed", "digest"),
    [
        (40, 256, "split", 0, "dd94dde6df2875b4"),
        (9000, 512, "truncate", 1, "a7706d52e4efe94f"),
        (9000, 512, "drop", 2**70, "6a9d87bac4db9cf7"),
        (300_000, 1024, "split", 0, "c4c689b28f18d520"),
    ],
)
def test_plans_never_change(count, length, overlong, seed, digest):
    pieces = pieces_of(skewed(count), length, overlong, seed)
    assert xxh3_64_hexdigest(np.concatenate(pieces[:4]).astype("<i8")) == digest
