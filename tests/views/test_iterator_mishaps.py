"""Iterators and splits stay right, and leak nothing, wherever a Ctrl-C or a fork lands."""

import gc
import itertools
import random
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mishaps import (
    assert_forks_pass,
    at_call,
    may_fork,
    may_interrupt,
    passes_in_a_child,
    prefetching,
    signalled,
)
from programs import wait_for

import colsnap
from colsnap.views.iterator import rest_of

pytestmark = [may_fork, may_interrupt]
COUNT = 600
with_and_without_thread = pytest.mark.parametrize("prefetch", [0, 2])


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return colsnap.write(tmp_path_factory.mktemp("mishaps") / "d", range(COUNT))


@pytest.fixture(autouse=True)
def _nothing_is_left_to_the_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        yield
        wait_for(lambda: not prefetching())
    finally:
        gc.enable()


def drain(steps, seen):
    for step in steps:
        seen.append(step)


def assert_goes_on_from_its_position(steps, size=5):
    for _ in range(12):
        first = steps.position % COUNT
        assert next(steps).tolist() == list(range(first, first + size))
        assert steps.position % COUNT == (first + size) % COUNT


@with_and_without_thread
@pytest.mark.parametrize("size", [None, 7])
def test_a_loop_that_is_interrupted_at_random_gets_every_row_once(ds, size, prefetch):
    rng, interrupts = random.Random(0), []
    expected = np.hstack(list(ds.iterate(size, True, epochs=3))).tolist()
    while len(interrupts) < 300:
        steps, seen = ds.iterate(size, True, epochs=3, prefetch=prefetch), []
        for attempt in itertools.count():
            delay = rng.uniform(0, 1e-4 * (1 + attempt))
            if not (interrupt := signalled(partial(drain, steps, seen), delay)):
                break
            interrupts.append(interrupt)  # as a notebook keeps it, with all of its frames
            assert steps.position == steps.stats.elements == sum(map(np.size, seen))
        assert np.hstack(seen).tolist() == expected
    wait_for(lambda: not prefetching())


@with_and_without_thread
def test_a_next_that_is_interrupted_at_any_call_takes_no_step(ds, prefetch):
    for number in itertools.count():
        steps, seen = ds.iterate(200, prefetch=prefetch), []
        if not at_call(number, partial(drain, steps, seen)):
            break
        assert np.hstack([*seen, *steps]).tolist() == list(range(COUNT))
        assert steps.stats[:2] == (COUNT, 8 * COUNT)
    assert number > 30


def test_splits_that_are_interrupted_at_any_call_go_out_once(ds):
    for number in itertools.count():
        splits, seen = ds.splits(250), []
        if not at_call(number, partial(drain, splits, seen)):
            break
        assert [*seen, *splits] == [range(250), range(250, 500), range(500, COUNT)]
    assert number > 10


MOVES = {
    "skip": lambda steps: steps.skip(100),
    "skip_steps": lambda steps: steps.skip_steps(20),
    "load": lambda steps: steps.load_state_dict(steps.state_dict() | {"position": 115}),
}


def three_steps_in(ds, prefetch):
    steps = ds.iterate(5, epochs=None, prefetch=prefetch)
    assert len(list(itertools.islice(steps, 3))) == 3
    return steps


@with_and_without_thread
@pytest.mark.parametrize("move", MOVES)
def test_an_interrupted_move_happens_whole_or_not_at_all(ds, move, prefetch):
    for number in itertools.count():
        steps = three_steps_in(ds, prefetch)
        if not at_call(number, partial(MOVES[move], steps)):
            break
        assert steps.position in (15, 115) and steps.stats.elements == 15
        assert_goes_on_from_its_position(steps)
    assert number > 5


@with_and_without_thread
def test_an_interrupted_close_skips_no_row_and_can_be_repeated(ds, prefetch):
    for number in itertools.count():
        steps = three_steps_in(ds, prefetch)
        if not at_call(number, steps.close):
            break
        assert steps.position == 15
        try:
            assert_goes_on_from_its_position(steps)
        except colsnap.UsageError as error:
            assert "closed" in str(error)
        steps.close()
        wait_for(lambda: not prefetching())
    assert number > 3


@with_and_without_thread
def test_a_signal_handler_may_use_the_iterator_that_it_interrupts(ds, prefetch):
    for number in itertools.count():
        steps, seen, skipped = ds.iterate(100, prefetch=prefetch), [], []

        def handler(steps=steps, skipped=skipped):
            skipped.append(steps.stats.elements)
            steps.skip(100)

        if not at_call(number, partial(drain, steps, seen), handler):
            break
        assert [b[0] for b in seen] == [at for at in range(0, COUNT, 100) if at not in skipped]
    assert number > 30


@with_and_without_thread
def test_a_child_goes_on_from_the_middle_of_another_threads_step(ds, prefetch):
    steps = ds.iterate(5, epochs=None, prefetch=prefetch)
    moves = itertools.cycle([next] * 30 + [MOVES["skip"]])
    assert_forks_pass(
        lambda: next(moves)(steps), partial(assert_goes_on_from_its_position, steps), forks=20
    )
    assert_goes_on_from_its_position(steps)


def test_a_child_goes_on_with_splits_that_another_thread_draws_from(ds):
    splits = ds.splits(1)

    def check():
        first = splits.position
        assert [split.start for split in splits] == list(range(first, COUNT))

    assert_forks_pass(lambda: next(splits, None) or splits.reset(), check)


def test_a_child_closes_an_iterator_whose_thread_it_lacks(ds):
    steps = three_steps_in(ds, 2)
    assert passes_in_a_child(steps.close)
    assert_goes_on_from_its_position(steps)


def test_a_thread_that_cannot_start_is_an_error_of_that_step(ds, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    steps = ds.iterate(5, prefetch=2)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        next(steps)
    assert_goes_on_from_its_position(steps)


def fail(steps):
    with pytest.raises(colsnap.CorruptError):
        list(steps)


ENDINGS = {"end": list, "drop": next, "close": lambda steps: (next(steps), steps.close())}
VIEWS = {
    "whole": lambda ds: ds,
    "select": lambda ds: ds.select(np.arange(0, 300, 2)),
    "concat": lambda ds: colsnap.concat([ds, ds]),
    "windows": lambda ds: ds.windows("tokens", 16),
}


def mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


@with_and_without_thread
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_loop_frees_its_iterator_view_and_mappings(tmp_path, view, ending, prefetch):
    colsnap.write(tmp_path, ({"tokens": np.arange(i), "text": "a" * i} for i in range(300)))
    steps = VIEWS[view](colsnap.open(tmp_path)).iterate(4, True, prefetch=prefetch)
    ENDINGS[ending](steps)
    assert mapped(tmp_path)
    references = weakref.ref(steps), weakref.ref(rest_of(steps).source)
    del steps
    wait_for(lambda: not prefetching())
    assert [reference() for reference in references] == [None, None] and not mapped(tmp_path)


@with_and_without_thread
@pytest.mark.parametrize("meets_the_error", [False, True])
def test_a_failed_read_keeps_nothing_alive(tmp_path, meets_the_error, prefetch):
    colsnap.write(tmp_path, (np.full(16_384, i, "u1") for i in range(4)))
    (shard,) = (tmp_path / "shards").iterdir()
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(b"\2" * 16_384, b"\7" * 16_384))
    steps = colsnap.open(tmp_path).iterate(2, prefetch=prefetch)
    next(steps)
    wait_for(lambda: not prefetching())
    if meets_the_error:
        fail(steps)
    references = weakref.ref(steps), weakref.ref(rest_of(steps).source)
    del steps
    assert [reference() for reference in references] == [None, None] and not mapped(tmp_path)
