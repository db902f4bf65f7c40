"""Damaged and unusual sources: a clear error and no dataset, or else the right elements."""

import gzip
import os
import re
import resource
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_support import assert_same, case, data_files, header, payloads, peak_memory, tfrecords

import colsnap
from colsnap.codecs.protobuf import wire
from colsnap.engine.storage import locate
from colsnap.formats.tensorflow import framing
from colsnap.formats.tensorflow.tf_messages import messages


def copy(name, folder):
    source, _ = case(name)
    target = Path(folder) / "source"
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
    for path in (target, *target.rglob("*")):
        path.chmod(0o700)
    return target


def refused(source, error, message):
    path = source.parent / "ds"
    with pytest.raises(error, match=message):
        colsnap.convert(source, path)
    assert not path.exists()


def edit_metadata(folder, **changes):
    stored = messages.Metadata.FromString((folder / "snapshot.metadata").read_bytes())
    for name, value in changes.items():
        setattr(stored, name, value)
    (folder / "snapshot.metadata").write_bytes(stored.SerializeToString())


def test_paths_that_hold_nothing_to_convert(tmp_path):
    refused(tmp_path / "absent", colsnap.NotFoundError, "absent")
    refused(tmp_path / "*.tfrecord", colsnap.NotFoundError, "no file or folder")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", colsnap.FormatError, "holds no data files")
    (tmp_path / "empty" / "train").mkdir()
    refused(tmp_path / "empty", colsnap.FormatError, "holds no data files")
    for source in ([], None, 5):
        with pytest.raises(colsnap.UsageError):
            colsnap.convert(source, tmp_path / "ds")


def test_several_snapshots_under_one_root_are_listed(tmp_path):
    root = copy("snapshot_gzip", tmp_path)
    (first,) = root.iterdir()
    shutil.copytree(first, root / "123")
    refused(root, colsnap.UsageError, f"2 snapshots.*123'.*{first.name}")


def test_an_unfinished_save(tmp_path):
    refused(copy("save_unfinalized", tmp_path), colsnap.CorruptError, "metadata.*unfinished")


def test_only_committed_chunks_of_a_finished_distributed_save(tmp_path):
    source = copy("distributed_default", tmp_path)
    chunks = source / "chunks"
    (chunks / "chunk_0_2_3__TMP_FILE__1.tmp").write_bytes(b"half a chunk")
    shutil.copytree(chunks, source / "streams/stream_0/uncommitted_chunks", dirs_exist_ok=True)
    assert len(colsnap.convert(source, tmp_path / "whole")) == 6
    (chunks / "chunk_0_1_3").rename(chunks / "chunk_0_1_4")
    refused(source, colsnap.CorruptError, "chunk_0_1_4' holds 3 elements")
    (chunks / "chunk_0_0_3").unlink()
    refused(source, colsnap.CorruptError, "missing its stream 0's chunk number 0")
    (source / "DONE").unlink()
    refused(source, colsnap.CorruptError, "unfinished: it has no DONE")


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("save_shards_even", "*/00000002.shard/*", "00000002.shard' is missing its"),
        ("save_shards_even", "*/00000002.shard", "says 12 elements, but the files hold 9"),
        ("save_shards_even", "[0-9]*", "is missing, though"),
        ("save_shards_even", "snapshot.metadata", "snapshot.metadata is missing"),
        ("save_checkpointed", "*/00000000.shard/00000001.*", "says 10 elements"),
        ("snapshot_gzip", "*/[0-9]*", "is missing, though"),
        ("legacy_files", "*/*/00000001.snapshot", "missing its file number 1"),
    ],
)
def test_a_missing_file(name, pattern, message, tmp_path):
    source = copy(name, tmp_path)
    (path,) = source.glob(pattern)
    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    refused(source, colsnap.CorruptError, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_elements": 7}, colsnap.CorruptError, "says 7 elements, but the files hold 8"),
        ({"version": 3}, colsnap.FormatError, "version 3"),
        ({"run_id": "../elsewhere"}, colsnap.CorruptError, "names the run"),
    ],
)
def test_metadata_that_cannot_be_right(changes, error, message, tmp_path):
    source = copy("save_plain", tmp_path)
    edit_metadata(source, **changes)
    refused(source, error, message)


def test_clutter_in_a_snapshot_changes_nothing(tmp_path):
    source = copy("save_checkpointed", tmp_path).rename(tmp_path / "my data [1]")
    for path in list(source.rglob("*")):
        for name in (".DS_Store", f"._{path.name}", "_SUCCESS"):
            (path.parent / name).write_bytes(b"clutter")
    clean = colsnap.convert(case("save_checkpointed")[0], tmp_path / "clean")
    assert_same(colsnap.convert(source, tmp_path / "ds"), clean)


def test_every_changed_byte_is_found_in_its_record(tmp_path):
    records = [b"first", b"", b"third record"]
    data, starts = tfrecords(records), [0, 21, 37]
    for at in range(len(data)):
        (tmp_path / "in").write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        start = max(start for start in starts if start <= at)
        refused(tmp_path / "in", colsnap.Error, rf"in'.* (at offset {start}\b|unknown format)")


@pytest.mark.parametrize(
    "name", ["save_plain", "save_gzip", "save_scalars", "legacy_plain", "legacy_snappy"]
)
def test_a_file_cut_short(name, tmp_path):
    source = copy(name, tmp_path)
    (file,) = data_files(source)
    data = file.read_bytes()
    for size in (1, 7, 13, len(data) // 2 + 1, len(data) - 5, len(data) - 1):
        file.write_bytes(data[:size])
        refused(source, colsnap.CorruptError, re.escape(file.name) + r"' at offset \d+")


def test_a_file_cut_between_two_components(tmp_path):
    source = copy("save_plain", tmp_path)
    (file,) = data_files(source)
    file.write_bytes(tfrecords(payloads(file.read_bytes())[:-1]))
    refused(source, colsnap.CorruptError, "cut short inside an element")


@pytest.mark.parametrize("size", [10**6, 2**40, 2**64 - 1])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_length_larger_than_the_file(size, pack, tmp_path):
    (tmp_path / "in").write_bytes(pack(tfrecords([b"fine"]) + header(size) + bytes(100)))
    refused(tmp_path / "in", colsnap.CorruptError, f"at offset 20.*{size} bytes runs past the end")


def test_streams_that_inflate_past_the_limit(tmp_path):
    noise = np.random.default_rng(0).bytes(5 << 20)
    (tmp_path / "in").write_bytes(gzip.compress(header(2**31) + noise, 1))
    refused(tmp_path / "in", colsnap.FormatError, "at offset 0.*past the limit of 2 GiB")

    source = copy("save_scalars", tmp_path)
    (file,) = data_files(source)
    data = file.read_bytes()
    file.write_bytes(data + struct.pack(">I", 6) + wire.varint(2**32 - 1) + b"\0")
    refused(source, colsnap.CorruptError, f"at offset {len(data)}: .*claims to hold")


def with_tensor(folder, **fields):
    """A save whose one element is this TensorProto."""
    ds = colsnap.write(folder / "one", [0], spec=colsnap.Column("int64", None), mode="overwrite")
    colsnap.export(ds, folder / "source", "tf-v2", overwrite=True)
    shape = {"dim": [{"size": size} for size in fields.pop("shape")]}
    proto = messages.Tensor(**{"dtype": 9, "shape": shape, **fields}).SerializeToString()
    data_files(folder / "source")[0].write_bytes(tfrecords([proto]))
    return folder / "source"


@pytest.mark.parametrize(("given", "full"), [([], [0, 0, 0]), ([1, -2], [1, -2, -2])])
def test_a_tensor_repeats_its_last_value(given, full, tmp_path):
    source = with_tensor(tmp_path, shape=[3], int64s=given)
    assert colsnap.convert(source, tmp_path / "ds")[0].tolist() == full


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [2**40], "int64s": [1]}, "past the limit of 64 MiB"),
        ({"shape": [2**32, 2**32]}, "past the limit of 64 MiB"),
        ({"shape": [2**62, 2**62, 0]}, ""),
        ({"shape": [1] * 100, "int64s": [1]}, ""),
        ({"shape": [-1]}, "shape is not fully known"),
        ({"shape": [2], "content": bytes(8)}, "has shape"),
        ({"shape": [], "dtype": 20}, "resource handles"),
        ({"shape": [2**50], "dtype": 7, "content": b"\0"}, "has shape"),
    ],
)
def test_a_tensor_that_cannot_be(fields, message, tmp_path):
    refused(with_tensor(tmp_path, **fields), colsnap.Error, f"snapshot' at offset 0: .*{message}")


@pytest.mark.parametrize("compression", [None, "gzip", "snappy"])
def test_more_shards_than_descriptors_in_bounded_memory(compression, tmp_path, monkeypatch):
    ds = colsnap.write(tmp_path / "ds", ((i, bytes(50_000)) for i in range(1000)))
    monkeypatch.setattr(framing, "_READ_AHEAD", 1 << 20)
    monkeypatch.setattr(framing, "_HELD_BLOCKS", 1 << 20)
    monkeypatch.setattr("colsnap.engine.storage.syscalls.sync", lambda _: None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))  # other tests leave idle connections
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 40, limits[1]))
    try:
        colsnap.export(ds, tmp_path / "out", "tf-v2", shards=150, compression=compression)
        with peak_memory() as peak:
            back = colsnap.convert(tmp_path / "out", tmp_path / "back", shard_size=1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert back[:][0].tolist() == list(range(1000))
    assert peak[0] < ds.nbytes * 0.7


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.lists(st.sampled_from([0, 300, 9000]), max_size=9), max_size=3), max_size=5
    ),
    st.sampled_from([1, 8000, 1 << 20]),
)
def test_uneven_shards_of_several_files_are_read_in_turns(shards, batch_bytes):
    """Each shard is a list of files, and each file a list of record sizes."""
    expected, readers = [], []
    with tempfile.TemporaryDirectory() as folder:
        for shard, files in enumerate(shards):
            paths, turn = [], 0
            for sizes in files:
                records = [bytes([turn + i, shard]) + bytes(n) for i, n in enumerate(sizes)]
                paths.append(locate(f"{folder}/{shard}-{len(paths)}"))
                paths[-1].write([tfrecords(records)])
                expected += records
                turn += len(sizes)
            readers.append(paths)
        with mock.patch.multiple(framing, BATCH_BYTES=batch_bytes, _READ_AHEAD=batch_bytes):
            batches = framing.interleave(readers, framing.TFRECORD)
            found = [record for batch in batches for record in batch.payloads.tolist()]
    assert found == sorted(expected)


FUZZED = [
    *("save_nested", "save_ragged", "save_sparse", "save_strings", "save_variable_shapes"),
    *("save_scalars", "legacy_plain", "legacy_snappy", "legacy_v0_snappy", "distributed_default"),
    *("example_plain", "example_zlib", "sequence_example", "blockformat"),
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.integers(0, 2),
        st.binary(max_size=2) | st.sampled_from([b"\xff" * 9 + b"\x01", b"\xff\xff\xff\x7f"]),
    ),
    min_size=1,
    max_size=3,
)


def mutated(data, edits):
    """Edited bytes. In a plain TFRecord file the checksums are made right, to reach the parsers."""
    framed = framing.TFRECORD.starts(data)
    pieces = payloads(data) if framed else [data]
    for place, dropped, added in edits:
        which = place % len(pieces)
        at = place // len(pieces) % (len(pieces[which]) + 1)
        pieces[which] = pieces[which][:at] + added + pieces[which][at + dropped :]
    return tfrecords(pieces) if framed else pieces[0]


@settings(max_examples=400)
@given(st.sampled_from(FUZZED), st.integers(0, 100), EDITS)
def test_fuzzed_files_give_a_sound_dataset_or_one_of_our_errors(name, pick, edits):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("colsnap.engine.storage.syscalls.sync"),
    ):
        source, path = copy(name, folder), Path(folder, "ds")
        read = ("*.snapshot", "*.snapshot", "chunk_*", "*.metadata", "*.pb")
        files = [file for pattern in read for file in sorted(source.rglob(pattern))] or [source]
        file = files[pick % len(files)]
        file.write_bytes(mutated(file.read_bytes(), edits))
        ds = None
        with suppress(colsnap.Error):
            ds = colsnap.convert(source, path)
        assert path.exists() == (ds is not None)
        if ds is not None:
            assert len(list(ds)) == len(ds)
