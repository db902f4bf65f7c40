"""Folders of images, audio, video and other files."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from converting import converted, parquet, put, refused, uploaded

import colsnap
from colsnap import Column, FormatError, NotFoundError, SpecError, UsageError
from colsnap.cli import main

pytestmark = pytest.mark.usefixtures("in_a_folder")


def files(*paths):
    """Each holds its own path."""
    for path in paths:
        put(f"in/{path}", path)


def labelled(source="in", **options):
    ds = colsnap.convert(source, "ds", mode="overwrite", **options)
    names = ds.spec["label"].classes if "label" in ds.spec else None
    return {e["path"]: None if e.get("label") is None else names[e["label"]] for e in ds}


def jsonl(path, *rows):
    put(path, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("suffix", "key"),
    [("JPEG", "image"), ("flac", "audio"), ("mp4", "video"), ("pdf", "file"), ("txt", "file")],
)
def test_class_folders(suffix, key):
    paths = [f"cat/_1.{suffix}", f"cat/old/2.{suffix}", f"dog/1.{suffix}"]
    files(*paths, f"cat/._1.{suffix}", "dog/Thumbs.db", f"__MACOSX/a.{suffix}", "README.md")
    assert converted("in") == [
        {key: path.encode(), "path": path, "label": int(path[0] == "d")} for path in paths
    ]
    spec = colsnap.open("ds").spec
    assert spec[key] == Column("bytes" if key == "file" else key)
    assert spec["label"] == Column("int64", classes=["cat", "dog"])


def test_as_hugging_face_reads_it():
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    for at, name in enumerate(["train/b/10", "train/b/9", "train/a/1", "train/c/1", "test/c/2"]):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        image.new("L", (2, 2), at).save(f"in/{name}.png")
    for split, theirs in datasets.load_dataset("imagefolder", data_dir="in", cache_dir="c").items():
        rows = theirs.cast_column("image", datasets.Image(decode=False))
        expected = [(Path(row["image"]["path"]).read_bytes(), row["label"]) for row in rows]
        assert [(e["image"], e["label"]) for e in converted("in", split=split)] == expected
        assert list(colsnap.open("ds").spec["label"].classes) == theirs.features["label"].names


def test_splits_of_folders():
    files("train/cat/1.png", "train/dog/2.png", "val/dog/3.png", "test/4.png")
    for source in "in", "in/*", "in/**/*.png":
        refused(source, UsageError, r"\['test', 'train', 'val'\]")
        assert labelled(source, split="val") == {"val/dog/3.png": "dog"}
    assert colsnap.open("ds")[0]["label"] == 1
    assert labelled(split="test") == {"test/4.png": None}
    assert list(labelled(split="all").values()) == [None, "cat", "dog", "dog"]
    assert list(labelled(["in/val", "in/train"]).values()) == ["dog", "cat", "dog"]
    assert list(labelled(["in/val/dog/3.png", "in/test/4.png"])) == ["val/dog/3.png", "test/4.png"]


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["car/1.png", "ship/test.png", "train/1.png"], ["car", "ship", "train"]),
        (["car/1.png", "train/1.png"], ["car", "train"]),
        (["all/cat/1.png", "all/dog/1.png", "cover.png"], ["cat", "dog", None]),
        (["train/cat/1.png", "train/dog/1.png"], ["cat", "dog"]),
        (["1.png", "test.png"], [None, None]),
        (
            ["train/bus/1.png", "train/test_tube/1.png", "train/train/1.png"],
            ["bus", "test_tube", "train"],
        ),
        (
            ["bullet_train/1.png", "bus/1.png", "freight_train/1.png"],
            ["bullet_train", "bus", "freight_train"],
        ),
    ],
)
def test_layouts_without_several_splits(paths, labels):
    files(*paths)
    assert labelled() == dict(zip(paths, labels, strict=True))


@pytest.mark.parametrize(
    "paths",
    [
        ["cat/train/1.png", "cat/test/1.png"],
        ["train_1.png", "test_1.png"],
        ["eval_set/train/1.png", "eval_set/test/1.png"],
        ["train/cat/1.png", "extra/cat/1.png"],
        ["train/1.png", "unlabeled/1.png"],
        ["trainA/1.png", "testA/1.png"],
        ["train_1.png", "test_1.png", "cover.png"],
        ["train/1.png", "test/1.png", *(f"{n}/1.png" for n in range(9))],
    ],
)
def test_layouts_with_splits(paths):
    files(*paths)
    refused("in", UsageError, "holds the splits")
    assert list(labelled(split="train")) == paths[:1]


@pytest.mark.parametrize("other", ["cat/1.txt", "cat/3", "dog/4.raw", "labels.csv", "dog/5.wav"])
def test_other_files_are_left_out_only_when_asked(other):
    files("cat/1.png", "dog/2.DCM", "LICENSE.txt", "cat/README.md", "load.py", "data.yaml")
    assert list(labelled()) == ["cat/1.png", "dog/2.DCM"]
    files(other)
    refused("in", FormatError, f"such as '{other}'; choose with format=")
    assert list(labelled(format="images")) == ["cat/1.png", "dog/2.DCM"]
    assert other in labelled(format="files")


@pytest.mark.parametrize("format", [None, "files"])
def test_a_dataset_within_its_source(format):
    files("cat/1.png", "dog/2.png")
    for _ in range(2):
        ds = colsnap.convert("in", "in/ds", mode="overwrite", format=format)
        assert (len(ds), ds.spec["label"].classes) == (2, ("cat", "dog"))
        shutil.rmtree("in/ds/versions")  # as after a kill


def test_no_name_hides_a_file_of_a_class():
    files(*(paths := ["__odd__/1.txt", "a/_2", "a/changelog.txt", "a/license.txt"]), "a/_SUCCESS")
    assert list(labelled()) == paths


def test_figures_beside_tables():
    files("1.png", "2.png"), put("in/train.csv", "n\n1\n")
    refused("in", FormatError, "such as 'train.csv'")
    assert converted("in", format="csv") == [{"n": 1}]
    files("README.md", *(f"figures/{n}.png" for n in range(9)))
    assert converted("in") == [{"n": 1}]
    files(*(f"pictures/{n}.png" for n in range(60)))
    refused("in", FormatError, "such as 'train.csv'")


@pytest.mark.parametrize(
    ("train", "test", "label"),
    [
        ("seg_train/seg_train", "seg_test/seg_test/dog", "dog"),
        ("train", "test/test", None),
        ("train", "test/images", None),
        ("train/images", "test/dog", "dog"),
        ("TrainSet", "TestSet/dog/old", "dog"),
    ],
)
def test_a_folder_that_wraps_a_split_is_no_class(train, test, label):
    files(f"{train}/cat/1.png", f"{train}/dog/2.png", f"{test}/3.png")
    assert list(labelled(split="train").values()) == ["cat", "dog"]
    assert colsnap.open("ds").spec["label"].classes == ("cat", "dog")
    assert list(labelled(split="test").values()) == [label]


def test_a_split_by_the_name_of_its_folder():
    files("train-clean/1.wav", "train-other/2.wav", "test-clean/3.wav")
    assert list(labelled(split="train-other")) == ["train-other/2.wav"]
    assert list(labelled("in/test-clean", split="test")) == ["3.wav"]


def test_classes_that_differ_between_conversions():
    files("train/cat/1.png", "train/dog/2.png", "train/fox/3.png", "val/dog/4.png", "val/fox/5.png")
    spec = colsnap.convert("in/train", "all").spec
    with pytest.raises(SpecError, match="classes"):
        colsnap.convert("in/val", "all", mode="append")
    assert colsnap.convert("in/val", "all", mode="append", spec=spec)[3:]["label"].tolist() == [
        1,
        2,
    ]
    assert converted("in/val", spec={"label": "str"}) == [{"label": "dog"}, {"label": "fox"}]
    refused("in/val", SpecError, "fox", spec={"label": Column("int64", classes=["cat", "dog"])})


def test_a_readme_that_names_the_splits():
    files("seen/cat/1.png", "seen/dog/2.png", "new/dog/3.png", "cover.png")
    splits = "[{split: train, path: seen/**}, {split: test, path: new/**}, {split: x, path: x/*}]"
    put("in/README.md", f"---\nconfigs:\n- data_files: {splits}\n---\n")
    refused("in", UsageError, r"\['train', 'test', 'x'\]")
    for format in None, "images", "hub":
        assert converted("in", split="test", format=format) == [
            {"image": b"new/dog/3.png", "path": "new/dog/3.png", "label": 1}
        ]
    jsonl("in/new/metadata.jsonl", {"file_name": "dog/3.png", "n": 1})
    assert converted("in", split="test")[0]["n"] == 1
    assert list(labelled(split="train").values()) == ["cat", "dog"]


def test_metadata_for_only_some_folders_and_with_paths_of_its_own():
    files("a/1.png"), jsonl("in/a/metadata.jsonl", {"file_name": "1.png", "path": "old"})
    assert converted("in") == [{"image": b"a/1.png", "file_name": "a/1.png", "path": "old"}]
    files("b/2.png")
    refused("in", FormatError, "no metadata for 'b/2.png'")


def test_folders_of_data_files_are_no_classes():
    parquet("in/en/a", {"n": [1]}), parquet("in/fr/a", {"n": [1]})
    refused("in", FormatError, "holds the folder 'en'")


def test_a_spec_picks_columns_and_a_name_must_be_text():
    files("cat/1.png", "dog/1.png")
    assert converted("in", spec={"label": "uint8"}) == [{"label": 0}, {"label": 1}]
    put(os.fsdecode(b"in/cat/\xff.png"), "x")
    refused("in", FormatError, "is not UTF-8")


def test_links():
    files("cat/1.png"), put("elsewhere/2.png", "2")
    os.symlink("../elsewhere", "in/dog"), os.symlink("..", "in/cat/loop")
    assert labelled() == {"cat/1.png": "cat", "dog/2.png": "dog"}
    os.symlink("nowhere", "in/cat/lost.png")
    refused("in", NotFoundError, r"lost\.png")


@pytest.mark.parametrize("table", ["csv", "jsonl", "parquet"])
def test_metadata(table):
    files("a/1.wav", "b/2.wav", "unlisted.wav")
    rows = [{"file_name": "b/2.wav", "id": "007"}, {"file_name": "./a/1.wav", "id": "x"}]
    if table == "csv":
        put("in/metadata.csv", "file_name,id\nb/2.wav,007\na\\1.wav,x\n")
    elif table == "jsonl":
        jsonl("in/metadata.jsonl", *rows)
    else:
        parquet("in/metadata.parquet", {key: [row[key] for row in rows] for key in rows[0]})
    for workers in None, 0:
        assert converted("in", workers=workers) == [
            {"audio": b"b/2.wav", "path": "b/2.wav", "id": "007"},
            {"audio": b"a/1.wav", "path": "a/1.wav", "id": "x"},
        ]
        assert colsnap.open("ds").spec["audio"] == Column("audio")
    assert "b/2.wav" in CliRunner().invoke(main, ["head", "in"]).output


def test_metadata_with_splits():
    files("train/1.png", "test/2.png", "val/3.png")
    jsonl("in/train/metadata.jsonl", {"file_name": "1.png", "n": 1})
    jsonl("in/test/metadata.jsonl", {"file_name": "2.png", "n": 2.5})
    refused("in", UsageError, "holds the splits")
    assert converted("in", split="test") == [
        {"image": b"test/2.png", "path": "test/2.png", "n": 2.5}
    ]
    assert converted("in", split="val") == [{"image": b"val/3.png", "path": "val/3.png"}]
    refused("in", FormatError, "no metadata", split="all")
    Path("in/val/3.png").unlink()
    assert [e["n"] for e in converted("in", split="all")] == [2.5, 1]
    for file in Path("in").rglob("*.jsonl"):
        file.unlink()
    jsonl("in/metadata.jsonl", {"file_name": "test/2.png"}, {"file_name": "train/1.png"})
    assert list(labelled(split="train")) == ["train/1.png"]


def test_metadata_with_several_files_in_a_row():
    files("1.png", "2.png")
    first = {"file_names": ["1.png", "2.png"], "mask_file_name": "2.png"}
    jsonl("in/metadata.jsonl", first, {"file_names": [], "mask_file_name": None})
    assert converted("in") == [
        {"images": [b"1.png", b"2.png"], "paths": ["1.png", "2.png"]}
        | {"mask": b"2.png", "mask_path": "2.png"},
        {"images": [], "paths": [], "mask": None, "mask_path": None},
    ]


@pytest.mark.parametrize(
    "name",
    ["../secret.png", "a/../../secret.png", "..\\secret.png", "link.png", "whole", "file:///a.png"],
)
def test_no_name_leads_outside(name):
    files("1.png"), put("secret.png", "secret"), os.symlink("../secret.png", "in/link.png")
    name = os.path.abspath("secret.png") if name == "whole" else name
    jsonl("in/metadata.jsonl", {"file_name": "1.png"}, {"file_name": name})
    refused("in", FormatError, "row 2: .* leads outside")


def test_a_snapshot_in_the_hub_s_cache():
    (
        put("datasets--a/blobs/0f", "picture"),
        jsonl("datasets--a/snapshots/1/metadata.jsonl", {"file_name": "a.png"}),
    )
    os.symlink("../../blobs/0f", "datasets--a/snapshots/1/a.png")
    assert converted("datasets--a/snapshots/1") == [{"image": b"picture", "path": "a.png"}]


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ({"file_name": "2.png"}, NotFoundError, r"2\.png"),
        ({"file_name": 1.5}, FormatError, "expected the name of a file"),
        ({"name": "1.png"}, FormatError, "no column file_name"),
        ({"file_name": "1.png", "image": 1}, SpecError, "has a column 'image'"),
    ],
)
def test_metadata_that_does_not_fit(row, error, message):
    files("1.png"), jsonl("in/metadata.jsonl", row)
    refused("in", error, message)


def test_workers_go_on_and_see_a_changed_file():
    files(*(paths := [f"{'ab'[n // 20]}/{n:02}.png" for n in range(40)]))
    put("in/b/39.png", "")
    with pytest.raises(colsnap.CorruptError, match="is empty"):
        colsnap.convert("in", "ds", workers=0)
    kept = set(Path("ds/shards").iterdir())
    put("in/b/39.png", "mended"), put("in/a/00.png", "changed")
    ds = colsnap.convert("in", "ds", workers=1)
    assert ds[:]["image"] == [b"changed", *map(str.encode, paths[1:-1]), b"mended"]
    assert len(kept) == 2 and len(set(Path("ds/shards").iterdir()) - kept) == 2


def test_from_a_bucket(bucket):
    files(*(f"train/{'ab'[n % 2]}/{n}.png" for n in range(20)), "test/a/1.png")
    url, expected = uploaded(bucket, "in"), converted("in", split="train")
    bucket.requests.clear()
    assert converted(url, split="train", storage_options=bucket.options) == expected
    assert len(bucket.requests) < 20 + 40
    jsonl("in/test/metadata.jsonl", {"file_name": "a/1.png", "n": 1})
    found = converted(uploaded(bucket, "in"), split="test", storage_options=bucket.options)
    assert found == converted("in", split="test") and found[0]["n"] == 1
