"""The order of lanes: each element once, steps that no world size changes, and ranks that stay."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colsnap.index.lanes import Lanes, Spread
from colsnap.index.schedule import Schedule

QUICK = settings(max_examples=150, deadline=None, derandomize=True)
LARGE = 1 << 30  # bytes


def lanes_of(count, lanes=64, piece=32, grain=0, seed=0):
    return Lanes(count, seed, "", lanes, piece, LARGE, grain)


def steps_of(order, size, rank=0, world_size=1, start=0, **options):
    schedule = Schedule(order.count, order.count, size, rank, world_size, **options)
    while run := schedule.run(start, 50):
        yield from order.indices(run.epoch, order.deal(run)).reshape(run.steps, -1)
        start = run.end


orders = st.builds(
    lanes_of,
    st.integers(1, 3000),
    st.integers(1, 70),
    st.integers(1, 40),
    st.integers(0, 9),
    st.integers(0, 9),
)


@QUICK
@given(orders, st.integers(0, 3))
def test_an_epoch_has_each_element_once_and_its_blocks_cut_it_exactly(order, epoch):
    offsets = np.arange(order.count)
    indices = order.indices(epoch, offsets)
    assert np.array_equal(np.sort(indices), offsets)
    blocks = sorted(order.blocks(epoch, offsets), key=lambda block: block.start)
    assert [index for block in blocks for index in block] == offsets.tolist()
    for offset in (0, order.count // 2, order.count - 1):
        assert order.indices(epoch, offsets[[offset]]) == indices[offset]
        own = order.blocks(epoch, offsets[[offset]])
        assert set(own) <= set(blocks)
        assert any(indices[offset] in block for block in own)


@QUICK
@given(orders, st.integers(1, 9), st.integers(1, 7), st.integers(0, 99), st.booleans())
def test_ranks_share_the_steps_of_one_rank(order, size, world_size, start, drop_last):
    start, options = start % order.count, {"drop_last": drop_last, "uneven": "allow"}
    alone = list(steps_of(order, size * world_size, start=start, **options))
    ranks = [
        list(steps_of(order, size, r, world_size, start, **options)) for r in range(world_size)
    ]
    everything = [index for steps in ranks for step in steps for index in step]
    assert sorted(everything) == sorted(index for step in alone for index in step)
    for number, step in enumerate(alone[:-2]):
        assert np.array_equal(np.concatenate([own[number] for own in ranks]), step)


@pytest.mark.parametrize("world_size", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("size", [32, 33, 50, 256])
def test_ranks_together_open_few_blocks_twice(world_size, size):
    order, opened = lanes_of(100_003, piece=512), 0
    for rank in range(world_size):
        schedule = Schedule(order.count, order.count, size, rank, world_size, drop_last=True)
        opened += sum(map(len, order.blocks(0, order.deal(schedule.run(0, order.count)))))
    most = 1.0 if 64 % world_size == 0 else 1.13 if world_size == 3 else 1.2
    assert opened <= most * order.count


def test_with_few_grains_a_rank_has_one_stretch_of_the_data():
    order = lanes_of(10_007, piece=64, grain=300)
    own = np.sort(np.concatenate(list(steps_of(order, 32, 1, 4, drop_last=True))))
    assert np.count_nonzero(np.diff(own) > 10) <= 1


def test_a_step_draws_from_all_over_the_data_and_epochs_differ():
    order = lanes_of(1_000_000, piece=1024)
    step = next(steps_of(order, 256))
    assert len(set(step // 10_000)) > 40
    assert np.count_nonzero(np.diff(np.sort(step)) == 1) < 8
    offsets = np.arange(order.count)
    places = [order.indices(epoch, offsets).argsort() for epoch in (0, 1)]
    assert abs(np.corrcoef(*places)[0, 1]) < 0.1
    assert abs(np.corrcoef(places[0], offsets)[0, 1]) < 0.1


def test_a_huge_epoch_needs_no_table():
    order = lanes_of(10**11 + 7, 4096, 4096)
    for start in (0, 5 * 10**10, 10**11 - 300_000):
        step = next(steps_of(order, 256, 999, 1000, start))
        assert len(set(step)) == 256
        assert 0 <= step.min() < step.max() < order.count


def test_the_order_never_changes():
    def digest(order, *ranks):
        steps = np.concatenate(list(steps_of(order, 7, *ranks, uneven="allow")))
        return hashlib.sha256(steps.astype("<i8").tobytes()).hexdigest()[:12]

    assert [
        digest(lanes_of(50)),
        digest(lanes_of(20_011, 48, 64, seed=3), 1, 3),
        digest(lanes_of(300_007, 64, 2048, grain=600), 4, 5),
    ] == ["25ed3e5e844d", "b59485b1d6e0", "8842725b517c"]
    sizes = [(140, 3, 10**7), (2048, 2, 10**6), (1000, 2, 10**11), (8, 1, 10), (2e7, 1, 99)]
    pieces = [Spread(size, columns).piece(count, 64) for size, columns, count in sizes]
    assert pieces == [8192, 512, 4096, 65536, 1]
