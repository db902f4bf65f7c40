"""A run draws on the global generators only under `seed=` or `key=`."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from programs import run, save

import colsnap

pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.fixture(params=["random", "numpy", "torch"])
def generator(request):
    """How to seed a global generator, and how to draw on it."""
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        return torch.manual_seed, lambda: float(torch.rand(()))
    library = random if request.param == "random" else np.random
    return library.seed, lambda: library.random()


@pytest.mark.parametrize("how", ["__call__", "stream"])
def test_a_run_that_draws_without_a_seed_is_stopped_at_once(generator, how):
    made = []

    @colsnap.cache("cache", inputs=[])
    def endless(draw):
        for number in count():
            made.append(number)
            yield draw()

    with pytest.raises(colsnap.UsageError, match="seed=0"):
        list(getattr(endless, how)(generator[1]))
    assert made == [0] and not colsnap.list_cache("cache")


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"workers": 1}])
def test_a_draw_after_the_last_element_is_refused_too(options):
    @colsnap.cache("cache", inputs=[], **options)
    def late(splits):
        yield from range(1000)
        random.random()

    with pytest.raises(colsnap.UsageError, match="generator of random"):
        late([0])


def test_a_seed_decides_the_elements_and_leaves_the_callers_draws_alone(generator):
    seed, draw = generator
    for number in 1, 2, 1:
        seed(number)
        expected = [draw() for _ in range(3)]
        cached = colsnap.cache("cache", inputs=[], seed=number)(lambda: [draw() for _ in range(3)])
        seed(number)
        assert draw() == expected[0] and list(cached()) == expected and draw() == expected[1]
    assert len(colsnap.list_cache("cache")) == 2


@pytest.mark.parametrize("mode", ["auto", "passthrough"])
def test_a_stream_and_its_consumer_draw_apart(generator, mode):
    seed, draw = generator
    seed(1)
    expected = [draw() for _ in range(3)]
    seeded = colsnap.cache("cache", inputs=[], seed=1, mode=mode)(lambda: (draw() for _ in "abc"))
    seed(1)
    assert [(one, draw()) for one in seeded.stream()] == list(zip(expected, expected, strict=True))
    plain = colsnap.cache("cache", inputs=[], mode=mode)(lambda: range(3))
    assert len([draw() for _ in plain.stream()]) == 3


def test_each_split_has_its_own_seed_wherever_it_runs():
    def drawn(splits):
        return (random.random() for _ in range(2000))

    def cached(**options):
        return colsnap.cache("cache", inputs=[], seed=1, mode="write", **options)(drawn)

    expected = list(cached(workers=0).stream([0, 0, 0]))
    assert len(set(expected)) == 6000
    with ThreadPoolExecutor(3) as pool:
        for options in {"workers": 0}, {"workers": 2}, {"executor": pool}:
            assert list(cached(**options)([0, 0, 0])) == expected


def test_a_key_stands_for_the_draws_too():
    cached = colsnap.cache("cache", key="1")(lambda: [random.random()])
    assert list(cached()) == list(cached())


@pytest.mark.parametrize(("seed", "printed"), [(None, "refused"), (3, "True")])
def test_torch_counts_if_the_run_is_the_first_to_import_it(tmp_path, seed, printed):
    pytest.importorskip("torch")
    program = f"""
        @colsnap.cache("cache", inputs=[], seed={seed})
        def drawn():
            import torch
            yield 0.0
            print(end="" if {seed} else "re")
            yield float(torch.rand(()))
        try:
            found = drawn()[1]
            import torch
            print(found == float(torch.rand((), generator=torch.manual_seed(3))))
        except colsnap.UsageError:
            print("fused")
    """
    save(tmp_path, "main.py", program)
    assert run(tmp_path, "main.py") == printed


def test_tensorflow_is_seeded_or_else_counts_by_its_own_seed():
    tf = pytest.importorskip("tensorflow")

    def drawn():
        yield float(tf.random.uniform(()))

    for number in 1, 2:
        seeded = list(colsnap.cache("cache", inputs=[], seed=number)(drawn)())
        tf.random.set_seed(number)
        assert list(colsnap.cache("cache", inputs=[])(drawn)()) == seeded
    tf.random.set_seed(None)


def test_a_slow_draw_after_many_fast_elements_is_stopped_at_once():
    made = []

    @colsnap.cache("cache", inputs=[])
    def late():
        yield from range(100_000)
        for number in range(100):
            time.sleep(0.01)
            made.append(number)
            yield random.randrange(9)

    with pytest.raises(colsnap.UsageError, match=r"late has moved.*DataLoader.*random\.seed"):
        late()
    assert made == [0]
