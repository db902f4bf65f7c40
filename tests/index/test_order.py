"""The arithmetic of training: shuffles, steps over ranks, and the table of a mix."""

import hashlib
import math
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colsnap
from colsnap.index import mixing
from colsnap.index.orders import order_of
from colsnap.index.schedule import Schedule
from colsnap.index.shuffle import BlockShuffled


def shuffled(count, seed=0, epoch=0, offsets=None):
    offsets = np.arange(count) if offsets is None else np.array(offsets)
    return order_of(count, count, True, seed).indices(epoch, offsets)


def assert_uniform(cells, size):
    """Pearson's test, from both sides, at five standard deviations."""
    expected = len(cells) / size
    score = ((np.bincount(cells, minlength=size) - expected) ** 2).sum() / expected
    assert abs(score - (size - 1)) < 5 * math.sqrt(2 * (size - 1))


@given(st.integers(1, 5000) | st.sampled_from([1024, 1025, 4096, 4097, 70_001]), st.integers(0))
def test_a_shuffle_is_a_permutation_however_it_is_asked_for(count, seed):
    order = shuffled(count, seed)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert shuffled(count, seed, offsets=[count // 2]) == order[count // 2]


@given(st.integers(1, 3000), st.sampled_from([1, 2, 16, 128, 4096]), st.integers(0, 9))
def test_a_block_shuffle_is_a_permutation_however_it_is_asked_for(count, block, seed):
    order = BlockShuffled(count, seed, "", block)
    whole = order.indices(0, np.arange(count))
    assert np.array_equal(np.sort(whole), np.arange(count))
    assert np.array_equal(order.indices(0, np.arange(seed, count, 97)), whole[seed::97])


def test_the_orders_never_change():
    def digest(order):
        return hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16]

    sources = [order_of(n, n, True, 5, f"{number}:") for number, n in enumerate((7, 5000))]
    mixed = mixing.Mixed(mixing.Table(mixing.slots_of([1, math.pi], 2)), sources)
    found = [
        shuffled(10).tolist(),
        shuffled(10**10, 42, 3, [0, 1, 10**10 - 1]).tolist(),
        digest(shuffled(1024, 1)),
        digest(shuffled(100_003, 7, 2)),
        digest(order_of(100_003, 10**9, "blocks", 7).indices(2, np.arange(100_003))),
        digest(mixed.indices(0, np.arange(10**12, 10**12 + 1000))),
    ]
    assert found == [
        [7, 3, 2, 6, 5, 0, 9, 8, 1, 4],
        [4999550532, 3346340226, 484040608],
        "a3dca8edbd7daba2",
        "9639694e1d8e4e16",
        "5bb36ce832744da0",
        "867f552f3a0f41c3",
    ]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_every_order_of_a_few_elements_is_as_likely(count):
    orders = [shuffled(count, seed // 2, seed % 2).tobytes() for seed in range(4000)]
    assert_uniform(np.unique(orders, return_inverse=True)[1], math.factorial(count))


@pytest.mark.parametrize("count", [1025, 2048])
def test_neighbours_land_independently_at_the_networks_smallest_sizes(count):
    found = np.array([shuffled(count, seed, 0, [0, 1, 32]) for seed in range(5000)])
    assert_uniform(found[:, 0], count)
    for other in found.T[1:]:
        assert_uniform((other - found[:, 0]) % count - 1, count - 1)
        assert_uniform(other % 32 * 32 + found[:, 0] % 32, 1024)


@pytest.mark.parametrize("count", [10**6 + 3, 2**24, 10**10, 2**62 - 1])
def test_a_large_shuffle_shows_no_pattern(count):
    offsets = np.arange(200_000)
    order = shuffled(count, 1, 0, offsets)
    assert len(np.unique(order)) == len(order) and order.min() >= 0 and order.max() < count
    rivals = [np.roll(order, lag) for lag in (1, 1024)]
    rivals += [shuffled(count, 1, 1, offsets), shuffled(count, 2, 0, offsets)]
    for other in rivals:
        assert_uniform(order // -(-count // 32) * 32 + other // -(-count // 32), 1024)
        assert_uniform(order % 32 * 32 + other % 32, 1024)
    assert_uniform(order % 32 * 32 + offsets % 32, 1024)


def test_a_block_shuffle_mixes_a_few_long_stretches_at_a_time():
    order = order_of(1_000_000, 4_000_000_000, "blocks", 0)
    block = order.identity["block"]
    assert block * 4000 > 4_000_000
    first, second = (order.indices(epoch, np.arange(16 * block)) // block for epoch in (0, 1))
    assert 16 <= len(set(first)) <= 17 and len(set(first[:256])) >= 15
    assert len(set(first) & set(second)) < 4


def steps_of(schedule, position):
    """A rank's steps, each as its positions and where it leaves the stream."""
    steps = []
    while run := schedule.run(position, 3):
        places = run.epoch * schedule.count + run.offsets().reshape(run.steps, -1)
        ends = range(run.position + run.stride, run.end + 1, run.stride)
        steps += zip(places.tolist(), ends, strict=True)
        position = run.end
    return steps


@settings(max_examples=1500)
@given(
    count=st.integers(0, 40),
    epochs=st.integers(1, 3),
    start=st.integers(0, 50),
    size=st.integers(1, 5),
    ranks=st.integers(1, 6),
    drop_last=st.booleans(),
    uneven=st.sampled_from(["error", "drop", "repeat", "allow"]),
)
def test_ranks_share_every_epoch(count, epochs, start, size, ranks, drop_last, uneven):
    stop = count * epochs
    start = min(start, stop)
    lefts = list(Counter(p // count for p in range(start, stop)).values())
    odd = [0 if drop_last or (size > 1 and left >= ranks) else left % ranks for left in lefts]
    schedules = [Schedule(count, stop, size, r, ranks, drop_last, uneven) for r in range(ranks)]
    if uneven == "error" and any(odd):
        for schedule in schedules:
            with pytest.raises(colsnap.UsageError, match="uneven="):
                schedule.check(start)
        return
    shares = [steps_of(schedule, start) for schedule in schedules]
    for schedule, steps in zip(schedules, shares, strict=True):
        assert schedule.steps_from(start) == len(steps)
        ends = [start, *(end for _, end in steps), stop]
        assert [schedule.after(start, taken) for taken in range(len(ends))] == ends
        for places, _ in steps:
            assert (size if drop_last else 1) <= len(places) <= size
            assert places[0] // count == places[-1] // count
    if uneven != "allow":
        assert len({tuple(end for _, end in steps) for steps in shares}) == 1
    seen = [place for steps in shares for places, _ in steps for place in places]
    dropped = [n % (size * ranks) for n in lefts] if drop_last else odd * (uneven == "drop")
    ends = list(accumulate(lefts, initial=start))[1:]
    lost = {p for end, n in zip(ends, dropped, strict=False) for p in range(end - n, end)}
    assert {p for p in seen if p >= start} == set(range(start, stop)) - lost
    repeated = sum(-n % ranks for n in odd) if uneven == "repeat" else 0
    assert len(seen) == stop - start - len(lost) + repeated


@settings(max_examples=40)
@given(st.lists(st.integers(0, 30) | st.floats(0.01, 30), min_size=1, max_size=7).filter(any))
def test_a_mix_holds_its_proportions_over_any_stretch(weights):
    table = mixing.Table(mixing.slots_of(weights, len(weights)))
    period = len(table.sources)
    for source, weight in enumerate(weights):
        share = table.slots[source] / period
        assert share == pytest.approx(weight / sum(weights), rel=0.005)
        ahead = np.cumsum(np.tile(table.sources == source, 2)) - share * np.arange(2 * period)
        assert np.ptp(ahead) <= 2 + 2 * share * (len(weights) - 2) + 1e-6


def test_simple_weights_are_exact():
    assert mixing.slots_of([0.7, 0.2, 0, 0.1], 4) == [7, 2, 0, 1]


@pytest.mark.parametrize(("weights", "size", "ranks"), [([1, 1], 1, 2), ([15, 1], 4, 8)])
def test_every_rank_gets_every_source_of_a_mix(weights, size, ranks):
    table = mixing.Table(mixing.slots_of(weights, 2))
    steps = np.resize(table.sources, (4000, ranks, size))
    assert steps.mean((0, 2)) == pytest.approx(weights[1] / sum(weights), rel=0.2)


def test_a_state_and_the_length_of_a_block_never_change(tmp_path):
    rows = ({"id": i, "x": np.ones(i % 200, "f4"), "s": "a" * (i % 50)} for i in range(400))
    ds = colsnap.write(tmp_path / "d", rows)
    state = ds.iterate(shuffle="blocks", seed=3, start=7).state_dict()
    assert state.pop("data") in repr(ds)
    assert state == {"shuffle": "blocks", "seed": 3, "block": 16384, "position": 7}
    assert ds.nbytes == 178600  # which settles the block's length
