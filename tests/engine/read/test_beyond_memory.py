"""What the disk is asked for when data outgrows a real cgroup's memory."""

import signal
from functools import partial
from itertools import islice

import numpy as np
import pytest

import colsnap
from bench import system

CAP = 64 << 20
SMALL, LARGE = 2_400_000, 28_000  # elements; each dataset is five times the cap


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("beyond")
    for name, count, width in (("small", SMALL, 32), ("large", LARGE, 3072)):
        with colsnap.Writer(root / name, shard_size=32 << 20) as writer:
            for ids in np.array_split(np.arange(count, dtype=np.int32), 20):
                writer.write_batch({"id": ids, "x": ids[:, None].repeat(width, 1)})
    return root


def written(path, count, others, **options):
    """Ids, and for each batch of them the columns that `others` gives."""
    with colsnap.Writer(path, shard_size=32 << 20, **options) as writer:
        for ids in np.array_split(np.arange(count, dtype=np.int32), 20):
            writer.write_batch({"id": ids, "x": ids[:, None], **others(len(ids))})
    return path


def _measure(group, path, way, steps, mmap):
    system.join(group)
    ds = colsnap.open(path, mmap=mmap)
    signal.alarm(100)  # a collapse would take many minutes
    batches = way(ds)
    for _ in islice(batches, steps):
        pass
    before, rows = system.bytes_read(), 0
    for batch in islice(batches, steps):
        assert (np.asarray(batch["x"])[..., -1] == np.asarray(batch["id"])).all()
        rows += np.size(batch["id"])
    return (system.bytes_read() - before) / rows


def capped(path, way, steps, mmap=True):
    """The bytes from the disk for each row after a warm-up."""
    try:
        system.evict(path)
        with system.memory_cap(CAP) as group:
            return system.in_child(_measure, group, path, way, steps, mmap)
    except system.Unavailable as reason:
        pytest.skip(str(reason))


def shuffled(ds):
    return ds.iterate(256, shuffle=True, epochs=None)


def refused(ds):
    from colsnap.engine.storage import aio

    aio._NUMBERS = None
    return shuffled(ds)


def blocks(ds):
    return ds.iterate(256, shuffle="blocks", epochs=None)


def in_order(ds):
    return ds.iterate(256, epochs=None)


def in_order_with_gaps(ds):
    return in_order(ds.select(np.random.default_rng(0).random(len(ds)) < 0.9))


def a_fiftieth(ds):
    return a_share(ds, 50)


def a_fiftieth_after_all(ds):
    for _ in islice(shuffled(ds), 60):
        pass
    return a_fiftieth(ds)


def singly_after_a_pass(ds):
    for _ in ds.iterate(256):
        pass
    return singly(ds)


def singly(ds):
    return map(ds.__getitem__, np.random.default_rng(0).integers(0, len(ds), 10_000).tolist())


@pytest.mark.slow(unless="True")
@pytest.mark.parametrize("way", [shuffled, refused, blocks])  # whose window does not fit
@pytest.mark.parametrize("mmap", [True, False])
def test_a_small_row_costs_about_one_block(folder, way, mmap):
    assert 100 < capped(folder / "small", way, 100, mmap) < 24_000


@pytest.mark.parametrize("way", [shuffled, blocks, in_order, in_order_with_gaps])
@pytest.mark.parametrize("mmap", [True, False])
def test_a_large_row_costs_little_more_than_itself(folder, way, mmap):
    most = 1.8 if way is in_order_with_gaps else 1.5  # the gaps are read too
    assert 0.5 < capped(folder / "large", way, 50, mmap) / 12_292 < most


def test_single_elements_stay_exact_once_their_pages_are_gone(folder):
    assert 0.5 < capped(folder / "large", singly_after_a_pass, 2000) / 12_292 < 2.5


@pytest.mark.parametrize("way", [a_fiftieth, a_fiftieth_after_all])
def test_a_view_that_fits_comes_to_stay_in_the_cache(folder, way):
    assert capped(folder / "large", way, 200) < 1000


def a_share(ds, step):
    return shuffled(ds.select(np.arange(0, len(ds), step)))


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 7, 10, 14, 20])
def test_data_of_about_the_size_of_memory_never_costs_more_than_itself(folder, step):
    assert capped(folder / "large", partial(a_share, step=step), 80) / 12_292 < 1.6


def test_a_row_of_many_columns_costs_about_a_block_of_each(tmp_path):
    path = written(
        tmp_path, 100_000, lambda n: {f"c{j}": np.ones((n, 64), np.uint8) for j in range(40)}
    )
    assert 100 < capped(path, shuffled, 3) < 40 * 16_000


def test_an_arrow_row_costs_about_one_page(tmp_path):
    path = written(tmp_path, 100_000, lambda n: {"turns": [[{"text": "a" * 2500}]] * n})
    assert 5000 < capped(path, shuffled, 3) < 32_000


def test_single_compressed_elements_are_read_exactly(tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 64, (1000, 16_000), np.uint8))
    columns = {name: [name * 40] * 1000 for name in "abcd"} | {"noise": noise}
    path = written(tmp_path, 20_000, lambda n: columns, compression="zstd:1")
    assert 0.5 < capped(path, singly, 1000) / 12_000 < 2.5


def one_at_a_time(ds):
    return ds.iterate(1, shuffle=True, epochs=None)


def test_a_read_of_one_huge_row_is_made_once(tmp_path):
    path = written(tmp_path, 200, lambda n: {"clip": np.ones((n, 3 << 19), np.uint8)})
    assert 0.5 < capped(path, one_at_a_time, 60) / (3 << 19) < 1.3
