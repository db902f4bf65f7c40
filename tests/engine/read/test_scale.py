"""Datasets that are cold, or past the limits of 32 bits, of descriptors and of mappings."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

import colsnap
from bench import system
from colsnap.dataset import source_of
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.lists import Entries
from colsnap.engine.catalog.manifest import Group
from colsnap.engine.read import memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counters")

READ_A_BILLION = """
import resource, sys, numpy as np, colsnap
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
ds = colsnap.open(sys.argv[1])
assert len(ds) == 10**9
expected = lambda i: (i // 10_000 % 10 * 20 + i % 10_000 % 13).astype("u1")
picks = np.random.default_rng(0).permutation(100_000) * 10_000 + 9_999
for batch in picks.reshape(-1, 1000):
    assert np.array_equal(ds[batch]["x"], expected(batch))
assert ds[-1]["x"] == expected(np.int64(10**9 - 1))
total = sum(int(batch["x"].to_numpy().sum()) for batch in ds.to_arrow_reader())
assert total == int(expected(np.arange(100_000)).sum()) * 10_000
print(next(line for line in open("/proc/self/status") if "RssAnon" in line).split()[1])
"""


@pytest.mark.slow
@linux
def test_a_billion_elements_in_100_000_shards(tmp_path):
    # Ten real shards, each under 10,000 names: syncing 100,000 files would take minutes.
    with colsnap.Writer(tmp_path, shard_size=10_000) as writer:
        for shard in range(10):
            writer.write_batch({"x": (shard * 20 + np.arange(10_000) % 13).astype("u1")})
    (group,) = writer.manifest.groups
    shards = {field: values * 10_000 for field, values in group.shards.items()}
    names = [f"{'f' * 20}-{number}" for number in range(100_000)]
    for old, new in zip(shards["name"], names, strict=True):
        os.link(f"{tmp_path}/shards/{old}.shard", f"{tmp_path}/shards/{new}.shard")
    many = Group({"x": 10**9}, {"x": 10**9}, Entries({**shards, "name": names}))
    versions.commit(writer.root, "append", lambda base: base.regrouped([many]), names[:1])
    private_kb = int(subprocess.check_output([sys.executable, "-c", READ_A_BILLION, tmp_path]))
    assert private_kb < 400_000 + 32_000  # for the shards, and the buffer kept for unmapped reads


@pytest.mark.slow
def test_a_column_past_4_gib_with_an_element_past_2_gib(tmp_path):
    def row(number, size):
        made = np.zeros(size, "u1")
        made[[0, -1]] = number, number + 100
        return made

    sizes = [(2 << 30) - 5, 10, (2 << 30) + 3, 7, 9]
    spec = colsnap.Column("uint8", (None,))
    with colsnap.Writer(tmp_path, shard_size=8 << 30, spec=spec) as writer:
        for number, size in enumerate(sizes):
            writer.write(row(number, size))
    expected = [(size, number, number + 100) for number, size in enumerate(sizes)]
    try:
        for mmap, picks in [(True, [0, 1, 2, 3, 4]), (False, [1, 3, 4])]:
            ds = colsnap.open(tmp_path, mmap=mmap)
            for rows in (ds[picks], [ds[i] for i in picks]):
                assert [(len(r), r[0], r[-1]) for r in rows] == [expected[i] for i in picks]
        lists = colsnap.open(tmp_path).to_arrow().column(0)
        assert [len(lists[i]) for i in range(5)] == sizes and lists[4][0].as_py() == 4
    finally:
        for file in (tmp_path / "shards").iterdir():
            file.unlink()


@linux
@pytest.mark.parametrize("variable", [False, True])
def test_a_cold_batch_is_announced_and_reads_little_in_every_epoch(tmp_path, variable):
    size = 40_000
    colsnap.write(tmp_path, (np.full(size + i * variable, i % 200, "u1") for i in range(1000)))
    ds, batches = colsnap.open(tmp_path), np.random.default_rng(0).permutation(1000).reshape(-1, 50)
    mapping = source_of(ds).tables[0].shards.shard(0).data

    def evict():
        memory.advise(memory.address_of(mapping), len(mapping), 4)
        system.evict(tmp_path)

    def cost(batch):
        before = resource.getrusage(resource.RUSAGE_SELF)
        assert [row.max() for row in ds[batch]] == list(batch % 200)
        after = resource.getrusage(resource.RUSAGE_SELF)
        return (after.ru_inblock - before.ru_inblock) * 512, after.ru_majflt - before.ru_majflt

    for _ in range(2):
        evict()
        if not cost(batches[0])[0]:  # this one may have to find out that it is cold
            pytest.skip("the temporary folder is not on a disk")
        cost(batches[1])
        evict()
        read, faults = cost(batches[2])
        assert 50 * size <= read < 1.6 * 50 * size and faults < 5
        for _ in range(3):  # until every block is checked, and announcing has stopped
            for batch in batches:
                cost(batch)
