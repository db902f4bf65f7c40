"""PyTorch and torchdata, for real: loaders, samplers, workers and ranks."""

import json
import os
import pickle
import random
import subprocess
import sys
import warnings
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from samples import every_kind, exact

import colsnap
from bench.training import worker_memory

torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")
from torch.utils.data import DataLoader  # noqa: E402

from colsnap.torch import Loader, Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|set_vital)")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "d"
    elements = ({"id": i, "x": np.full(3, i, "f4"), "name": str(i)} for i in range(98))
    colsnap.write(path, elements, shard_size=1024)
    return path


@pytest.fixture
def ds(path):
    return colsnap.open(path)


def ids(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def epoch(ds, number):
    return ids(ds.iterate(98, True, epoch=number))


def as_numpy(value):
    """Tensors as the arrays and scalars that they came from, after writing to each."""
    if isinstance(value, torch.Tensor):
        value.copy_(value.clone())
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy().view("bfloat16")
        return value.numpy()[()]
    if isinstance(value, dict):
        return {key: as_numpy(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        assert value.dtype.kind in "OM"  # torch has no such tensors
        return value[()]
    if isinstance(value, colsnap.Padded):
        return colsnap.Padded(*map(as_numpy, value))
    return list(map(as_numpy, value)) if isinstance(value, list) else value


def unchanged(batch):
    return batch


@pytest.mark.parametrize(("workers", "transform"), [(0, None), (1, None), (1, unchanged)])
def test_a_loader_gives_every_kind_as_writable_tensors(tmp_path, workers, transform):
    ds = colsnap.write(tmp_path / "d", every_kind(24))
    for size, options in ((None, {}), (5, {}), (2, {"shuffle": True}), (4, {"pad": True})):
        loader = Loader(ds, size, num_workers=workers, transform=transform, **options)
        with closing(loader), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*writable")
            found = list(loader)
        assert found[0]["bfloat16"].dtype is torch.bfloat16
        assert exact(as_numpy(found)) == exact(list(ds.iterate(size, **options)))


def test_a_tensor_can_be_edited_and_outlives_the_reader(path):
    with colsnap.open(path) as ds:
        loader = Loader(ds, 4)
        first, second, third = islice(loader, 3)
    weight = torch.ones(3, requires_grad=True)
    loss = (second["x"] * weight).sum()
    first["x"] += 100
    third["x"] += 100  # read together with the second, which autograd is holding
    loss.backward()
    del loader
    assert first["x"][:, 0].tolist() == [100, 101, 102, 103] and weight.grad[0] == 4 + 5 + 6 + 7
    assert colsnap.open(path)[:12]["x"][:, 0].tolist() == list(range(12))


def test_a_plain_dataset_is_fetched_by_the_batch_without_a_warning(tmp_path):
    colsnap.write(tmp_path / "d", ({"x": np.full(3, i), "t": np.arange(i // 4)} for i in range(12)))
    script = (  # torch warns once in a process, so this needs a new one
        "import colsnap, sys, torch; ds = colsnap.open(sys.argv[1]); "
        "colsnap.Dataset.__getitem__ = None; "
        "print([(b['x'].shape[0], b['t'].shape[1]) for b in torch.utils.data.DataLoader(ds, 4)])"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path / "d"]
    assert subprocess.check_output(command, text=True).strip() == "[(4, 0), (4, 1), (4, 2)]"


@pytest.mark.slow(unless="fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_workers_of_a_used_reader_give_each_row_once(ds, method):
    assert ds[5]["id"] == 5
    loader = DataLoader(ds, 8, shuffle=True, num_workers=4, multiprocessing_context=method)
    assert sorted(ids(loader)) == list(range(98))


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_loader_moves_through_epochs_with_a_true_length(ds, workers, method):
    loader = Loader(ds, 8, shuffle=True, num_workers=workers, multiprocessing_context=method)
    with closing(loader):
        assert len(loader) == 13 and ids(loader) == epoch(ds, 0) and loader.epoch == 1
        head, state = ids(islice(loader, 5)), loader.state_dict()
        assert head + ids(pickle.loads(pickle.dumps(loader))) == epoch(ds, 1)
        assert ids(islice(loader, 13)) == epoch(ds, 2) and loader.epoch == 3  # stops at `len`
        loader.load_state_dict(state)
        assert len(loader) == 13 and head + ids(loader) == epoch(ds, 1)
        assert ids(loader) == epoch(ds, 2)


@pytest.mark.parametrize("make", [Loader, Sampler])
def test_a_loop_that_is_cut_short_is_followed_by_the_next_epoch_from_its_beginning(ds, make):
    def first_two(made):
        steps = list(islice(made, 2))
        return ids(steps) if make is Loader else steps[0] + steps[1]

    shuffled, in_order = make(ds, 8, shuffle=True), make(ds, 8)
    iter(shuffled)  # draws nothing, and so is no loop
    for number in range(3):
        assert first_two(shuffled) == epoch(ds, number)[:16]
        assert first_two(in_order) == list(range(16))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("make", [Loader, Sampler])
def test_a_state_from_after_the_last_batch_gives_the_next_epoch_once(ds, make, drop_last):
    def restored():
        made = make(ds, 8, shuffle=True, drop_last=drop_last)
        made.load_state_dict(state)
        return made

    def run(made):
        return ids(made) if make is Loader else [i for step in made for i in step]

    first = make(ds, 8, shuffle=True, drop_last=drop_last)
    for steps, _ in enumerate(first, 1):
        state = first.state_dict(steps)
    expected = epoch(ds, 1)[: 96 if drop_last else 98]
    assert run(restored()) == expected
    counted = restored()  # by a program that counts epochs itself, and saved in epoch 0
    counted.set_epoch(0)
    assert run(counted) == []
    with pytest.raises(colsnap.UsageError, match="restored in epoch 1"):
        counted.set_epoch(0)  # a count that stands still would never train again
    for _ in range(2):
        counted.set_epoch(1)
        assert run(counted) == expected


def test_4_ranks_restore_as_3_with_other_workers(ds):
    def ranks(world, **options):
        return [Loader(ds, shuffle=True, rank=r, world_size=world, **options) for r in range(world)]

    before, seen = ranks(4, batch_size=8, num_workers=1), []
    assert [len(loader) for loader in before] == [4] * 4
    for loader in before:
        seen += ids(islice(loader, 2))
        loader.close()
    (state,) = {json.dumps(loader.state_dict()) for loader in before}
    for loader in ranks(3, batch_size=5, num_workers=2):
        with closing(loader):
            loader.load_state_dict(json.loads(state))
            batches = list(loader)
            assert (len(loader), len(batches)) == (7, 3)
            seen += ids(batches)
    assert sorted(seen) == list(range(98))


def noise(_):
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def test_random_transforms_repeat_after_a_resume_and_leave_the_generators_alone(ds):
    loader = Loader(ds, 8, transform=noise)
    unbroken = [*loader, *loader]
    assert len(np.unique(unbroken)) == 2 * 13 * 3
    assert list(Loader(ds, 8, transform=noise, seed=1)) != unbroken[:13]
    for workers in (0, 2):
        before = pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state()))
        with closing(Loader(ds, 8, transform=noise, num_workers=workers)) as resumed:
            resumed.load_state_dict(ds.iterate(start=40).state_dict())
            assert [*resumed, *resumed] == unbroken[5:]
        assert before == pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state()))


def test_batches_from_workers_stay_as_they_are_while_shared_memory_is_reused(tmp_path):
    ds = colsnap.write(
        tmp_path / "d", (np.full(20_000 + i % 9 * 9999, i, "u1") for i in range(240))
    )
    with closing(Loader(ds, 4, transform=torch.cat, num_workers=2)) as loader:
        # Each new loop drops the work that was under way.
        kept = [batch for _ in range(6) for batch in islice(loader.skip(0), 10)]
    for batch, rows in zip(kept, ds.iterate(4), strict=True):
        assert np.array_equal(batch, np.concatenate(rows)) and not batch.is_shared()


def test_a_loader_takes_a_mix(ds):
    mix = colsnap.mix([ds.select(range(9)), ds.select(range(9, 98))], [1, 2])
    with closing(Loader(mix, 6, shuffle=True, num_workers=1)) as loader:
        assert ids(islice(loader, 40)) == ids(islice(mix.iterate(6, True), 40))
        with pytest.raises(TypeError, match="no length"):
            len(loader)


def test_a_workers_failure_is_colsnaps_own_error(tmp_path):
    ds = colsnap.write(tmp_path / "d", range(9))
    next((tmp_path / "d/shards").iterdir()).unlink()
    with closing(Loader(ds, 2, num_workers=1)) as loader, pytest.raises(colsnap.CorruptError):
        list(loader)
    assert loader.position == 0


def test_misuse_is_refused(ds):
    loader = Loader(ds, 8)
    old = iter(loader)
    next(old)
    next(iter(loader))
    for call, cause in (
        (lambda: next(old), "started again"),
        (lambda: Loader(ds, 8, rank=0), "both rank and world_size"),
        (lambda: Loader(ds, 8, epochs=2), "one epoch"),
        (lambda: Sampler(ds, 8, prefetch=2), "num_workers"),
        (lambda: Loader(ds, 8, prefetch=-1), "at least 0"),
        (lambda: Loader(ds, None, collate=list), "needs a batch_size"),
        (lambda: Loader([1, 2], 8), "found a list"),
        (lambda: iter(Loader(ds, 1, rank=3, world_size=4)), "uneven"),
    ):
        with pytest.raises(colsnap.UsageError, match=cause):
            call()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_sampler_gives_new_orders_to_workers_that_persist_or_not(ds, persistent):
    sampler = Sampler(ds, 8, shuffle=True)
    loader = DataLoader(ds, batch_sampler=sampler, num_workers=2, persistent_workers=persistent)
    assert len(loader) == 13 and ids(loader) == epoch(ds, 0) != ids(loader) == epoch(ds, 1)
    seen = ids(islice(loader, 3))
    resumed = Sampler(ds, shuffle=True)
    resumed.load_state_dict(sampler.state_dict(steps=3))
    assert seen + list(resumed) == epoch(ds, 2)


@pytest.mark.parametrize(("workers", "size"), [(0, 8), (2, 8), (2, 40)])
@pytest.mark.parametrize("batched", [False, True])
def test_a_stateful_loader_resumes_with_the_sampler(ds, workers, size, batched):
    def make():
        if batched:
            options = {"batch_sampler": Sampler(ds, size, shuffle=True)}
        else:
            options = {"sampler": Sampler(ds, shuffle=True), "batch_size": size}
        return stateful.StatefulDataLoader(ds, num_workers=workers, **options)

    loader = make()
    states = [loader.state_dict() for _ in loader]
    # Workers that draw a whole epoch for a loop that is then dropped use up that epoch's order.
    after = 2 if workers and size == 40 else 1
    for state, rest in (
        (states[40 // size - 1], epoch(ds, 0)[40:] + epoch(ds, 1)),
        (states[-1], epoch(ds, 1) + epoch(ds, 2)),
        (loader.state_dict(), epoch(ds, after) + epoch(ds, after + 1)),
    ):
        resumed = make()
        resumed.load_state_dict(pickle.loads(pickle.dumps(state)))
        assert ids(resumed) + ids(resumed) == rest


@pytest.mark.parametrize("size", [8, 40])  # more batches than the workers prefetch, and fewer
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_sampler_asks_how_many_batches_were_delivered(ds, size, workers, persistent):
    sampler = Sampler(ds, size, shuffle=True)
    loader = DataLoader(
        ds, batch_sampler=sampler, num_workers=workers, persistent_workers=persistent
    )
    for number in range(2):
        seen = []
        assert (persistent and number) or sampler.state_dict()["position"] == 98 * number
        for steps, batch in enumerate(loader, 1):
            seen += ids([batch])
            assert sampler.state_dict(steps)["position"] == 98 * number + len(seen)
            for use in (pickle.dumps, sampler.load_state_dict):
                with pytest.raises(colsnap.UsageError, match=r"state_dict\(steps\)"):
                    use(sampler.state_dict())
        assert seen == epoch(ds, number)
    with pytest.raises(TypeError, match="PassStepsToStateDict"):
        json.dumps([sampler.state_dict() for _ in loader])


def test_a_sampler_passes_over_a_restored_rest_that_has_no_batch(ds):
    loader = DataLoader(ds, batch_sampler=Sampler(ds, 8, drop_last=True, start=95), num_workers=1)
    assert [len(ids(loader)) for _ in range(2)] == [0, 96]


def test_a_sampler_of_single_indices_asks_for_the_batch_size_too(ds):
    sampler = Sampler(ds, shuffle=True)
    loader = DataLoader(ds, 8, sampler=sampler, num_workers=1)
    next(iter(loader))
    with pytest.raises(colsnap.UsageError, match="batch_size"):
        sampler.state_dict(1)
    assert sampler.state_dict(1, 8)["position"] == 8
    assert ids(loader) + ids(loader) == epoch(ds, 1) + epoch(ds, 2)


def test_collate_gets_each_step_as_numpy_elements(ds):
    for workers in (0, 1):
        with Loader(ds, 8, shuffle=True, collate=unchanged, num_workers=workers) as loader:
            found = [element for batch in loader for element in batch]
        assert exact(found) == exact(ds.__getitems__(epoch(ds, 0)))


def test_closing_a_loader_ends_its_workers_in_the_middle_of_a_loop(ds):
    loader = Loader(ds, 8, transform=worker_memory, num_workers=1)
    loop = iter(loader)
    process, _ = next(loop)
    loader.close()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


@pytest.mark.parametrize("make", [Loader, Sampler])
def test_set_epoch_never_discards_a_restored_position(ds, make):
    made = make(ds, 8)
    made.load_state_dict(ds.iterate(epoch=1, start=24).state_dict())
    with pytest.raises(colsnap.UsageError, match="restored in epoch 1"):
        made.set_epoch(0)
    for number, steps in ((1, 10), (2, 13)):
        loop = iter(made)  # trainers make the iterator first
        made.set_epoch(number)
        assert len(list(loop if make is Loader or number == 1 else made)) == steps


def test_a_loader_goes_on_with_new_workers_after_one_has_died(ds, tmp_path):
    def die_once(batch):
        if batch["id"][0] == 16 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(0)
        return batch

    seen = []
    with Loader(ds, 8, transform=die_once, num_workers=1, multiprocessing_context="fork") as loader:
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            seen.extend(loader)
        assert ids(seen) + ids(loader) == list(range(98))


def test_pin_memory_pins_every_tensor_if_there_is_cuda(ds, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 100)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    for cuda in (False, True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        batch = next(iter(Loader(ds, 2, pin_memory=True)))
        assert batch["id"][0] == batch["x"][0, 0] == 100 * cuda and batch["name"] == ["0", "1"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_private_memory_of_workers_stays_flat_over_ten_epochs(tmp_path):
    with colsnap.Writer(tmp_path / "d") as writer:
        writer.write_batch({"id": np.arange(1_000_000), "x": np.ones((1_000_000, 8), "f4")})
    ds = colsnap.open(tmp_path / "d")
    assert len(pickle.dumps(ds)) < 1000
    # In a fork, the test runner's own pages would turn private as either process wrote to them.
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    with closing(Loader(ds, 16384, shuffle=True, transform=worker_memory, **options)) as loader:
        first, *_, last = [dict(list(loader)) for _ in range(10)]
    assert len(first) == 2 and all(last[pid] - first[pid] < 4 << 20 for pid in first)


RANK = """
import datetime, json, sys, torch, torch.distributed as dist, colsnap
from colsnap.torch import Loader

path, meeting, rank = sys.argv[1:]
ds = colsnap.open(path).select(range(97))
early = Loader(ds, 8)
wait = datetime.timedelta(seconds=60)
dist.init_process_group("gloo", f"file://{meeting}", wait, world_size=2, rank=int(rank))
loader, seen, total = Loader(ds, 8, shuffle=True), [], 0
for batch in loader:
    count = torch.tensor(len(batch["id"]))
    dist.all_reduce(count)
    seen, total = seen + batch["id"].tolist(), total + count.item()
try:
    iter(early)
except colsnap.UsageError as error:
    print(json.dumps([seen, total, loader.state_dict(), str(error)]))
dist.destroy_process_group()
"""


def test_two_ranks_over_gloo_stay_in_step(path, tmp_path):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-c", RANK, path, tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, r], env=loopback, stdout=subprocess.PIPE) for r in "01"]
    first, second = (json.loads(rank.communicate(timeout=120)[0]) for rank in ranks)
    assert sorted(first[0] + second[0]) == list(range(97))
    assert first[1:] == second[1:] and first[1] == 97 and "init_process_group" in first[3]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_unbatched_tensors_from_a_plain_loader_may_be_edited(tmp_path, options):
    ds = colsnap.write(tmp_path, [{"x": np.arange(3), "y": np.arange(n)} for n in (1, 2)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for element in DataLoader(ds, batch_size=None, **options):
            element["x"] += 1
            element["y"] += 1
    assert element["x"].tolist() == [1, 2, 3] and ds[1]["x"].tolist() == [0, 1, 2]
    assert pickle.loads(pickle.dumps(ds))[0]["x"].flags.writeable


BUDGET = {"budget": 60, "by": "tokens", "shuffle": True}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    rows = ({"id": i, "tokens": np.ones(i % 19), "mel": np.ones((2, i % 5))} for i in range(200))
    return colsnap.write(tmp_path_factory.mktemp("torch") / "varied", rows)


def steps_of(batches):
    return [batch["id"].tolist() for batch in batches]


def collated(elements):
    return {"id": np.array([element["id"] for element in elements]), "noise": random.random()}


@pytest.mark.parametrize("options", [BUDGET, {"batch_size": 7, "weights": "id"}])
@pytest.mark.parametrize("workers", [0, 2])
def test_budgets_and_weights_give_the_iterators_steps_and_resume(varied, options, workers):
    options = options | {"rank": 1, "world_size": 3}
    with Loader(varied, pad=True, num_workers=workers, **options) as loader:
        for number in range(2):
            right, states = varied.iterate(pad=True, epoch=number, **options), []
            for batch in loader:
                expected = next(right)
                assert exact(as_numpy(batch)) == exact(expected)
                for name in ("tokens", "mel"):
                    assert torch.equal(batch[name].mask, torch.from_numpy(expected[name].mask))
                states.append(loader.state_dict())
                assert states[-1] == right.state_dict()
            assert len(states) == len(loader) and next(right, None) is None
        whole = steps_of(varied.iterate(epoch=1, **options))
        for taken in (1, len(whole) - 1):
            loader.load_state_dict(states[taken - 1])
            assert steps_of(loader) == whole[taken:]
    sampler = Sampler(varied, epoch=1, **options)
    assert list(sampler) == whole and sampler.state_dict(3) == states[2]


def test_a_collator_gets_budget_batches_and_a_seed_for_each(varied):
    options = BUDGET | {"pad_multiple": 8}
    whole = list(Loader(varied, collate=collated, **options))
    assert steps_of(whole) == steps_of(varied.iterate(pad=True, **options))
    assert len({batch["noise"] for batch in whole}) == len(whole)
    with Loader(varied, collate=collated, num_workers=1, **options).skip_steps(5) as loader:
        assert exact(list(loader)) == exact(whole[5:])
