"""TFRecord and BlockFormat files, and the spec that their records imply."""

import gzip
import struct
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_support import assert_same, payloads, peak_memory, tensorflow, tfrecords

import colsnap
from colsnap import Column
from colsnap.codecs.protobuf import wire
from colsnap.formats import blockformat
from colsnap.formats.tensorflow import features, framing


def feature(values):
    train = tensorflow().train
    if isinstance(values, tuple):  # a kind and its values, for lists that may be empty
        kind, values = values
    elif values is None:
        return train.Feature()
    else:
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
    return train.Feature(**{kind: {"value": values}})


def example(**lists):
    held = {key: feature(values) for key, values in lists.items()}
    return tensorflow().train.Example(features={"feature": held}).SerializeToString()


def sequence(**lists):
    held = {key: {"feature": list(map(feature, steps))} for key, steps in lists.items()}
    message = tensorflow().train.SequenceExample(feature_lists={"feature_list": held})
    return message.SerializeToString()


@pytest.fixture
def convert(tmp_path):
    def run(records, **options):
        (tmp_path / "in").write_bytes(tfrecords(records))
        return colsnap.convert(tmp_path / "in", tmp_path / "ds", mode="overwrite", **options)

    return run


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 4096)


@pytest.mark.parametrize(
    ("last", "spec"),
    [
        ({"a": [1], "b": [1.0, 2.0]}, {"a": "int64", "b": "float32[2]"}),
        ({"a": [1, 2], "b": [1.0]}, {"a": "int64[?]", "b": "float32[?]"}),
        ({"a": ("int64_list", []), "b": None}, {"a": "int64[?]", "b": "optional float32[2]"}),
        ({"c": [b"x"]}, {"a": "optional int64", "b": "optional float32[2]", "c": "optional bytes"}),
    ],
)
def test_the_last_record_has_its_say_in_the_spec(last, spec, convert, small_batches):
    ds = convert([*(example(a=[i], b=[0.5, 1.5]) for i in range(1000)), example(**last)])
    assert {key: str(column) for key, column in ds.spec.items()} == spec
    assert np.ravel(ds[:1000]["a"]).tolist() == list(range(1000))
    assert (len(ds), ds.version) == (1001, 1)


def test_feature_lists_that_start_late_make_sequence_examples(convert, small_batches):
    ds = convert([example(a=[1])] * 1000 + [sequence(x=[[1, 2], None, [3]])])
    assert ds[0] == {"context": {"a": 1}, "feature_lists": {"x": None}}
    assert ds[-1]["feature_lists"]["x"].tolist() == [[1, 2], [], [3]]


def test_a_ragged_feature_list_has_any_number_of_steps_unless_the_spec_says(convert):
    records = [sequence(x=[[1, 2], [3]])]
    assert str(convert(records).spec["feature_lists"]["x"]) == "ragged int64[?, ?]"
    with pytest.raises(colsnap.SpecError, match=r"int64\[3, \?\], found ragged int64\[2, \?\]"):
        convert(records, spec={"feature_lists": {"x": Column("int64", (3, None), kind="ragged")}})


def test_a_spec_overrides_shape_dtype_and_optional(convert):
    records = [example(a=[i], b=[1, 2, 3, 4], c=["é".encode()], unread=[1.0]) for i in range(2)]
    spec = {
        "a": Column("int64", (None,), optional=True),
        "b": Column("uint8", (None, 2)),
        "c": str,
        "d": Column("float32", optional=True),
    }
    ds = convert(records, spec=spec)
    b = np.uint8([[1, 2], [3, 4]])
    assert_same(ds, ({"a": np.array([i]), "b": b, "c": "é", "d": None} for i in range(2)))
    assert (ds.spec["a"], ds[0]["c"]) == (spec["a"], "é")
    assert convert(records, spec=bytes)[:] == records


@pytest.mark.parametrize(
    ("second", "spec", "message"),
    [
        ({}, {"a": "int64"}, "feature 'a': expected int64, found a record without it"),
        ({"a": [1, 2]}, {"a": "int64"}, "feature 'a': expected int64, found a record with 2"),
        ({"a": [300]}, {"a": "uint8"}, "feature 'a': expected uint8, found the value 300"),
        ({"a": [-1]}, {"a": "uint64"}, "feature 'a': expected uint64, found the value -1"),
        ({"a": [b"x"]}, None, "feature 'a' holds both bytes and int64"),
    ],
)
def test_a_record_that_does_not_fit_is_named(second, spec, message, convert):
    first = example(a=[1])
    with pytest.raises(colsnap.SpecError, match=f"in' at offset {len(first) + 16}: {message}"):
        convert([first, example(**second), first], spec=spec)


def test_a_stranger_among_examples_is_named(convert):
    with pytest.raises(colsnap.FormatError, match=r"at offset \d+: a record is no Example.*bytes"):
        convert([example(a=[1]), b"something else"])


def test_a_spec_can_name_the_column_of_opaque_records(convert):
    assert convert([b"plain text"], spec={"line": bytes})[0] == {"line": b"plain text"}
    assert convert([example(line=[b"parsed"])], spec={"line": bytes})[0] == {"line": b"parsed"}


def test_any_valid_layout_of_an_example_is_read(convert):
    unpacked = b"\x0a\x0d\x0a\x0b\x12\x06\x1a\x04\x08\x05\x08\x06\x0a\x01a"  # value before key
    joined = example(a=[1, 2]) + example(a=[3, 4])  # the later entry counts
    assert convert([unpacked, joined])[:]["a"].tolist() == [[5, 6], [3, 4]]


def test_feature_names_that_are_data_are_refused(convert, monkeypatch):
    monkeypatch.setattr(features, "MAX_FEATURES", 50)
    with pytest.raises(colsnap.FormatError, match="over 50 different features"):
        convert([example(**{f"key{i}": [1]}) for i in range(51)])


LISTS = {
    "i": ("int64_list", st.integers(-(2**63), 2**63 - 1)),
    "f": ("float_list", st.floats(width=32, allow_nan=False)),
    "b": ("bytes_list", st.binary(max_size=200)),
}
RECORDS = st.fixed_dictionaries(
    {}, optional={key: st.lists(values, max_size=3) for key, (_, values) in LISTS.items()}
)


@settings(max_examples=40)
@given(st.lists(RECORDS, min_size=1, max_size=5), st.sampled_from([1, 30]), st.booleans())
def test_examples_survive_both_ways(rows, repeats, small):
    rows = [{"id": [0], **row} for row in rows for _ in range(repeats)]
    kinds = {"id": "int64_list"} | {key: kind for key, (kind, _) in LISTS.items()}
    records = [example(**{k: (kinds[k], v) for k, v in row.items()}) for row in rows]
    batch_bytes = mock.patch.object(framing, "BATCH_BYTES", 1 if small else 1 << 20)
    with tempfile.TemporaryDirectory() as folder, batch_bytes:
        Path(folder, "in").write_bytes(tfrecords(records))
        ds = colsnap.convert(f"{folder}/in", f"{folder}/ds")
        colsnap.export(ds, f"{folder}/out", "tfrecord")
        exported = payloads(Path(folder, "out").read_bytes())
    parse = tensorflow().train.Example.FromString
    assert list(map(parse, exported)) == list(map(parse, records))


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.sampled_from([1, 7, 1 << 16]))
def test_varints_agree_with_protobuf(numbers, window):
    packed = wire.varints(np.array(numbers, np.int64))
    message = tensorflow().train.Int64List(value=numbers).SerializeToString()
    assert message.endswith(packed.values.tobytes())
    with mock.patch.object(wire, "_IN_CACHE", window):
        found, offsets = wire.unpack_varints(packed)
    assert (found.tolist(), offsets.tolist()) == (numbers, list(range(len(numbers) + 1)))


def test_lists_patterns_and_folders_give_the_same(tmp_path):
    folder = tmp_path / "my data [1]"
    folder.mkdir()
    packers = [bytes, gzip.compress, zlib.compress, lambda _: b"", lambda _: gzip.compress(b"")]
    files = [folder / f"part-{i}" for i in range(len(packers))]
    for i, (file, pack) in enumerate(zip(files, packers, strict=True)):
        file.write_bytes(pack(tfrecords([example(a=[i])])))
    for name in (".DS_Store", "._part-0", "_SUCCESS"):
        (folder / name).write_bytes(b"clutter")
    for source in (files, folder, f"{folder}/part-*", f"{folder}/*"):
        ds = colsnap.convert(source, tmp_path / "ds", mode="overwrite")
        assert ds[:]["a"].tolist() == [0, 1, 2]
    (folder / "notes.txt").write_text("These are not records.")
    with pytest.raises(colsnap.FormatError, match=r"notes\.txt' is text and"):
        colsnap.convert(folder, tmp_path / "other")


def test_a_gzip_file_far_smaller_than_its_contents(tmp_path):
    member = gzip.compress(tfrecords([bytes(100_000)] * 100))
    (tmp_path / "in").write_bytes(member * 20)
    with peak_memory() as peak:
        ds = colsnap.convert(tmp_path / "in", tmp_path / "ds", shard_size=4 << 20)
    assert (len(ds), ds[-1]) == (2000, bytes(100_000))
    assert peak[0] < 60 << 20

    (tmp_path / "short").write_bytes((member * 2)[:-3])
    with pytest.raises(colsnap.CorruptError, match=r"short' at offset \d+: .*cut short"):
        colsnap.convert(tmp_path / "short", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_float64_is_exported_exactly_or_only_when_asked(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"x": 0.5}, {"x": float("nan")}, {"x": 0.1}])
    with pytest.raises(colsnap.SpecError, match=r"column 'x': it holds 0\.1.*ask for float32"):
        colsnap.export(ds, tmp_path / "out", "tfrecord")
    colsnap.export(ds, tmp_path / "out", "tfrecord", float32=True)
    back = colsnap.convert(tmp_path / "out", tmp_path / "back")
    np.testing.assert_array_equal(back[:]["x"], np.float32([0.5, np.nan, 0.1]), strict=True)


@pytest.mark.parametrize("count", [5, 3000])
def test_an_array_in_fortran_order_with_short_or_long_runs(count, tmp_path, monkeypatch):
    monkeypatch.setattr("colsnap.formats.npy._BATCH_BYTES", count * 40)
    array = np.asfortranarray(np.arange(count * 12).reshape(count, 3, 4))
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(colsnap.convert(tmp_path / "a.npy", tmp_path / "ds")[:], array)


def block(*records, version=1):
    body = bytes([8, version]) + b"\x12\x01C" + b"".join(b"\x1a%c%s" % (len(r), r) for r in records)
    return blockformat.MARKER + struct.pack("<i", len(body)) + body


@pytest.mark.parametrize("step", [1, 7, 50, 1 << 20])
def test_blockformat_finds_blocks_and_damage_across_reads(step, tmp_path, monkeypatch):
    monkeypatch.setattr(blockformat, "BATCH_BYTES", step)
    file, records = tmp_path / "file", [b"r" * size for size in range(60)]
    data = b"".join(bytes(len(record)) + block(record) for record in records)
    reordered = blockformat.MARKER + struct.pack("<i", 5) + b"\x1a\x01z\x08\x01"
    file.write_bytes(data + reordered)
    assert colsnap.convert(file, tmp_path / "ds")[:] == [*records, b"z"]
    for at in range(16):
        damaged = bytearray(block(b"x"))
        damaged[at] ^= 1
        for rest in (damaged + data, block(b"x")[: at + 1]):
            file.write_bytes(data + rest)
            with pytest.raises(colsnap.CorruptError, match=f"offset {len(data)}:"):
                colsnap.convert(file, tmp_path / "failed")


def test_blockformat_skips_padding_and_empty_blocks(tmp_path):
    empty = blockformat.MARKER + bytes(4)
    (tmp_path / "a").write_bytes(b"pad" + block(b"1", b"") + bytes(99) + empty + block(b"2"))
    (tmp_path / "b").write_bytes(gzip.compress(block(blockformat.MARKER) + b"\n"))
    (tmp_path / "c").write_bytes(b"")
    ds = colsnap.convert([tmp_path / name for name in "cab"], tmp_path / "ds", spec={"r": bytes})
    assert ds[:] == {"r": [b"1", b"", b"2", blockformat.MARKER]}
    assert ds.metadata == {"class_name": "C"}


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("shards", [1, 3])
def test_blockformat_export(compression, shards, tmp_path):
    records = [blockformat.MARKER * (i % 20) for i in range(350)]
    ds = colsnap.write(tmp_path / "ds", records)
    colsnap.export(ds, tmp_path / "out", "blockformat", compression=compression, shards=shards)
    assert colsnap.convert(tmp_path / "out", tmp_path / "back")[:] == records


def test_blockformat_export_is_laid_out_as_twml_lays_it_out(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [b"ab", b""], metadata={"class_name": "C"})
    colsnap.export(ds, tmp_path / "out", "blockformat")
    assert (tmp_path / "out").read_bytes() == block(b"ab", b"")


@pytest.mark.parametrize(
    "second",
    [
        *(block(b"abc")[:size] for size in (1, 9, 16, 18, 22, 29)),
        *(block(b"abc")[:at] + b"?" + block(b"abc")[at + 1 :] for at in (0, 15, 19, 25)),
        block(b"abc", version=2),
    ],
    ids=range(11),
)
def test_a_damaged_block_is_never_skipped(second, tmp_path):
    (tmp_path / "in").write_bytes(block(b"x") + second)
    with pytest.raises(colsnap.Error, match=f"in' at offset {len(block(b'x'))}: "):
        colsnap.convert(tmp_path / "in", tmp_path / "ds")


@pytest.mark.parametrize("format", ["tfrecord", "tf-v2"])
def test_a_spec_gives_columns_their_meaning_back(tmp_path, format):
    spec = {"i": Column("image"), "j": Column("json"), "n": Column("int64", classes=["a", "b"])}
    rows = [{"i": b"file", "j": {"a": [1, "b"]}, "n": 1}, {"i": b"", "j": "text", "n": 0}]
    colsnap.export(colsnap.write(tmp_path / "ds", rows, spec=spec), tmp_path / "out", format)
    back = colsnap.convert(tmp_path / "out", tmp_path / "back", spec=spec)
    assert (back.spec, list(back)) == (spec, rows)
