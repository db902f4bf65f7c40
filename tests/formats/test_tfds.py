"""TFDS folders and ArrayRecord files, against the libraries that write them."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from converting import converted, put, refused, sample, uploaded
from tf_support import tensorflow

import colsnap
from colsnap import Column, CorruptError, FormatError, NotFoundError, UsageError

pytestmark = pytest.mark.usefixtures("in_a_folder")


def test_a_folder_of_an_earlier_release():
    shutil.copytree(sample("tfds-mnist"), "mnist/3.0.1", copy_function=shutil.copyfile)
    refused("mnist", UsageError, r"\['train', 'test'\]")
    refused("mnist", NotFoundError, r"mnist-train\.tfrecord-00000-of-00001", split="train")
    ds = colsnap.convert("mnist", "ds", split="test")
    assert ds.spec == {"image": Column("image"), "label": Column("int64", classes=[*"0123456789"])}
    assert len(ds) == 10_000 and ds[-1]["image"].startswith(b"\x89PNG")
    assert np.bincount(ds[:]["label"])[:3].tolist() == [980, 1135, 1032]
    backwards = {"label": Column("int64", classes=[*"9876543210"])}
    renumbered = colsnap.convert("mnist", "backwards", split="test", spec=backwards)
    assert (renumbered[:]["label"] == 9 - ds[:]["label"]).all()
    info = Path("mnist/3.0.1/dataset_info.json")
    put(info, info.read_text().replace('"10000"', '"10001"'))
    refused("mnist", CorruptError, "has 10,000 examples, but .* says 10,001", split="test")
    put(info, "{}[")
    refused("mnist", CorruptError, r"dataset_info\.json' is damaged")


def features_and_examples(tfds):
    f, rng = tfds.features, np.random.default_rng(0)

    def numbers(*shape, dtype="float32"):
        return rng.integers(0, 200, shape).astype(dtype)

    kinds = {
        "image": (f.Image(shape=(None, 4, 3)), lambda n: numbers(n + 1, 4, 3, dtype="uint8")),
        "depth": (f.Image(shape=(2, 2, 1), dtype=np.float32), lambda n: numbers(2, 2, 1) / 7),
        "video": (f.Video(shape=(None, 2, 2, 3)), lambda n: numbers(n + 1, 2, 2, 3, dtype="uint8")),
        "label": (f.ClassLabel(names=["dog", "cat"]), lambda n: n - 1),
        "text": (f.Text(), lambda n: "é" * n),
        "raw": (f.Scalar(np.str_), lambda n: b"\xff" * n),
        "flag": (np.bool_, lambda n: n > 0),
        "big": (np.uint64, lambda n: 2**63 + n),
        "half": (f.Tensor(shape=(2, None), dtype=np.float16), lambda n: numbers(2, n, dtype="f2")),
        "exact": (f.Tensor(shape=(None,), dtype=np.float64, encoding="bytes"), rng.random),
        "any": (
            f.Tensor(shape=(None, None), dtype=np.int16, encoding="zlib"),
            lambda n: numbers(n, 2, dtype="int16"),
        ),
        "sound": (f.Audio(), lambda n: numbers(n, dtype="int64")),
        "pair": (f.Translation(["en", "de"]), lambda n: {"en": "a", "de": "b"}),
        "pairs": (f.TranslationVariableLanguages(["en", "de"]), lambda n: {"en": ["a"] * (n + 1)}),
        "objects": (
            f.Sequence({"box": f.BBoxFeature(), "a/b": f.ClassLabel(names=["x", "y"])}),
            lambda n: [{"box": f.BBox(0.0, 0.25, 0.5, 1.0), "a/b": "y"}] * n,
        ),
        "lists": (f.Sequence(f.Sequence(np.int32)), lambda n: [[1] * k for k in range(n + 1)]),
        "words": (f.Sequence(f.Sequence(f.Text())), lambda n: [["a"] * k for k in range(n + 1)]),
        "steps": (
            f.Sequence(f.Tensor(shape=(2,), dtype=np.uint8, encoding="zlib")),
            lambda n: list(numbers(n + 1, 2, dtype="uint8")),
        ),
    }
    examples = [{name: make(n) for name, (_, make) in kinds.items()} for n in range(3)]
    return f.FeaturesDict({name: feature for name, (feature, _) in kinds.items()}), examples


def prepare(tfds, features, examples, file_format):
    class Things(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": enumerate(examples), "extra": enumerate(examples[:1])}

        def _generate_examples(self):
            raise NotImplementedError

    builder = Things(data_dir="tfds", file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=1, try_download_gcs=False)
    )
    return builder


def plain(value):
    """A value of TensorFlow's or ours, as lists."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    value = value.to_list() if hasattr(value, "to_list") else value
    value = value.numpy() if hasattr(value, "numpy") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bytes) and value.startswith(b"\x89PNG"):
        return np.asarray(pytest.importorskip("PIL.Image").open(io.BytesIO(value))).tolist()
    return value.encode() if isinstance(value, str) else value


@pytest.fixture
def tfds(monkeypatch):
    tensorflow()
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_every_kind_of_feature(tfds, file_format):
    features, examples = features_and_examples(tfds)
    builder = prepare(tfds, features, examples, file_format)
    expected = [
        plain(features.deserialize_example(features.serialize_example(e))) for e in examples
    ]
    for workers in None, 0:
        ds = colsnap.convert(
            builder.data_dir, "ds", split="train", workers=workers, mode="overwrite"
        )
        assert list(map(plain, ds)) == expected
    assert ds.spec["label"].classes == ("dog", "cat")
    assert ds.spec["objects"]["a/b"] == Column("int64", (None,), classes=["x", "y"])
    assert (str(ds.spec["half"]), str(ds.spec["video"])) == ("float16[2, ?]", "image[?]")
    assert converted("tfds/things", split="extra", columns="flag") == [{"flag": False}]


def test_optional_and_unknown_features(tfds):
    optional = tfds.features.Tensor(shape=(2,), dtype=np.int32, optional=True)
    features = tfds.features.FeaturesDict({"a": optional, "b": np.int8})
    examples = [{"a": None, "b": 1}, {"a": [1, 2], "b": 2}]
    folder = Path(prepare(tfds, features, examples, "tfrecord").data_dir)
    assert converted(folder, split="train") == examples
    refused(f"{folder}/*.tfrecord*", UsageError, r"\['extra', 'train'\]")
    described = json.loads((folder / "features.json").read_text())
    described["featuresDict"]["features"]["a"]["pythonClassName"] = "mine.Tensor"
    put(folder / "features.json", json.dumps(described))
    refused(folder, FormatError, r"'a' is a 'mine\.Tensor'", split="train")
    assert converted(folder, split="train", columns="b") == [{"b": 1}, {"b": 2}]


def array_record(path, records):
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter
    Path(path).parent.mkdir(exist_ok=True)
    file = writer(path, "group_size:7")
    for record in records:
        file.write(record)
    file.close()


def test_array_records_of_another_program():
    library = pytest.importorskip("array_record.python.array_record_module")
    files = sorted(sample("arrayrecord").iterdir())
    expected = [r for file in files for r in library.ArrayRecordReader(str(file)).read_all()]
    assert converted(sample("arrayrecord")) == expected and expected


def test_array_records_and_their_damage(monkeypatch):
    records = [np.random.default_rng(n).bytes(n) for n in range(300)]
    array_record("in/0", records), array_record("in/1", [])
    assert converted("in") == converted("in", workers=0) == records
    data = Path("in/0").read_bytes()
    for bad in data[:-70_000], data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]:
        put("bad", bad)
        refused("bad", CorruptError, "bad' is damaged")
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    refused("in", UsageError, r"colsnap\[arrayrecord\]")


def test_array_records_from_a_bucket(bucket):
    array_record("in/0", [b"a", b"b"])
    assert converted(uploaded(bucket, "in"), storage_options=bucket.options) == [b"a", b"b"]
