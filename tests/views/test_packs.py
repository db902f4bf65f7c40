"""Packs, against their documents."""

import gc
import multiprocessing
import pickle
import re
import shutil
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from histories import RELEASED
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_holds, exact

import colsnap
from colsnap.dataset import source_of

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


def test_narrow_dtypes_masks_frames_and_nones_are_packed_too(tmp_path):
    lengths = [3, None, 5000, 0, 2, 9]
    elements = [
        {
            "mask": None if n is None else np.arange(n) % 3 == 0,
            "mel": np.arange(2 * (n or 0), dtype="f4").reshape(-1, 2),
        }
        for n in lengths
    ]
    ds = colsnap.write(tmp_path, elements)
    assert list(ds.pack(8).spec) == ["mask", "position_ids", "segment_ids"]
    packs = ds.pack(8, ["mask", "mel"], pad={"mask": 0, "mel": -0.5})
    assert packs.spec["mel"] == colsnap.Column("float32", (8, 2))
    for name, pad in (("mask", False), ("mel", -0.5)):
        assert_packs(packs, [e[name] for e in elements if len(e["mel"])], 8, name=name, pad=pad)


@pytest.mark.parametrize(
    ("nested", "keys"),
    [
        (lambda row: row, ["tokens"]),
        (lambda row: (1, row), ["0"]),
        (lambda row: {"text": {"title": "x", "ids": row}}, ["text"]),
    ],
)
def test_elements_of_any_nesting_give_dicts(tmp_path, nested, keys):
    packs = colsnap.write(tmp_path, [nested(np.arange(1, n)) for n in (3, 4)]).pack(6)
    assert list(packs[0]) == [*keys, "position_ids", "segment_ids"]
    assert packs.to_arrow().num_rows == 1
    assert source_of(packs).read(range(1))[0].tolist() == [[1, 2, 1, 2, 3, 0]]


def test_no_documents_give_no_packs(corpora, tmp_path):
    for ds in (corpora[0][0].select([]), written(tmp_path, [0, 0, 9])[0]):
        packs = ds.pack(4, "ids", overlong="drop")
        assert len(packs) == 0 and packs[:]["position_ids"].shape == (0, 4)


def test_mistakes_are_refused_by_name(corpora, tmp_path):
    ds = corpora[1][0]
    rows = [{"ids": np.arange(n, dtype="u2"), "labels": np.arange(min(n, 2))} for n in range(5)]
    odd = colsnap.write(tmp_path / "odd", rows)
    own = colsnap.write(tmp_path / "own", [{"position_ids": np.arange(n)} for n in range(3)])
    for make, cause in (
        (lambda: ds.pack(8), r"dict with a number for each .*\['ids', 'labels'\]"),
        (lambda: ds.pack(8, pad={"ids": 0}), "none for 'labels'"),
        (lambda: ds.pack(8, "ids", pad={"idz": 0}), "no column 'idz'"),
        (lambda: ds.pack(8, "ids", pad=0.5), "cannot pad column 'ids'"),
        (lambda: ds.pack(8, "ids", pad=None), "cannot pad column 'ids'"),
        (lambda: ds.pack(8, "ids", pad=[1, 2]), "cannot pad column 'ids'"),
        (lambda: odd.pack(8, "ids", pad=-100), "cannot pad column 'ids' of uint16"),
        (
            lambda: odd.pack(8, pad=PADS),
            "element 3 has a length of 3 in 'ids' and of 2 in 'labels'",
        ),
        (lambda: ds.pack(300, "ids", overlong="error"), "element 20 has a length of 9000"),
        (lambda: ds.pack(8, "ids", overlong="cut"), "overlong must be"),
        (lambda: ds.pack(8, "number"), "'number' is int64"),
        (lambda: ds.pack(8, []), "columns= is empty"),
        (lambda: ds.pack(0, "ids"), "length must be"),
        (lambda: ds.pack(2**40, "ids"), "length must be at most"),
        (lambda: ds.pack(8, "ids", seed=-1), "seed must be"),
        (lambda: corpora[2][0].pack(8), "name those to pack"),
        (lambda: own.pack(8), "adds its own 'position_ids'"),
    ):
        with pytest.raises(colsnap.UsageError, match=cause):
            make()


def test_the_plan_ignores_shards_compression_and_other_columns(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 90, 4000)
    ds, elements = written(tmp_path / "a", lengths)
    alone = [{"ids": element["ids"]} for element in elements]
    other = colsnap.write(tmp_path / "b", alone, shard_size=30_000, compression="zstd")
    assert exact(ds.pack(64, "ids")[:]) == exact(other.pack(64)[:])
    assert repr(ds.pack(64, "ids")) == repr(colsnap.open(tmp_path / "a", ["ids"]).pack(64))

    def neighbours(seed):
        return {row.tobytes() for row in other.pack(128, seed=seed)[:]["ids"]}

    assert len(neighbours(0) & neighbours(1)) < len(neighbours(0)) // 10


def test_a_state_resumes_on_other_ranks_and_fits_no_other_packs(corpora):
    ds = corpora[0][0]
    packs = ds.pack(32, "ids")
    steps = packs.iterate(6, shuffle=True, drop_last=True)
    next(steps)
    state, rest = steps.state_dict(), [batch["ids"].tolist() for batch in steps]
    ranks = [
        ds.pack(32, "ids").iterate(2, True, rank=n, world_size=3, drop_last=True) for n in range(3)
    ]
    for rank in ranks:
        rank.load_state_dict(state)
    resumed = [np.concatenate([one["ids"] for one in step]) for step in zip(*ranks, strict=True)]
    assert [sorted(step.tolist()) for step in resumed] == list(map(sorted, rest))
    for other in (ds.pack(33, "ids"), ds.pack(32, "ids", seed=1), ds.pack(32, "labels")):
        with pytest.raises(colsnap.UsageError, match="other data"):
            other.iterate(6, shuffle=True).load_state_dict(state)


def test_packs_nest_in_other_views(corpora):
    one, two = (corpora[n][0].pack(64, "ids", pad=7) for n in (0, 3))
    both = colsnap.concat([two.select([9, 2]), one])
    elements = [two[9], two[2], *one]
    assert_holds(both, elements)
    tape = np.concatenate([element["ids"] for element in elements])
    assert both.windows(["ids", "segment_ids"], 32)[:]["ids"].tobytes() == tape.tobytes()
    assert_packs(both.pack(130, "ids", pad=-1), [e["ids"] for e in elements], 130, pad=-1)
    assert both.read(1, "position_ids", slice(3, 9)).tolist() == [*two[2]["position_ids"][3:9]]
    mixed = next(colsnap.mix([one, two], [3, 1]).iterate(40, shuffle="blocks"))
    assert (mixed["ids"][:, 0] < 200 * 100_000).sum() == 30


def test_packs_are_written_exported_and_narrowed(corpora, tmp_path):
    packs = corpora[3][0].pack(256, pad=PADS)
    assert_holds(colsnap.write(tmp_path / "copy", packs), list(packs))
    colsnap.export(packs, tmp_path / "parquet", format="parquet")
    assert_holds(colsnap.convert(tmp_path / "parquet", tmp_path / "back"), list(packs))
    for names in (["labels"], ["segment_ids"], ["ids", "position_ids"]):
        assert packs.to_arrow(names).to_pydict() == {n: packs[:][n].tolist() for n in names}
        narrow = pickle.loads(pickle.dumps(source_of(packs).only(names)))
        assert list(narrow.columns) == names and narrow.fingerprint == source_of(packs).fingerprint
    packs.verify()


def test_a_piece_of_a_huge_document_costs_no_more_than_itself(tmp_path):
    written(tmp_path, [5, 3_000_000, 7], compression="zstd")
    packs = colsnap.open(tmp_path).pack(1024, "ids")
    packs[0]
    tracemalloc.start()
    batch = packs[[2000, 17]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["ids"][:, 0].tolist() == [200_000 + 1024 * n for n in (2000, 17)]
    assert peak < 1_000_000


def plan_of(packs):
    return source_of(packs)._plan.arrays


def report(packs, results):
    with open("/proc/self/maps") as maps:
        files = {line.split()[5] for line in maps if "memfd:colsnap" in line}
    results.put((files, packs[-1]["tokens"].tolist()))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a spawned worker plans again")
def test_a_small_pickle_shares_the_plan_and_outlives_it(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 9, 30_000)
    packs = colsnap.write(tmp_path, [np.arange(n, dtype="u1") for n in lengths]).pack(16)
    pickled, expected = pickle.dumps(packs), packs[-1]["tokens"].tolist()
    assert len(pickled) < 2000
    spawn = multiprocessing.get_context("spawn")
    worker = spawn.Process(target=report, args=(packs, results := spawn.SimpleQueue()))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert results.get() == ({f"/memfd:{source_of(packs)._plan._handle.name}"}, expected)
    assert not any(array.flags.owndata for array in plan_of(packs))
    del packs
    gc.collect()
    again = pickle.loads(pickled)
    assert again[-1]["tokens"].tolist() == expected and plan_of(again)[0].flags.owndata


@pytest.mark.parametrize(
    ("shuffle", "compression"), [("blocks", None), ("blocks", "zstd"), (True, "zstd")]
)
def test_views_of_a_bucket_are_read_in_few_requests(bucket, tmp_path, shuffle, compression):
    lengths = [*np.random.default_rng(0).integers(1, 200, 3000), 50_000]
    local, _ = written(tmp_path / "local", lengths)
    options = {"storage_options": bucket.options}
    colsnap.write(bucket.url, local, shard_size=1 << 20, compression=compression, **options)
    views = [
        lambda ds: ds.pack(256, pad=PADS),
        lambda ds: ds.windows(["ids", "labels"], 64, cross=False),
        lambda ds: ds.clips(1, by="number"),
    ]
    for view in views:
        shutil.rmtree(bucket.downloads, ignore_errors=True)
        bucket.requests.clear()
        found, expected = (view(ds) for ds in (colsnap.open(bucket.url, **options), local))
        assert exact([*found.iterate(64, shuffle)]) == exact([*expected.iterate(64, shuffle)])
        assert 0 < len(bucket.requests) < (40 if shuffle == "blocks" else 100)


def test_a_block_of_packs_fetches_little_but_its_own_rows(bucket):
    lengths = np.random.default_rng(0).integers(1, 200, 30_000)
    rows = [np.zeros(n, "i4") for n in (*lengths[:9999], 10**7, *lengths[9999:])]
    colsnap.write(bucket.url, rows, storage_options=bucket.options)
    packs = colsnap.open(bucket.url, storage_options=bucket.options).pack(256)
    bucket.requests.clear()
    block = np.arange(len(packs) - 9000, len(packs) - 6000)
    for need in ("later", "now"):
        source_of(packs).announce(block, need)
    for some in np.random.default_rng(0).permutation(block).reshape(30, -1):
        packs[some]
    spans = [re.search(r"bytes=(\d+)-(\d+)", line).groups() for line in bucket.requests]
    assert len(spans) < 20 and sum(int(b) - int(a) for a, b in spans) < 1.5 * 3000 * 256 * 4


def test_states_of_these_views_stay_valid():
    ds = colsnap.open(RELEASED / "format-1" / "none")
    views = [
        ds.pack(16, "plain/tokens", seed=3),
        ds.windows("plain/tokens", 2, cross=False),
        ds.windows("plain/tokens", 2).clips(1, by="plain/tokens"),
    ]
    assert [view.iterate().state_dict()["data"] for view in views] == [
        "839cf20d3bbdc66f547fb8de271a2473",
        "339515a9dc2bb9d5130078110fa3a816",
        "8d6a2a095b26f602fde839f13785b152",
    ]


def test_the_packed_loss_is_the_unpacked_one(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.5, **sizes
    )
    model, rng = transformers.LlamaForCausalLM(config).eval(), np.random.default_rng(0)
    documents = [rng.integers(0, 50, length) for length in rng.integers(2, 25, 20)]
    packs = colsnap.write(tmp_path, [{"input_ids": one} for one in documents]).pack(32)

    def loss(ids, labels, **inputs):
        """The sum over all targets."""
        with torch.no_grad():
            found = model(ids, labels=labels, use_cache=False, num_items_in_batch=1, **inputs)
        return found.loss.item()

    unpacked = sum(loss(*[torch.from_numpy(one)[None]] * 2) for one in documents)
    batch = {name: torch.from_numpy(array) for name, array in packs[:].items()}
    ids, positions = batch["input_ids"], batch["position_ids"]
    labels = ids.masked_fill(positions == 0, -100)
    assert loss(ids, labels, position_ids=positions) == pytest.approx(unpacked, rel=1e-5)
    same = batch["segment_ids"][:, :, None] == batch["segment_ids"][:, None, :]
    masked = loss(ids, labels, position_ids=positions, attention_mask=same.tril()[:, None])
    assert masked == pytest.approx(unpacked, rel=1e-5)
    assert loss(ids, labels) != pytest.approx(unpacked, rel=1e-4)  # documents then see each other


def three_views(ds):
    stepped = ds.pack(8, "ids")
    return [
        ds.pack(64, pad=PADS),
        ds.windows("ids", 9, cross=False),
        stepped.clips(2, by="segment_ids"),
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_packs_windows_and_clips(corpora, workers):
    pytest.importorskip("torch")
    from colsnap.torch import Loader

    for view in three_views(corpora[0][0]):
        first = Loader(view, 4, shuffle=True, num_workers=workers)
        found = [next(iter(first))]
        second = Loader(view, 4, shuffle=True, num_workers=2 - workers)
        second.load_state_dict(first.state_dict())
        found = [{name: one.numpy() for name, one in batch.items()} for batch in (*found, *second)]
        assert len(found) > 2 and exact(found) == exact([*view.iterate(4, shuffle=True)])


def test_tf_data_reads_packs_windows_and_clips(corpora):
    pytest.importorskip("tensorflow")
    for view in three_views(corpora[0][0]):
        found = view.to_tf(4, shuffle=True).as_numpy_iterator()
        for batch, expected in zip(found, view.iterate(4, shuffle=True), strict=True):
            np.testing.assert_equal(batch, expected)
