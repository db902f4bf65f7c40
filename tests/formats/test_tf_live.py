"""Real TensorFlow is the judge: it writes what is converted, and reads what is exported."""

import shutil
from collections import namedtuple

import numpy as np
import pytest
from tf_support import assert_same, data_files, exact, leaves, payloads, tensorflow, tfrecords

import colsnap
from colsnap import Column, Ragged, Sparse
from colsnap.codecs.column import QUANTIZED, UNTYPED, numpy_dtype
from colsnap.codecs.forms.rows import decode
from colsnap.codecs.protobuf.wire import Spans, Strings
from colsnap.formats.tensorflow import tf_tensors
from colsnap.formats.tensorflow.tf_messages import CODES

tf = tensorflow()

Point = namedtuple("Point", ["y", "x"])
NUMBERS = [name for name in CODES if name not in ("bytes", "str", "variant")]
NARROW = [name for name in NUMBERS if name.startswith(("float8", "float4")) or name[-2:] in "t2 t4"]
COMPOSITE = [name for name in NUMBERS if name not in NARROW]
COMPRESSIONS = [None, "gzip", "snappy"]


def numbers(random, name, *shape):
    """Random bits, so that NaN, infinity and -0.0 occur."""
    dtype = numpy_dtype(name)
    limit = 2 if name == "bool" else 4 if name in NARROW else 256
    return random.integers(0, limit, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


def load(path, compression=None):
    return tf.data.Dataset.load(str(path), compression=compression and compression.upper())


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """Every dtype in every kind of column, and elements larger than the compression buffers."""
    random = np.random.default_rng(0)
    spec = {
        "id": Column("int64"),
        "dense": {name: Column(name, (2, 3)) for name in NUMBERS},
        "ragged": {name: Column(name, (2, None), kind="ragged") for name in COMPOSITE},
        "sparse": {name: Column(name, (4, None), kind="sparse") for name in COMPOSITE},
        "deep": Column("bytes", (None,) * 3, kind="ragged", ragged_rank=2, splits_dtype="int32"),
        "large": Column("uint8", (None,)),
        "point": Point(Column("float32", (None, None)), (Column("int16", None), None, ())),
        "text": (Column("str"), Column("bytes"), Column("str", (None,))),
    }

    def element(i):
        inner = Ragged([b"a\0", b"", b"c" * 200], np.int32([0, 1, 3]))
        return {
            "id": i,
            "dense": {name: numbers(random, name, 2, 3) for name in NUMBERS},
            "ragged": {name: Ragged(numbers(random, name, i), [0, 0, i]) for name in COMPOSITE},
            "sparse": {
                name: Sparse([[0, 0], [3, i]], numbers(random, name, 2), [4, i + 1])
                for name in COMPOSITE
            },
            "deep": Ragged(inner, np.int32([0, 0, 2])),
            "large": numbers(random, "uint8", 600_000 if i == 2 else i + 1),
            "point": Point(
                numbers(random, "float32", i + 1, 130), (np.ones((2,) * (i % 3), "i2"), None, ())
            ),
            "text": ("é" * i, b"\0" * (300_000 if i == 3 else i), np.array(["x"] * i, object)),
        }

    return colsnap.write(tmp_path_factory.mktemp("all") / "ds", map(element, range(5)), spec=spec)


@pytest.mark.parametrize("shards", [1, 2, 7])
@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("format", ["tf-v2", "tf-v1"])
def test_tensorflow_loads_every_export(everything, format, compression, shards, tmp_path):
    colsnap.export(everything, tmp_path / "out", format, compression=compression, shards=shards)
    assert len(data_files(tmp_path / "out")) == shards
    loaded = load(tmp_path / "out", compression)
    assert len(loaded) == len(everything)
    found = list(loaded)
    if shards > 1:  # the order then depends on the machine's cores
        found.sort(key=lambda element: int(element["id"]))
    assert_same(found, everything)
    assert_same(colsnap.convert(tmp_path / "out", tmp_path / "back"), everything)


def test_what_tensorflow_saves_of_every_dtype_is_converted(everything, tmp_path):
    colsnap.export(everything, tmp_path / "out", "tf-v2")
    load(tmp_path / "out").save(str(tmp_path / "saved"), compression="ZLIB")
    ds = colsnap.convert(tmp_path / "saved", tmp_path / "ds")
    assert_same(ds, everything)
    for kind in ("dense", "ragged", "sparse"):
        assert ds.spec[kind] == everything.spec[kind]
    assert {ds.spec["dense"][name].dtype for name in QUANTIZED} == set(QUANTIZED)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("format", ["tf-v2", "tf-v1"])
def test_an_empty_export_loads(format, compression, tmp_path):
    ds = colsnap.write(tmp_path / "ds", [], spec={"x": Column("int32", (2,))})
    colsnap.export(ds, tmp_path / "out", format, compression=compression, shards=2)
    loaded = load(tmp_path / "out", compression)
    assert (list(loaded), loaded.element_spec) == ([], {"x": tf.TensorSpec([2], tf.int32)})
    assert colsnap.convert(tmp_path / "out", tmp_path / "back").spec == ds.spec


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("format", ["tf-v2", "tf-v1"])
def test_arrays_with_no_items_are_refused_only_where_they_crash(format, compression, tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"tokens": np.arange(n)} for n in (2, 0, 1)])
    if (format, compression) == ("tf-v1", "snappy"):
        with pytest.raises(colsnap.SpecError, match=r"column 'tokens'.*crashes TensorFlow"):
            colsnap.export(ds, tmp_path / "out", format, compression=compression)
        assert [path.name for path in tmp_path.iterdir()] == ["ds"]
    else:
        colsnap.export(ds, tmp_path / "out", format, compression=compression)
        assert_same(load(tmp_path / "out", compression), ds)


def pipeline(count):
    def element(i):
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(i % 4), [0, i % 4])
        return {
            "name": tf.strings.as_string(i),
            "tokens": tf.range(i % 5 + 1),
            "ragged": ragged,
            "sparse": tf.SparseTensor([[i]], [0.5], [i + 1]),
            "level": tf.bitcast(tf.cast(i, tf.int8), tf.qint8),
        }

    return tf.data.Dataset.range(count).map(element)


@pytest.mark.parametrize("compression", [None, "GZIP", "SNAPPY"])
@pytest.mark.parametrize("op", ["snapshot", "legacy"])
def test_snapshots_without_a_stored_spec(op, compression, tmp_path):
    from tensorflow.python.data.experimental.ops.snapshot import legacy_snapshot

    source, path = pipeline(40), str(tmp_path / "snapshot")
    if op == "snapshot":
        expected = list(source.snapshot(path, compression=compression))
    else:
        expected = list(source.apply(legacy_snapshot(path, compression, shard_size_bytes=2000)))
    ds = colsnap.convert(path, tmp_path / "ds")
    assert_same(ds, map(leaves, expected))
    assert list(map(str, ds.spec)) == [
        "qint8",
        "bytes",
        "ragged int64[2, ?]",
        "sparse float32[?]",
        "int64[?]",
    ]
    named = colsnap.convert(path, tmp_path / "named", spec=source.element_spec)
    assert_same(named, expected)


def test_a_leading_component_that_strays_late_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("colsnap.formats.tensorflow.framing.BATCH_BYTES", 4096)
    ids = np.append(np.arange(2999), 7)
    source = tf.data.Dataset.from_tensor_slices((ids, ids * 2))
    source.snapshot(str(tmp_path / "s"), shard_func=lambda *_: np.int64(0)).batch(3000).reduce(
        0, lambda count, _: count
    )
    ds = colsnap.convert(tmp_path / "s", tmp_path / "ds")
    assert (exact(ds[:]), ds.version) == (exact((ids, ids * 2)), 1)


@pytest.mark.parametrize("count", [2, 500])
def test_evenly_spaced_ids_in_one_shard_are_no_sign_of_a_loss(count, tmp_path):
    starts = np.arange(count) * 128
    source = tf.data.Dataset.from_tensor_slices((starts, starts + 1))
    list(source.snapshot(str(tmp_path / "s"), shard_func=lambda *_: np.int64(0)))
    ds = colsnap.convert(tmp_path / "s", tmp_path / "ds")
    assert exact(ds[:]) == exact((starts, starts + 1))


@pytest.mark.parametrize("lost", [0, 1, 2, "the end of 1"])
@pytest.mark.parametrize("spec", [None, "float32"])
def test_a_lost_shard_shows_in_the_positions(lost, spec, tmp_path, monkeypatch):
    monkeypatch.setattr("multiprocessing.cpu_count", lambda: 3)
    monkeypatch.setattr("colsnap.formats.tensorflow.framing.BATCH_BYTES", 1)
    source = tf.data.Dataset.from_tensor_slices(np.zeros(300, "f4"))
    list(source.snapshot(str(tmp_path / "s"), compression=None))
    assert len(colsnap.convert(tmp_path / "s", tmp_path / "whole", spec=spec)) == 300
    files = data_files(tmp_path / "s")
    if lost == "the end of 1":
        files[1].write_bytes(tfrecords(payloads(files[1].read_bytes())[:-2]))
    else:
        shutil.rmtree(files[lost].parent)
    with pytest.raises(colsnap.CorruptError, match=f"0{str(lost)[-1]}.shard is missing or cut"):
        colsnap.convert(tmp_path / "s", tmp_path / "ds", spec=spec)
    assert len(colsnap.convert(tmp_path / "s", tmp_path / "ds", spec=("int64", "float32"))) < 300


def test_a_rank_that_varies_needs_no_spec(tmp_path, monkeypatch):
    monkeypatch.setattr("colsnap.formats.tensorflow.framing.BATCH_BYTES", 1)
    source = tf.data.Dataset.range(6).map(lambda i: tf.ones(tf.fill([i // 2], 2)))
    expected = [(row,) for row in source.snapshot(str(tmp_path / "s"))]
    ds = colsnap.convert(tmp_path / "s", tmp_path / "ds")
    assert ds.spec == (Column("float32", None),)
    assert_same(ds, expected)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64", "uint8", "bool"])
def test_rows_of_a_ragged_tensor_become_arrays(dtype, tmp_path):
    values = numbers(np.random.default_rng(1), dtype, 300)
    source = tf.data.Dataset.from_tensor_slices(
        tf.RaggedTensor.from_row_splits(values, [0, 0, 1, 200, 300])
    )
    source.save(str(tmp_path / "saved"))
    ds = colsnap.convert(tmp_path / "saved", tmp_path / "ds")
    assert ds.spec == Column(dtype, (None,))
    assert_same(ds, source)


def composites(count):
    def element(i):
        words = tf.strings.substr(tf.fill([i % 4], "é\0" * 100), 0, tf.cast(i * 9, tf.int32))
        inner = tf.RaggedTensor.from_row_lengths(tf.ones([i % 3, 2], tf.float16), [i % 3, 0])
        places = tf.stack([tf.range(i % 4), tf.range(i % 4) // 2], 1)
        return {
            "numbers": tf.RaggedTensor.from_row_lengths(-tf.range(i % 4), [0, i % 4]),
            "words": tf.RaggedTensor.from_row_lengths(words, tf.cast([i % 4], tf.int32)),
            "deep": tf.RaggedTensor.from_row_lengths(inner, [0, 2]),
            "weights": tf.SparseTensor(places, tf.fill([i % 4], 0.5), [4, i + 2]),
            "tags": tf.SparseTensor(places, words, [4, 2]),
        }

    return tf.data.Dataset.range(count).map(element)


@pytest.mark.parametrize("sizes", [(), (1,), (3,), (3, 2)])
def test_batches_of_ragged_and_sparse_tensors(sizes, tmp_path):
    source = composites(30)
    for size in sizes:
        source = source.batch(size)
    source.save(str(tmp_path / "saved"))
    ds = colsnap.convert(tmp_path / "saved", tmp_path / "ds")
    assert_same(ds, source)
    colsnap.export(ds, tmp_path / "out", "tf-v2")
    assert_same(load(tmp_path / "out"), source)
    expected = list(source.snapshot(str(tmp_path / "s")))
    assert_same(colsnap.convert(tmp_path / "s", tmp_path / "bare"), map(leaves, expected))


@pytest.mark.parametrize("splits", ["int32", "int64"])
def test_ragged_batches_of_arrays(splits, tmp_path):
    rows = tf.data.Dataset.range(7).map(lambda i: (tf.range(i), tf.fill([i % 3, 2], "a")))
    source = rows.ragged_batch(3, row_splits_dtype=tf.as_dtype(splits))
    source.save(str(tmp_path / "saved"))
    assert_same(colsnap.convert(tmp_path / "saved", tmp_path / "ds"), source)


def test_composite_tensors_are_decoded_together(tmp_path, monkeypatch):
    monkeypatch.setattr(tf_tensors, "_rewritten", None)
    source = composites(30).map(
        lambda e: (e["numbers"], e["words"], e["weights"], e["tags"], e["words"].values)
    )
    source.save(str(tmp_path / "saved"))
    assert_same(colsnap.convert(tmp_path / "saved", tmp_path / "ds"), source)


def test_a_spec_may_hold_tensorflows_dtypes(tmp_path):
    tf.data.Dataset.range(3).map(lambda i: (i, "a")).save(str(tmp_path / "saved"))
    ds = colsnap.convert(tmp_path / "saved", tmp_path / "ds", spec={"i": tf.int64, "s": tf.string})
    assert ds.spec == {"i": Column("int64"), "s": Column("bytes")}


def through_protobuf(spans, reader, rewrite):
    return reader(Strings.of(list(map(rewrite, spans.tolist()))).spans())


def test_damaged_tensors_are_refused_or_read_as_protobuf_reads_them(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    composites(4).map(lambda e: (e, e["words"].values)).save(str(tmp_path / "saved"))
    protos = payloads(data_files(tmp_path / "saved")[0].read_bytes())
    for index in random.integers(6, len(protos), 2000):
        damaged = bytearray(protos[index])
        damaged[random.integers(len(damaged))] = random.choice([0, 1, 2, 3, 0x80, 0xFF])
        pair = Strings.of([protos[index - 6], bytes(damaged)]).spans()
        try:
            found = tf_tensors.decode(pair, UNTYPED)
        except ValueError:
            continue
        with monkeypatch.context() as patch:
            patch.setattr(Spans, "read", through_protobuf)
            assert_same(decode(found), decode(tf_tensors.decode(pair, UNTYPED)))


def test_an_element_spec_may_hold_an_optional(tmp_path):
    source = tf.data.Dataset.range(3).map(lambda i: {"x": tf.experimental.Optional.from_value(i)})
    list(source.snapshot(str(tmp_path / "s")))
    ds = colsnap.convert(tmp_path / "s", tmp_path / "ds", spec=source.element_spec)
    assert (len(ds), ds.spec) == (3, {"x": Column("variant")})


@pytest.mark.parametrize("format", ["tf-v2", "tf-v1"])
def test_an_opaque_variant_survives(format, tmp_path):
    tf.data.Dataset.range(3).map(tf.experimental.Optional.from_value).save(str(tmp_path / "saved"))
    ds = colsnap.convert(tmp_path / "saved", tmp_path / "ds")
    assert ds.spec == Column("variant")
    colsnap.export(ds, tmp_path / "out", format, compression="snappy")
    found = [
        tf.raw_ops.OptionalGetValue(optional=row, output_types=[tf.int64], output_shapes=[[]])[0]
        for row in load(tmp_path / "out", "snappy")
    ]
    assert list(map(int, found)) == [0, 1, 2]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_tensorflow_parses_exported_examples(compression, shards, tmp_path):
    rows = [
        {
            "image/encoded": b"\xff" * (300_000 if i == 1 else i),
            "label": np.int8(-i),
            "box": {"size": np.full((2, 2), i / 2), "seen": bool(i % 2)},
            "words": np.array(["é"] * i, object) if i else [],
            "ids": np.array([2**63 - 1, -(2**63), 0][:i], np.int64),
            "score": None if i % 2 else np.float16(i),
        }
        for i in range(5)
    ]
    ds = colsnap.write(tmp_path / "ds", rows)
    colsnap.export(ds, tmp_path / "out", "tfrecord", compression=compression, shards=shards)
    files = sorted((tmp_path / "out").iterdir()) if shards > 1 else [tmp_path / "out"]
    records = tf.data.TFRecordDataset(list(map(str, files)), (compression or "").upper())
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
        "box/size": tf.io.FixedLenFeature([2, 2], tf.float32),
        "box/seen": tf.io.FixedLenFeature([], tf.int64),
        "words": tf.io.RaggedFeature(tf.string),
        "ids": tf.io.RaggedFeature(tf.int64),
        "score": tf.io.FixedLenFeature([], tf.float32, default_value=-1),
    }
    for i, (record, row) in enumerate(zip(records, rows, strict=True)):
        parsed = tf.io.parse_single_example(record, features)
        assert {key: np.array(value.numpy(), object).tolist() for key, value in parsed.items()} == {
            "image/encoded": row["image/encoded"],
            "label": -i,
            "box/size": row["box"]["size"].tolist(),
            "box/seen": i % 2,
            "words": ["é".encode()] * i,
            "ids": row["ids"].tolist(),
            "score": -1 if i % 2 else i,
        }
    assert_same(colsnap.convert(files, tmp_path / "back", spec=ds.spec), ds)


def test_tensorflow_parses_exported_sequence_examples(tmp_path):
    rows = [
        {
            "context": {"id": i},
            "feature_lists": {
                "frames": np.full((i, 2), i, np.float32),
                "tokens": np.arange(i + 1),
                "words": Ragged([b"a", b"b", b"c"], [0, i, 3]),
            },
        }
        for i in range(3)
    ]
    ds = colsnap.write(tmp_path / "ds", rows)
    colsnap.export(ds, tmp_path / "out", "tfrecord")
    context = {"id": tf.io.FixedLenFeature([], tf.int64)}
    lists = {
        "frames": tf.io.FixedLenSequenceFeature([2], tf.float32),
        "tokens": tf.io.FixedLenSequenceFeature([], tf.int64),
        "words": tf.io.RaggedFeature(tf.string, row_splits_dtype=tf.int64),
    }
    parsed = (
        tf.io.parse_single_sequence_example(record, context, lists)
        for record in tf.data.TFRecordDataset(str(tmp_path / "out"))
    )
    assert_same(({"context": c, "feature_lists": f} for c, f in parsed), ds)
    assert_same(colsnap.convert(tmp_path / "out", tmp_path / "back"), ds)


def test_opaque_records_pass_both_ways(tmp_path):
    records = [b"", b"plain text", bytes(range(256)) * 2000]
    with tf.io.TFRecordWriter(str(tmp_path / "in"), "GZIP") as writer:
        for record in records:
            writer.write(record)
    ds = colsnap.convert(tmp_path / "in", tmp_path / "ds")
    colsnap.export(ds, tmp_path / "out", "tfrecord")
    assert ds[:] == list(tf.data.TFRecordDataset(str(tmp_path / "out")).as_numpy_iterator())
    assert ds[:] == records
