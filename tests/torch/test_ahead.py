"""The loader's thread, and random crops that repeat with or without it."""

import io
import os
import pickle
import random
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import colsnap
from colsnap.images import decode

torch = pytest.importorskip("torch")

from colsnap.torch import Loader, batch_rng  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
WAYS = [{}, {"prefetch": 3}, {"num_workers": 2}, {"num_workers": 1, "prefetch": 2}]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    """Every element has the same image, so only the random numbers tell two crops apart."""
    noise = np.random.default_rng(0).integers(0, 256, (40, 50, 3), "u1")
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    path = tmp_path_factory.mktemp("ahead") / "d"
    colsnap.write(path, ({"id": i, "image": file.getvalue()} for i in range(46)))
    return colsnap.open(path)


@pytest.fixture
def pins(monkeypatch):
    """In place of CUDA: the thread and the device of each tensor that is pinned."""
    found, chosen = [], threading.local()

    def pin(tensor, *_):
        found.append((threading.get_ident(), getattr(chosen, "device", 0)))
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda n: setattr(chosen, "device", n))
    return found


def two_views(batch):
    views = [decode(batch["image"], 12, "random", True).tobytes() for _ in range(2)]
    return batch["id"].tolist(), *views, batch_rng().random()


def threads():
    return sum(thread.name == "colsnap-prefetch" for thread in threading.enumerate())


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_crops_repeat_after_a_resume_from_any_step(ds, way):
    plain = Loader(ds, 8, shuffle=True, transform=two_views)
    expected = [*plain, *plain]
    with Loader(ds, 8, shuffle=True, transform=two_views, **way) as loader:
        seen = [(batch, loader.state_dict()) for _ in range(2) for batch in loader]
        assert [batch for batch, _ in seen] == expected
        for steps, (_, state) in enumerate(seen[:-1], 1):
            next(unfinished := iter(loader))
            loader.load_state_dict(state)
            assert list(loader) == expected[steps : 6 if steps < 6 else 12]
            with pytest.raises(colsnap.UsageError, match="started again"):
                next(unfinished)
    assert not threads()


def test_crops_differ_between_calls_steps_epochs_ranks_and_seeds(ds):
    views = []
    for rank, seed in ((0, 0), (1, 0), (0, 1)):
        options = {"rank": rank, "world_size": 2, "seed": seed, "drop_last": True}
        loader = Loader(ds, 4, transform=two_views, prefetch=2, **options)
        views += [view for _ in range(2) for batch in loader for view in batch[1:3]]
    assert len(set(views)) == len(views) == 60


def test_the_thread_works_ahead_no_further_than_asked(ds):
    made = threading.Semaphore(0)
    loader = Loader(ds, 2, transform=lambda batch: made.release(), prefetch=3)
    next(loop := iter(loader))
    assert all(made.acquire(timeout=30) for _ in range(4)) and not made.acquire(timeout=0.1)
    assert loader.state_dict()["position"] == 2 and threads() == 1
    del loop
    assert not threads()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_thread_tracks_gradients_only_if_the_caller_does(ds, mode):
    with mode():
        found = set(Loader(ds, 8, transform=lambda batch: torch.is_grad_enabled(), prefetch=2))
        assert found == {torch.is_grad_enabled()}


def test_the_model_and_the_thread_leave_each_others_random_numbers_alone(ds):
    def train(**way):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        loader = Loader(ds, 1, transform=two_views, **way)
        return [
            (batch, torch.rand(999).sum(), np.random.rand(), random.random()) for batch in loader
        ]

    assert train(prefetch=4) == train()


@pytest.mark.parametrize(
    ("name", "draw"),
    [("random", random.random), ("NumPy", np.random.rand), ("torch", lambda: torch.rand(1))],
)
def test_a_transform_that_draws_from_a_global_generator_is_refused_a_thread(ds, name, draw):
    with pytest.raises(colsnap.UsageError, match=f"generator of {name}, which.*batch_rng"):
        next(iter(Loader(ds, 8, transform=lambda batch: draw(), prefetch=2)))
    with Loader(ds, 8, transform=lambda batch: draw(), prefetch=2, num_workers=1) as loader:
        assert list(loader) == list(Loader(ds, 8, transform=lambda batch: draw()))


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_an_error_comes_at_its_step_and_names_the_elements(ds, way):
    def transform(batch):
        return decode([b"" if i == 29 else ds[0]["image"] for i in batch["id"]], 4)

    with Loader(ds, 4, transform=transform, **way) as loader:
        for _ in range(2):  # the next loop tries that step again
            with pytest.raises(colsnap.FormatError, match=r"(?s)file 1 of.*\[28, 29, 30, 31\]"):
                list(loader)
            assert loader.position == 28 and not threads()


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"batch_size": 5, "collate": str}])
def test_a_thread_changes_no_value_and_no_state(ds, options):
    def run(loader):
        return [(str(value), loader.state_dict()) for value in loader]

    assert run(Loader(ds, **options, prefetch=2)) == run(Loader(ds, **options))


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_thread_pins_for_the_callers_device(ds, pins, way, transform):
    with Loader(ds, 8, pin_memory=True, transform=transform, **way) as loader:
        assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(46))
    ((thread, device),) = set(pins)
    assert len(pins) == 6
    if transform and not way:
        assert thread == threading.get_ident()
    else:
        assert thread != threading.get_ident() and device == 3


def test_a_step_that_a_worker_cannot_read_is_transformed_by_the_caller(ds, pins, monkeypatch):
    from colsnap.views.stream import Stream

    def read(self, picks, real=Stream.read):
        if torch.utils.data.get_worker_info() and 16 in picks:
            raise colsnap.StorageError("the bucket is busy")
        return real(self, picks)

    expected = list(Loader(ds, 8, transform=lambda batch: torch.rand(1)))
    monkeypatch.setattr(Stream, "read", read)
    with Loader(ds, 8, transform=lambda b: torch.rand(1), num_workers=1, pin_memory=True) as loader:
        assert list(loader) == expected and len(pins) == 6


def test_a_copy_or_a_forked_child_does_not_wait_for_the_thread(ds):
    loader = Loader(ds, 8, transform=two_views, prefetch=1)
    next(loop := iter(loader))
    copied = pickle.loads(pickle.dumps(loader))
    if not (child := os.fork()):
        try:
            list(loop)
        except colsnap.UsageError:
            os._exit(0 if len(list(loader)) == 6 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and list(copied) == list(loop)


def test_a_mix_and_a_budget_resume_on_a_thread(ds, tmp_path):
    rows = colsnap.write(tmp_path, ({"x": np.arange(n % 7 + 1)} for n in range(60)))
    for data, options in (
        (colsnap.mix([ds, ds], [1, 2]), {"batch_size": 5}),
        (rows, {"budget": 16, "by": "x", "shuffle": True}),
    ):
        options["transform"] = lambda batch: (str(batch), batch_rng().random())
        expected = list(islice(Loader(data, **options), 9))
        with Loader(data, **options, prefetch=3) as loader:
            first = list(islice(loader, 4))
            loader.load_state_dict(loader.state_dict())
            assert first + list(islice(loader, 5)) == expected


@pytest.mark.slow
def test_a_program_may_end_while_the_thread_decodes(ds):
    program = f"""
import pickle, colsnap, colsnap.torch
ds = pickle.loads({pickle.dumps(ds)!r})
decode = lambda batch: colsnap.images.decode(batch["image"] * 30, 200, threads=2)
next(loop := iter(colsnap.torch.Loader(ds, 4, transform=decode, prefetch=9)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_closing_during_a_wait_skips_no_step(ds):
    waiting, closing = threading.Event(), threading.Event()

    def transform(batch):
        if batch["id"][0]:
            waiting.set(), closing.wait(30)

    loader = Loader(ds, 8, transform=transform, prefetch=1)
    list(islice(loop := iter(loader), 1))
    assert waiting.wait(30)
    timers = threading.Timer(0.05, loader.close), threading.Timer(0.2, closing.set)
    for timer in timers:
        timer.start()
    with pytest.raises(colsnap.UsageError, match="closed"):
        list(loop)
    for timer in timers:
        timer.join()
    assert loader.position <= 16 and not threads()
