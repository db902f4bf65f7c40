"""WebDataset tars."""

import bz2
import gzip
import io
import lzma
import tarfile
from pathlib import Path

import pytest
import zstandard
from converting import converted, put, refused, uploaded

import colsnap
from colsnap import Column, CorruptError, FormatError
from colsnap.formats import webdataset

pytestmark = pytest.mark.usefixtures("in_a_folder")


def tar(*names, type=tarfile.REGTYPE, **contents):
    """A tar in which each file holds its name, or else what is given for its suffix."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in names:
            data, member = (
                contents.get(name.rpartition(".")[2], name.encode()),
                tarfile.TarInfo(name),
            )
            member.type, member.size = type, len(data) * (type == tarfile.REGTYPE)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, zstandard.compress, bz2.compress, lzma.compress]
)
def test_as_the_library_groups_the_files(pack):
    library = pytest.importorskip("webdataset.tariterators")
    long = "é" * 120
    names = ["__meta__/a.txt", "LICENSE", "./v1.0/a.JPG", "./v1.0/a.seg.png", "b.jpg", "b.cls"]
    data = tar(*names, f"{long}.jpg", "../c.jpg")
    put("in.tar", pack(data))
    files = library.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
    expected = [
        {key: sample.get(key) for key in ("__key__", "jpg", "seg.png", "cls")}
        for sample in library.group_by_keys(files)
    ]
    assert converted("in.tar") == expected and len(expected) == 4
    spec = colsnap.open("ds").spec
    assert (spec["jpg"], spec["cls"]) == (Column("image"), Column("bytes", optional=True))
    assert not Path("../c.jpg").exists()


def test_a_spec_decodes_text_and_numbers():
    put("in.tar", tar("a.cls", "a.txt", "a.json", "a.jpg", cls=b"7\n", json=b'{"a": [1]}'))
    spec = {"cls": "int64", "txt": "str", "json": "json"}
    assert converted("in.tar", spec=spec) == [{"cls": 7, "txt": "a.txt", "json": {"a": [1]}}]
    refused("in.tar", colsnap.SpecError, r"'a\.txt' cannot be read", spec={"txt": "int64"})


@pytest.mark.parametrize("workers", [None, 0])
def test_a_suffix_that_comes_late(workers, monkeypatch):
    monkeypatch.setattr(webdataset, "BATCH_BYTES", 1)
    put("in/0.tar", tar("a.jpg", "._a.jpg")), put("in/1.tar", tar()), put("in/2.tar", tar("b.wav"))
    assert converted("in", workers=workers) == [
        {"__key__": "a", "jpg": b"a.jpg", "wav": None},
        {"__key__": "b", "jpg": None, "wav": b"b.wav"},
    ]
    assert colsnap.open("ds").spec["wav"] == Column("audio", optional=True)
    assert converted("in", columns="wav", workers=workers) == [{"wav": None}, {"wav": b"b.wav"}]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_folders_and_exact_times(format):
    names = ["a.txt", f"{'d' * 90}/{'e' * 90}.txt", "é.txt"]
    for name in names:
        put(f"in/{name}", name)
    with tarfile.open("in.tar", "w", format=format, pax_headers={"comment": "c"}) as archive:
        archive.add("in")
    assert converted("in.tar") == [{"__key__": f"in/{n[:-4]}", "txt": n.encode()} for n in names]


def test_a_packed_folder_of_splits():
    put("in.tar", tar("set/train/test/1.jpg", "set/val/car/2.jpg"))
    refused("in.tar", colsnap.UsageError, r"splits \['train', 'validation'\]; unpack")
    assert len(converted("in.tar", split="all")) == 2


def test_a_span_of_shards():
    for number in 9, 10, 12:
        put(f"in/s-{number:03}.tar", tar(f"{number}.txt"))
    assert [e["__key__"] for e in converted("in/s-{009..010}.tar")] == ["9", "10"]
    refused("in/s-{009..999999999}.tar", colsnap.NotFoundError, r"s-011\.tar")


def test_tars_that_were_joined():
    put("in.tar", tar("a.txt") + tar("b.txt"))
    assert [e["__key__"] for e in converted("in.tar")] == ["a", "b"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_damage_is_never_taken_for_the_end(pack):
    data = tar("a.txt", "b.txt", "c.txt")
    for bad in *(data[:end] for end in (514, 1024, 1100, 3072)), data[:1030] + b"!" + data[1031:]:
        put("in.tar", pack(bad))
        refused("in.tar", CorruptError, r"in\.tar' is (a damaged tar|cut short)")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar("a.jpg", "b.jpg", "a.cls"), "files of 'a' apart"),
        (tar("a.jpg", "a.JPG"), "twice"),
        (tar("a.jpg", type=tarfile.SYMTYPE), "is a link"),
        (tar("a.jpg", type=tarfile.LNKTYPE), "is a link"),
        (tar("a.jpg", type=tarfile.GNUTYPE_SPARSE), "sparse"),
        (tar("a", "b"), "no file with a suffix"),
        (tar(*(f"a.{n}.jpg" for n in range(1001))), "over 1,000 different suffixes"),
    ],
    ids=range(7),
)
def test_tars_that_are_no_webdataset(data, message):
    put("in.tar", data)
    refused("in.tar", FormatError, message)


def test_from_a_bucket(bucket):
    put("in/0.tar", tar("a.jpg")), put("in/1.tgz", gzip.compress(tar("b.jpg")))
    assert converted(f"{uploaded(bucket, 'in')}/*", storage_options=bucket.options) == converted(
        "in"
    )
