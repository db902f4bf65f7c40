"""`to_tf`, against the real TensorFlow."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
from samples import Box, exact, rows

import colsnap

tf = pytest.importorskip("tensorflow")
from colsnap.tf import from_iterator  # noqa: E402

KINDS = "scalar fixed bfloat16 hollow tokens boxes bytes text strings texts ragged sparse none"


def plain(value):
    """A value of either library as nested lists, with text as bytes and floats as their repr."""
    if isinstance(value, colsnap.Sparse | tf.SparseTensor):
        return [plain(value.indices), plain(value.values)]
    if isinstance(value, tf.Tensor):
        return plain(value.numpy())
    if isinstance(value, tf.RaggedTensor):
        return plain(value.to_list())
    if isinstance(value, np.ndarray | np.generic | colsnap.Ragged):
        return plain(value.tolist())
    if isinstance(value, list):
        return list(map(plain, value))
    return value.encode() if isinstance(value, str) else repr(value) if value != value else value


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    columns = {kind: rows(kind, 14) for kind in KINDS.split()}
    columns["image"] = [np.arange(i % 3 * (i % 4)).reshape(i % 3, i % 4) for i in range(14)]
    with colsnap.Writer(path := tmp_path_factory.mktemp("tf") / "d") as writer:
        writer.write_batch(columns)
    return colsnap.open(path)


@pytest.mark.parametrize("size", [None, 3])
def test_values_arrive_as_the_iterator_gives_them(kinds, size):
    dataset, expected = kinds.to_tf(size, shuffle=True), list(kinds.iterate(size, True))
    assert dataset.cardinality() == len(expected)
    for found, wanted in zip(dataset, expected, strict=True):
        assert found.pop("none") is None
        if size:
            sparse = wanted["sparse"]
            assert found["sparse"].dense_shape[2] == max(row.shape[1] for row in sparse)
            indices = [[number, *row.indices[0]] for number, row in enumerate(sparse)]
            wanted["sparse"] = colsnap.Sparse(
                indices, [row.values[0] for row in sparse], [3, 2, 99]
            )
        for name, value in found.items():
            assert dataset.element_spec[name].is_compatible_with(value)
            assert plain(value) == plain(wanted[name]), name


def test_the_element_spec_follows_from_the_spec(kinds):
    single, batched = kinds.to_tf().element_spec, kinds.to_tf(4).element_spec
    assert single["tokens"] == tf.TensorSpec([None], tf.int32)
    assert single["text"] == tf.TensorSpec([], tf.string)
    assert single["sparse"] == tf.SparseTensorSpec([2, None], tf.int16)
    assert single["ragged"] == tf.RaggedTensorSpec([3, None, None, 2], tf.float32, 2)
    assert batched["bfloat16"] == tf.TensorSpec([None, 3], tf.bfloat16)
    assert batched["boxes"] == tf.RaggedTensorSpec([None, None, 4], tf.float64, 1)
    padded = kinds.to_tf(4, drop_last=True, pad=True)
    assert padded.element_spec["fixed"] == tf.TensorSpec([4, 2, 3], tf.float32)
    assert padded.element_spec["image"] == colsnap.Padded(
        tf.TensorSpec([4, None, None], tf.int64), tf.TensorSpec([4, 2], tf.int64)
    )
    found, wanted = next(iter(padded))["tokens"], next(kinds.iterate(4, pad=True))["tokens"]
    assert exact([part.numpy() for part in found]) == exact(list(wanted))


def test_nests_and_rare_dtypes(tmp_path):
    spec = (Box("qint8", "complex64"), {"any": colsnap.Column("int32", None)})
    elements = [(Box(i, 0.5), {"any": np.ones((2,) * i, "i4")}) for i in range(4)]
    found = list(colsnap.write(tmp_path / "d", elements, spec=spec).to_tf())
    assert [element[1]["any"].shape for element in found] == [(2,) * i for i in range(4)]
    box = found[3][0]
    assert (box.y.dtype.name, box.x.dtype.name) == ("qint8", "complex64")
    assert (box.y.numpy(), box.x.numpy()) == (3, 0.5)


@pytest.mark.parametrize(("kind", "optional"), [("time", 0), ("records", 0), ("scalar", 1)])
def test_what_tensorflow_lacks_is_refused(tmp_path, kind, optional):
    ds = colsnap.write(tmp_path / "d", ({"odd": row} for row in rows(kind, 9, optional=optional)))
    with pytest.raises(colsnap.SpecError, match=r"column 'odd': tf\.data has no type"):
        ds.to_tf()


def test_a_pipeline_resumes_from_a_count_of_steps_on_other_ranks(tmp_path):
    ds, options = colsnap.write(tmp_path / "d", range(50)), {"shuffle": True, "epochs": 3}
    seen = list(ds.to_tf(8, prefetch=2, **options).take(9).as_numpy_iterator())
    state = ds.iterate(8, **options).skip_steps(9).state_dict()
    ranks = [ds.to_tf(3, rank=rank, world_size=2, state=state, **options) for rank in range(2)]
    assert [rank.cardinality() for rank in ranks] == [15, 15]
    seen += [batch for step in zip(*ranks, strict=True) for batch in step]
    assert np.concatenate(seen).tolist() == list(ds.iterate(**options))


def test_a_mix_goes_on_after_the_steps_that_were_trained_on(tmp_path):
    ds = colsnap.write(tmp_path / "ds", ({"id": i} for i in range(200)))
    halves = [ds.select(range(100)), ds.select(range(100, 200))]
    first = colsnap.mix(halves, [1, 1]).iterate(4, True)
    seen = [batch["id"] for batch in from_iterator(first).take(5).as_numpy_iterator()]
    second = colsnap.mix(halves, [1, 3], after=first.skip_steps(5), source="half")
    resumed = colsnap.mix(halves, [1, 3], source="half").iterate(4, True)
    resumed.load_state_dict(second.iterate(4, True).state_dict())
    found = from_iterator(resumed).take(20).as_numpy_iterator()
    for batch, expected in zip(found, second.iterate(4, True), strict=False):
        np.testing.assert_equal(batch, expected)
        seen.append(batch["id"])
    assert len(np.unique(seen)) == 100


def test_a_mix_is_infinite(tmp_path):
    ds = colsnap.write(tmp_path / "d", range(5))
    steps = colsnap.mix([ds, ds.select([0])], [2, 1]).iterate(4, True)
    dataset = from_iterator(steps)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert plain(list(dataset.take(9))) == plain(list(islice(steps, 9)))


def test_heavy_padding_does_not_multiply_a_large_read(tmp_path):
    with colsnap.Writer(tmp_path / "a") as writer:
        writer.write_batch([np.ones(1, np.int8), np.ones(2, np.int8)] * 40_000)
    batches = colsnap.open(tmp_path / "a").to_tf(128, pad=True, pad_multiple=1024)
    tracemalloc.start()
    try:
        assert sum(len(batch.values) for batch in batches) == 80_000
        assert tracemalloc.get_traced_memory()[1] < 64 << 20  # all of it, padded, takes 78 MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pad", [None, True])
def test_budgets_and_weights_give_the_iterators_steps(tmp_path, pad):
    elements = ({"id": i, "text": str(i), "tokens": np.arange(i % 19)} for i in range(200))
    ds = colsnap.write(tmp_path / "d", elements)
    shared = {"shuffle": True, "epochs": 2, "rank": 1, "world_size": 3, "pad": pad}
    budget = {"budget": 60, "by": "tokens"}
    for options in (budget, budget | {"drop_last": True}, {"batch_size": 8, "weights": "id"}):
        steps = ds.iterate(**shared, **options).skip_steps(2)
        dataset, right = ds.to_tf(**shared, **options, state=steps.state_dict()), list(steps)
        assert dataset.cardinality() == len(right)
        for batch, expected in zip(dataset, right, strict=True):
            if pad:
                batch["tokens"], expected["tokens"] = batch["tokens"][0], expected["tokens"][0]
            assert all(plain(batch[name]) == plain(expected[name]) for name in expected)


def test_a_mask_is_made_inside_the_graph(tmp_path):
    elements = [
        {"a": np.ones(n), "b": np.ones((2, n)), "c": np.ones((4 - n, n))} for n in (1, 3, 2)
    ]
    ds = colsnap.write(tmp_path / "d", elements)

    def masks(batch):
        return [batch[name].mask for name in "abc"]

    (found,) = ds.to_tf(3, pad=True).map(masks)
    assert plain(list(found)) == plain(masks(next(ds.iterate(3, pad=True))))
