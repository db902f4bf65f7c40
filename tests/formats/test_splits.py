"""What a source says of itself, in names and in a README, is honoured or checked."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import zstandard
from click.testing import CliRunner
from converting import converted, parquet, put, refused
from hypothesis import given
from hypothesis import strategies as st
from tf_support import tensorflow, tfrecords

import colsnap
from colsnap import CorruptError, FormatError, NotFoundError, UsageError
from colsnap.cli import main
from colsnap.engine.storage import locate
from colsnap.formats.base import streams

pytestmark = pytest.mark.usefixtures("in_a_folder")


def numbered(*paths):
    for number, path in enumerate(paths):
        parquet(f"in/{path}", {"n": [number]})


def numbers(source="in", **options):
    return [element["n"] for element in converted(source, **options)]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        (
            "data/train-00000-of-00001-0a1b2c3d4e.parquet",
            "data/test-00000-of-00001-5f6a7b8c.parquet",
        ),
        ("train.parquet", "test.parquet"),
        ("Cars_Train.parquet", "Cars_Test.parquet"),
        ("train/0.parquet", "test/0.parquet"),
        ("unit_test/train.parquet", "more_tests/test.parquet"),
        ("test/train.parquet", "test/test.parquet"),
        ("train/a-train.parquet", "train/a-test.parquet"),
        ("trainset.parquet", "TestData.parquet"),
        ("train/eval_1.parquet", "test/dev_ops.parquet"),
        ("plain_text/train2017/0.parquet", "plain_text/test2017/0.parquet"),
        ("eval_suite/train.parquet", "eval_suite/test.parquet"),
        ("cars-train.parquet-00000-of-00001", "cars-test.parquet-00000-of-00001"),
        ("c4-train.00000-of-00001.parquet", "c4-test.00000-of-00001.parquet"),
    ],
)
def test_splits_are_listed_and_chosen(train, test):
    numbered(train, test)
    put("in/README.md", "# Cars")
    for source in "in", "in/**/*.parquet*":
        refused(source, UsageError, r"splits \['test', 'train'\].*split=")
        refused(source, UsageError, "no split 'dev'", split="dev")
        assert (numbers(source, split="train"), numbers(source, split="test")) == ([0], [1])
    assert numbers(split="all") == [1, 0]
    listed = [f"in/{train}", f"in/{test}"]
    assert (numbers(listed), numbers(listed, split="test")) == ([0, 1], [1])


def test_splits_of_other_names():
    numbered(*(f"data/{name}-00000-of-00001.parquet" for name in ("train_sft", "train_gen", "val")))
    put("in/README.md", ""), put("in/figures/a.png", "x"), put("in/load.py", "")
    refused("in", UsageError, r"\['train_gen', 'train_sft', 'val'\]")
    assert (numbers(split="train_sft"), numbers(split="validation")) == ([0], [2])


def test_a_file_of_no_split_does_not_join_one():
    numbered("test.parquet", "rows-1.parquet", "rows-2.parquet")
    refused("in", UsageError, r"\['rows', 'test'\]")
    assert numbers(split="rows") == [1, 2]


def test_a_split_s_folder_outranks_the_names_in_it():
    numbered("train/cat.parquet", "train/test_tube.parquet", "test/test_tube.parquet")
    assert numbers(split="train") == numbers("in/train", split="all") == [0, 1]


def test_an_underscore_hides_no_file_like_the_others():
    put("in/_a7.jsonl", '{"n": 0}'), put("in/b3.jsonl", '{"n": 1}')
    put("in/_SUCCESS", ""), put("in/_info.json", "{}")
    assert numbers() == numbers("in/*") == [0, 1]


def test_words_that_are_no_splits():
    numbered("latest.parquet", "trains.parquet")
    assert numbers() == [0, 1]
    refused("in", UsageError, "has no splits", split="test")
    refused(colsnap.open("ds").to_arrow(), UsageError, "has no splits", split="test")


def test_partitions_are_columns_and_can_choose():
    numbered("split=train/kind=unit_test/0.parquet", "split=test/kind=a/0.parquet")
    assert [e["split"] for e in converted("in")] == ["test", "train"]
    assert numbers(split="train") == [0]


def test_the_commands_take_a_split():
    numbered("train.parquet", "test.parquet")
    for command in ["info"], ["head"], ["preview", "-o", "-"], ["convert", "out"]:
        args = [command[0], "in", *command[1:]]
        assert "--split" in CliRunner().invoke(main, args).output
        assert (
            CliRunner().invoke(main, [*args, "--split", "test", "--format", "parquet"]).exit_code
            == 0
        )
    assert "does not apply" in CliRunner().invoke(main, ["head", "out", "--split", "test"]).output


@pytest.mark.parametrize("first", [0, 1])
def test_a_missing_shard_is_named(first):
    numbered(*(names := [f"part-{first + n:05}-of-00003.parquet" for n in range(3)]))
    assert numbers() == [0, 1, 2]
    Path("in", names[1]).unlink()
    for source in "in", "in/*.parquet", "i?":
        refused(source, NotFoundError, f"lacks '{names[1]}'")
    assert numbers([f"in/{names[0]}", f"in/{names[2]}"]) == [0, 2]
    assert numbers(f"in/part-0000[{first}{first + 2}]-*") == [0, 2]


def test_only_the_shards_of_the_chosen_split_must_be_there():
    numbered("train-00000-of-00002.parquet", "test-00000-of-00001.parquet")
    assert numbers(split="test") == [1]
    refused("in", NotFoundError, "train-00001-of-00002", split="train")


def test_shards_left_by_an_earlier_run_are_refused():
    numbered("a-0-of-1.parquet", "a-0-of-2.parquet", "a-1-of-2.parquet")
    refused("in", CorruptError, "two runs")


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "npy", "npz", "tar", "array_record", "png"])
def test_an_empty_file_of_a_format_that_has_none(suffix):
    put(f"in/a.{suffix}", "")
    refused(f"in/a.{suffix}", CorruptError, "is empty")
    refused("in", CorruptError, "is empty")


def test_an_unknown_file_and_a_wrong_option():
    put("a.xyz", bytes(range(256)))
    refused(
        "a.xyz", FormatError, "unknown format. colsnap reads TFRecord.*WebDataset.*TFDS.*images"
    )
    refused("a.xyz", UsageError, "format must be one of", format="xyz")
    refused("a.xyz", CorruptError, "damaged", format="parquet")
    put("b.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    refused("b.parquet", FormatError, "Git LFS pointer")
    numbered("a.parquet")
    refused("in", UsageError, "delimiter applies to .* not to Parquet", delimiter=";")


CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: [a.parquet, more/*]
  - split: holdout
    path: {path}
- config_name: other
  data_files: other/*
dataset_info:
  splits:
  - name: train
    num_examples: {count}
---
# Cars
"""


def test_a_readme_that_lists_files_and_counts():
    numbered("a.parquet", "more/b.parquet", "c.parquet", "other/d.parquet")
    put("in/README.md", CARD.format(path="c.parquet", count=2))
    refused("in", UsageError, r"\['train', 'holdout'\]")
    assert (numbers(split="train"), numbers(split="holdout")) == ([0, 1], [2])
    assert (
        numbers(split="holdout", format="parquet") == numbers(split="holdout", format="hub") == [2]
    )
    put("in/README.md", CARD.format(path="../in/c.parquet", count=3))
    refused("in", CorruptError, "states 3 elements, but the files have 2", split="train")
    refused("in", FormatError, "leads outside", split="holdout")
    parquet("secret.parquet", {"n": [9]}), Path("in/link").symlink_to("../secret.parquet")
    put("in/README.md", CARD.format(path="link", count=2))
    refused("in", FormatError, "leads outside", split="holdout")
    put("in/README.md", CARD.format(path="[", count=3))
    refused("in", CorruptError, "README.md' is damaged")


def test_a_count_that_only_reading_can_check():
    put("in/a.parquet", tfrecords([b"a"])), put("in/more/b", tfrecords([b"b"]))
    put("in/README.md", CARD.format(path="c", count=3))
    refused("in", CorruptError, "states 3 elements, but has 2", split="train")
    with pytest.raises(CorruptError, match="states 3 elements, but has 2"):
        colsnap.convert("in", "ds", split="train", workers=0)
    assert not Path("ds/versions").exists() or not list(Path("ds/versions").iterdir())


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "n,label\n1,1\n2,0\n"),
        ("a.csv", "n,label\n1,bad\n2,good\n"),
        ("a.jsonl", '{"n": 1, "label": "bad"}\n{"n": 2, "label": "good"}'),
    ],
)
def test_class_names_in_a_readme(name, text, workers):
    label = "{name: label, dtype: {class_label: {names: {'0': good, '1': bad}}}}"
    about = f"configs: [{{data_files: {name}}}]\ndataset_info: {{features: [{label}]}}"
    put("in/README.md", f"---\n{about}\n---\n"), put(f"in/{name}", text)
    assert converted("in", workers=workers) == [{"n": 1, "label": 1}, {"n": 2, "label": 0}]
    assert colsnap.open("ds").spec["label"].classes == ("good", "bad")
    put(f"in/{name}", text.replace("good", "fair").replace("2,0", "2,5"))
    refused("in", colsnap.SpecError, "fair|the label 5")


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,day,n,x\n12,03/04/2020,300,1\n13,05/06/2020,4,2\n"),
        (
            "a.jsonl",
            '{"id": "12", "day": "03/04/2020", "n": 300, "x": 1}\n'
            '{"id": "13", "day": "05/06/2020", "n": 4, "x": 2}',
        ),
    ],
)
def test_types_in_a_readme_are_honoured_or_checked(name, text, workers):
    def describe(**types):
        features = ", ".join(f"{{name: {key}, dtype: {dtype}}}" for key, dtype in types.items())
        about = f"configs: [{{data_files: {name}}}]\ndataset_info: {{features: [{features}]}}"
        put("in/README.md", f"---\n{about}\n---\n")

    put(f"in/{name}", text)
    describe(id="string", day="string", n="int16", x="float32")
    assert converted("in", workers=workers)[0] == {
        "id": "12",
        "day": "03/04/2020",
        "n": 300,
        "x": 1,
    }
    assert list(map(str, colsnap.open("ds").spec.values())) == ["str", "str", "int16", "float32"]
    describe(day="string", n="int8")
    refused("in", colsnap.SpecError, "column 'n'.*int8")


def test_lists_of_numbers_in_a_readme():
    about = "configs: [{data_files: a.jsonl}]\ndataset_info: {features: [{name: x, list: int32}]}"
    put("in/README.md", f"---\n{about}\n---\n"), put("in/a.jsonl", '{"x": [1, 2]}\n{"x": []}')
    assert [row["x"] for row in converted("in")] == [[1, 2], []]
    assert colsnap.open("ds").spec["x"] == colsnap.Column("int32", (None,))


@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_lists_of_examples_are_kept_as_bytes(with_context, names):
    train = tensorflow().train
    feature = train.Feature(int64_list=train.Int64List(value=[1]))
    example = train.Example(features=train.Features(feature=dict.fromkeys(names, feature)))
    field = bytes([example.ByteSize()]) + example.SerializeToString()
    records = [(b"\x0a" + field) * count + (b"\x12" + field) * with_context for count in (2, 1)]
    put("ranking", tfrecords(records))
    assert converted("ranking") == records
    put("mixed", tfrecords([example.SerializeToString(), *records]))
    refused("mixed", FormatError, "no Example")


@given(
    st.lists(st.integers(0, 20_000), min_size=1, max_size=4), st.integers(1, 30_000), st.booleans()
)
def test_compressed_streams(tmp_path_factory, sizes, step, is_zstd):
    pieces = [np.random.default_rng(size).integers(0, 9, size, "uint8").tobytes() for size in sizes]
    packed = b"".join(map(zstandard.compress if is_zstd else gzip.compress, pieces))
    put(path := tmp_path_factory.getbasetemp() / "packed", packed)
    stream = streams.open_contents(locate(path))
    assert bytes(stream.read(step)) + stream.as_file().read() == b"".join(pieces)
    put(path, packed[:-1])
    with pytest.raises(CorruptError, match="cut short"):
        streams.open_contents(locate(path)).as_file().read()
