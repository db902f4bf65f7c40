"""Damaged and impossible files give colsnap's error or the right value, and nothing else."""

import json
import re
import shutil
import struct
from contextlib import suppress

import histories
import numpy as np
import pytest
from crowding import read_directly
from samples import exact, rows
from xxhash import xxh3_64_hexdigest

import colsnap
from colsnap.codecs.forms.layout import Encoder
from colsnap.dataset import source_of
from colsnap.engine.catalog import lists
from colsnap.engine.catalog.manifest import seal, unseal
from colsnap.engine.storage import locate


def small(path, compression=None):
    kinds = ("scalar", "boxes", "bytes", "sparse")
    columns = [rows(kind, 6, optional=kind == "bytes") for kind in kinds]
    elements = list(zip(*columns, strict=True))
    colsnap.write(path, elements, compression=compression)
    return elements


def reads(count):
    """Each way to read the last element, which touches every part."""
    return [lambda ds: ds[count - 1], lambda ds: ds[[count - 1, 1]], lambda ds: ds[1:]]


def files(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


def mixed(path, compression):
    """Shards of format 1 in a list, and an appended one, with no file that only the past needs."""
    shutil.copytree(histories.RELEASED / "format-1" / "small", path, dirs_exist_ok=True)
    colsnap.write(path, histories.elements(4, 6), mode="append", compression=compression)
    colsnap.clean(path, grace=0)
    for file in files(path / "versions")[:2]:
        file.unlink()
    assert list(path.glob("shards/*.list"))
    return histories.elements(0, 6)


@pytest.mark.slow(unless="zstd")
@pytest.mark.parametrize(
    ("make", "compression", "mmap"),
    [
        *[(small, None, True), (small, "zstd", True), (small, "snappy", False)],
        *[(mixed, None, True), (mixed, None, "direct")],
    ],
)
def test_every_flipped_byte_and_every_cut_is_caught(
    tmp_path, monkeypatch, record_property, make, compression, mmap
):
    monkeypatch.setattr(lists, "INLINE", 2)
    ways, cases = reads(len(make(tmp_path, compression))), 0
    if mmap == "direct":
        read_directly(monkeypatch, lambda name, is_values: True)
        ways = ways[1:2]
    expected = [exact(read(colsnap.open(tmp_path))) for read in ways]
    for file in files(tmp_path):
        whole = file.read_bytes()
        flips = (
            whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
            for at in range(len(whole))
        )
        longer = [] if file.suffix == ".list" else [whole + b"\0"]  # a list is read by offset
        for broken in (*flips, *(whole[:at] for at in range(len(whole))), *longer):
            file.unlink()
            file.write_bytes(broken)
            cases += 1
            for read, right in zip(ways, expected, strict=True):
                try:
                    assert exact(read(colsnap.open(tmp_path, mmap=mmap))) == right
                except (colsnap.CorruptError, colsnap.FormatError) as error:
                    assert file.name in str(error)
            with pytest.raises((colsnap.CorruptError, colsnap.FormatError)):
                colsnap.open(tmp_path).verify()
        file.write_bytes(whole)
    record_property("cases", cases)


def test_in_a_bucket_a_flip_a_cut_or_the_loss_of_any_file_is_caught(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(lists, "INLINE", 2)
    elements = mixed(tmp_path / "ds", None)
    root = histories.upload(
        tmp_path / "ds", locate(bucket.url, {**bucket.options, "cache_size": 0})
    )
    for local in files(tmp_path / "ds"):
        file, whole = root / str(local.relative_to(tmp_path / "ds")), local.read_bytes()
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 40, -20)]
        for broken in (*flipped, whole[:-1], whole[: len(whole) // 2], None):
            file.delete() if broken is None else file.replace(broken)
            with suppress(colsnap.Error):
                assert list(colsnap.open(root)) == elements
            with pytest.raises(colsnap.Error, match=f"{file.name}|no dataset"):
                colsnap.open(root).verify()
        file.replace(whole)
    assert histories.content(root) == elements


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("mmap", [True, False])
def test_verify_names_what_is_lost_and_select_rescues_the_rest(tmp_path, compression, mmap):
    rng = np.random.default_rng(0)
    elements = [{"id": i, "text": rng.bytes(20 + i % 90).hex()} for i in range(9000)]
    written = colsnap.write(tmp_path / "a", elements, shard_size=500_000, compression=compression)
    written[:]  # verify must not trust what a reader checked earlier
    shards = files(tmp_path / "a" / "shards")
    flip(shards[0], 100_000)
    shards[2].unlink()
    with pytest.raises(colsnap.CorruptError, match="column 'text' of elements") as caught:
        written.verify()
    flipped, missing = caught.value.damage
    assert (flipped.file, flipped.column) == (str(shards[0]), "text")
    assert (missing.file, missing.column, missing.stop) == (str(shards[2]), None, 9000)
    assert 0 < flipped.stop - flipped.start < 200

    ds, intact = colsnap.open(tmp_path / "a", mmap=mmap), np.ones(9000, bool)
    for damage in caught.value.damage:
        intact[damage.start : damage.stop] = False
        for key in (damage.start, [damage.stop - 1]):
            with pytest.raises(colsnap.CorruptError):
                ds[key]
    rescued = colsnap.write(tmp_path / "b", ds.select(intact))
    assert list(rescued) == [row for row, kept in zip(elements, intact, strict=True) if kept]


def test_a_small_row_does_not_depend_on_a_huge_neighbour(tmp_path):
    colsnap.write(tmp_path, [b"small", bytes(1 << 20), b"also"])
    flip(files(tmp_path / "shards")[0], 1 << 19)
    ds = colsnap.open(tmp_path)
    assert ds[[0, 2]] == [ds[0], ds[2]] == [b"small", b"also"]
    with pytest.raises(colsnap.CorruptError, match=r"byte \d+: expected checksum \w+, found"):
        ds[1]


def test_swapped_shards_are_caught(tmp_path):
    colsnap.write(tmp_path, range(20), shard_size=80)
    first, second = files(tmp_path / "shards")
    first.write_bytes(second.read_bytes())
    with pytest.raises(colsnap.CorruptError, match="footer"):
        colsnap.open(tmp_path)[0]


def edit_manifest(path, change):
    file = path / "versions" / "00000001.json"
    stored = unseal(file.read_bytes(), file)
    change(stored)
    file.write_bytes(seal(stored))


def assert_refused(path, count=6):
    for mmap in (True, False):
        for read in (*reads(count), colsnap.Dataset.verify):
            with pytest.raises(colsnap.CorruptError):
                read(colsnap.open(path, mmap=mmap))


def test_a_newer_format_says_to_upgrade(tmp_path):
    small(tmp_path)
    edit_manifest(tmp_path, lambda stored: stored.update(format=4, novelty=1))
    with pytest.raises(colsnap.FormatError, match=r"format version 4.*upgrade colsnap$"):
        colsnap.open(tmp_path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("name", name) for name in ("../../x", "/etc/hostname", f"{'a' * 20}-0\n../x", 5)],
        *[("rows", rows) for rows in (0, -1, 7, 2**63, 6.0, "6")],
        *[("size", size) for size in (0, 2**40, None)],
        ("checksum", None),
    ],
)
def test_a_sealed_but_impossible_manifest_is_refused(tmp_path, field, value):
    small(tmp_path)
    edit_manifest(tmp_path, lambda stored: stored["groups"][0]["shards"].update({field: [value]}))
    assert_refused(tmp_path)


def test_a_sealed_footer_with_any_number_impossible_is_refused(tmp_path):
    small(tmp_path)
    (file,) = files(tmp_path / "shards")
    whole = file.read_bytes()
    start = len(whole) - 16 - struct.unpack("<Q", whole[-16:-8])[0]
    text = whole[start:-16].decode()
    numbers = list(re.finditer(r"(?<=[\[,:])\d+(?=[\],}])", text))
    assert len(numbers) > 20
    for number in numbers:
        for value in (-64, 2**40, 2**70, 0.5, "x"):
            footer = (text[: number.start()] + json.dumps(value) + text[number.end() :]).encode()
            footer += struct.pack("<Q", len(footer)) + b"colsnap1"
            file.unlink()
            file.write_bytes(whole[:start] + footer)
            entry = {"size": [start + len(footer)], "checksum": [xxh3_64_hexdigest(footer)]}
            edit_manifest(tmp_path, lambda m, entry=entry: m["groups"][0]["shards"].update(entry))
            assert_refused(tmp_path)


def _last(value):
    def change(data):
        data[-8:].view(np.int64)[0] = value

    return change


@pytest.mark.parametrize(
    ("kind", "compression", "role", "change"),
    [
        *[("bytes", None, "offsets", _last(value)) for value in (-1, 0, 10**6, 2**62)],
        *[("boxes", None, "offsets", _last(value)) for value in (-(2**63), 2**61 + 200)],
        *[("boxes", None, "shapes", _last(value)) for value in (-1, 5, 2**62)],
        *[("bytes", codec, "offsets", _last(10**9)) for codec in ("zstd", "snappy")],
        *[("bytes", codec, "offsets", _last(2**50)) for codec in ("zstd", "snappy")],
        *[("smooth", codec, "frames", _last(2**40)) for codec in ("zstd", "snappy")],
        *[
            (kind, codec, "values", lambda data: data.fill(255))
            for kind, codec in [
                *[("smooth", "zstd"), ("smooth", "snappy"), ("text", None)],
                *[("ragged", None), ("records", None)],
            ]
        ],
    ],
)
def test_impossible_content_under_valid_checksums_is_refused(
    tmp_path, monkeypatch, kind, compression, role, change
):
    def encode(self, chunks, real=Encoder.encode):
        layout, parts = real(self, chunks)
        assert layout.codec == compression
        change(data := np.concatenate(list(parts[role])))
        return layout, {**parts, role: [data]}

    monkeypatch.setattr(Encoder, "encode", encode)
    colsnap.write(tmp_path, rows(kind, 48), compression=compression)
    assert_refused(tmp_path, 48)
    with pytest.raises(colsnap.CorruptError):
        colsnap.open(tmp_path)[np.arange(48)]


def test_checking_ahead_leaves_damage_to_the_read_that_meets_it(tmp_path):
    colsnap.write(tmp_path, range(20 * 1024))
    (file,) = (tmp_path / "shards").iterdir()
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    ds, intact = colsnap.open(tmp_path), np.arange(1024, 20 * 1024)
    for rows_asked in np.split(intact[: 15 * 1024], 15):
        assert np.array_equal(ds[rows_asked], rows_asked)
    assert source_of(ds).tables[0].shards.shard(0).seen[0] == 0
    assert np.array_equal(ds[intact], intact)
    with pytest.raises(colsnap.CorruptError, match="block at byte 0"):
        ds[[5]]
