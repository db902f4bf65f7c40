"""Hugging Face's datasets in, and files out that it loads, all against the real library."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import exact, listed

import colsnap
from colsnap import Column

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.usefixtures("in_a_folder")

CHATS = [
    [{"role": "user", "content": "hi\nthere"}],
    [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "bot", "content": None},
    ],
]


@pytest.fixture
def hf(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return pytest.importorskip("datasets")


def png(shade):
    Image.new("L", (3, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def convert(source, **options):
    return colsnap.convert(source, "ds", mode="overwrite", **options)


def refused(source, error, message, **options):
    with pytest.raises(error, match=message):
        colsnap.convert(source, "refused", **options)
    assert not Path("refused").exists()


def saved(dataset, name="saved"):
    dataset.save_to_disk(name)
    return name


def as_parquet(dataset, name="data.parquet"):
    dataset.to_parquet(name)
    return name


ROUTES = {
    "object": lambda dataset: dataset,
    "iterable": lambda dataset: dataset.to_iterable_dataset(),
    "saved": saved,
    "parquet": as_parquet,
}


def labelled(hf, names):
    features = hf.Features(label=hf.ClassLabel(names=names))
    return hf.Dataset.from_dict({"label": range(len(names))}, features)


@pytest.mark.parametrize("route", ROUTES)
def test_features_become_columns_that_say_what_they_are(hf, route):
    for shade in range(3):
        Path(f"{shade}.png").write_bytes(png(shade))
    paths = [str(Path(f"{shade}.png").absolute()) for shade in range(3)]
    label = hf.ClassLabel(names=["cat", "dog"])
    features = hf.Features(
        image=hf.Image(),
        images=hf.List(hf.Image()),
        label=label,
        tags=hf.List(label),
        chat=hf.List({"role": hf.Value("string"), "content": hf.Json()}),
        extra={"n": hf.Value("int32"), "any": hf.Json()},
        text=hf.Json(),
        inner={"image": hf.Image(), "label": label},
        boxes=hf.Array2D((None, 2), "float32"),
    )

    def rows(files):
        return [
            {
                "image": None if i == 1 else files[i],
                "images": files[:i],
                "label": i - 1,
                "tags": [1] * i,
                "chat": CHATS[i % 2],
                "extra": None if i == 2 else {"n": i, "any": {"a": [i, "b"]}},
                "text": ["a b", 5, None][i],
                "inner": {"image": files[i], "label": 1},
                "boxes": [[i, 0.5]] * (i + 1),
            }
            for i in range(3)
        ]

    ds = convert(ROUTES[route](hf.Dataset.from_list(rows(paths), features).select([2, 0, 1])))
    assert listed(ds) == [rows([png(shade) for shade in range(3)])[i] for i in (2, 0, 1)]
    assert ds.spec == {
        "image": Column("image", optional=True),
        "images": Column("image", (None,)),
        "label": Column("int64", classes=["cat", "dog"]),
        "tags": Column("int64", (None,), classes=["cat", "dog"]),
        "chat": Column("json"),
        "extra": Column("json", optional=True),
        "text": Column("json", optional=True),
        "inner": {"image": Column("image"), "label": Column("int64", classes=["cat", "dog"])},
        "boxes": Column("float32", (None, 2)),
    }


@pytest.mark.parametrize("route", ROUTES)
def test_a_chat_set_with_mixed_content_gives_what_iterating_gives(hf, route):
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in CHATS))
    theirs = hf.Dataset.from_json("chat.jsonl", cache_dir="cache")
    assert "Json" in repr(theirs.features)
    assert list(convert(ROUTES[route](theirs))) == list(theirs) == [{"messages": c} for c in CHATS]


def test_audio_and_video_are_left_encoded_and_a_spec_may_keep_their_paths(hf):
    Path("a.wav").write_bytes(b"RIFF")
    files = [{"bytes": None, "path": "a.wav"}, {"bytes": b"x", "path": "b.wav"}]
    neither = hf.Dataset.from_dict({"a": [*files, {"bytes": None, "path": None}] * 3})
    assert convert(neither.cast_column("a", hf.Audio()))[:] == {"a": [b"RIFF", b"x", None] * 3}
    theirs = hf.Dataset.from_dict({"a": files, "v": files})
    theirs = theirs.cast_column("a", hf.Audio()).cast_column("v", hf.Video())
    ds = convert(theirs)
    assert ds.spec == {"a": Column("audio"), "v": Column("video")}
    assert ds[:] == {"a": [b"RIFF", b"x"], "v": [b"RIFF", b"x"]}
    ds = convert(theirs, spec={"a": {"bytes": bytes, "path": str}})
    assert ds[0] == {"a": {"bytes": b"RIFF", "path": "a.wav"}}
    Path("a.wav").unlink()
    refused(theirs, colsnap.SpecError, "a.wav")


def test_tags_that_a_map_has_masked_convert(hf):
    features = hf.Features(tags=hf.List(hf.ClassLabel(names=["O", "PER"])))
    theirs = hf.Dataset.from_dict({"tags": [[1, 0]]}, features)
    ds = convert(theirs.map(lambda row: {"tags": [-100, *row["tags"]]}))
    assert (ds.spec["tags"].classes, listed(ds)) == (("O", "PER"), [{"tags": [-100, 1, 0]}])


def test_a_path_in_a_file_never_leads_outside_the_source(hf):
    Path("private.png").write_bytes(png(0))
    Path("source").mkdir()
    Path("source/link.png").symlink_to("../private.png")
    schema = hf.Features(image=hf.Image()).arrow_schema
    for path in ("../private.png", str(Path("private.png").absolute()), "link.png"):
        table = pa.Table.from_pylist([{"image": {"bytes": None, "path": path}}], schema)
        pq.write_table(table, "source/a.parquet")
        for source in ("source/a.parquet", table):
            refused(source, colsnap.SpecError, "in place of a file's bytes")


def test_formats_and_transforms_are_honoured(hf):
    theirs = hf.Dataset.from_dict({"a": [1, 2], "b": ["x", "y"]})
    narrow = theirs.with_format("numpy", columns=["a"])
    assert list(convert(narrow)) == list(convert(saved(narrow))) == [{"a": 1}, {"a": 2}]
    assert list(convert(theirs.with_format(columns=["a"], output_all_columns=True))) == list(theirs)
    halves = hf.Dataset.from_dict({"a": [[0.1]]}).with_format("numpy", dtype="float16")
    assert exact(convert(halves)[0]) == exact(halves[0]) == exact({"a": np.float16([0.1])})
    refused(saved(halves, "halves"), colsnap.FormatError, "format with options")
    doubled = theirs.with_transform(lambda batch: {"c": [2 * a for a in batch["a"]]})
    assert list(convert(doubled)) == [{"c": 2}, {"c": 4}]
    with colsnap.Writer("direct") as writer, pytest.raises(colsnap.SpecError, match="transform"):
        writer.write_batch(doubled)


def test_a_stream_gives_what_iterating_gives(hf):
    def rows():
        for i in range(70):
            yield {"n": i, "chat": CHATS[i == 69], "image": Image.new("L", (3, 2), i)}

    chat = hf.List({"role": hf.Value("string"), "content": hf.Json()})
    features = hf.Features(n=hf.Value("int64"), chat=chat, image=hf.Image())
    for given in (None, features):
        stream = hf.IterableDataset.from_generator(rows, given).filter(lambda row: row["n"] != 3)
        for theirs in (stream, stream.map(lambda row: {"n": -row["n"]}), stream.skip(60)):
            ds = convert(theirs)
            assert ds.spec["image"] == Column("image")
            for mine, row in zip(ds, theirs, strict=True):
                assert Image.open(io.BytesIO(mine["image"])).tobytes() == row["image"].tobytes()
                assert (mine["n"], mine["chat"]) == (row["n"], row["chat"])
    uneven = hf.IterableDataset.from_generator(lambda: iter([{"a": 1}, {"a": 2, "b": 3}]))
    refused(uneven, colsnap.SpecError, "element 1 has the keys")
    spec = {"a": int, "b": Column(int, optional=True)}
    assert list(convert(uneven, spec=spec)) == [{"a": 1, "b": None}, {"a": 2, "b": 3}]


def test_a_stream_of_arrays_keeps_their_shape(hf):
    grid, features = np.ones((2, 3), "float32"), hf.Features(x=hf.Array2D((2, 3), "float32"))
    stream = hf.IterableDataset.from_generator(lambda: iter([{"x": grid}]), features)
    assert exact(convert(stream)[0]) == exact({"x": grid})


def test_a_spec_appends_to_the_columns_that_the_last_release_made(hf):
    features = hf.Features(j=hf.Json(), chat=hf.List({"j": hf.Json()}), all=hf.List(hf.Image()))
    row = {"j": [1], "chat": [{"j": [2]}], "all": [{"bytes": png(0), "path": "a.png"}]}
    theirs = hf.Dataset.from_list([row], features)
    chat = pa.list_(pa.struct({"j": pa.string()}))
    stored = {"j": Column(str), "chat": Column(chat), "all": Column(theirs.data["all"].type)}
    colsnap.convert(theirs, "old", spec=stored)
    ds = colsnap.convert(saved(theirs), "old", mode="append", spec=stored)
    assert list(ds) == [row | {"j": "[1]", "chat": [{"j": "[2]"}]}] * 2

    with colsnap.Writer("values") as writer:
        writer.write({"chat": [{"j": "hi"}]})
        writer.write_batch(theirs.select_columns("chat"))
    assert colsnap.open("values")[:]["chat"] == [[{"j": "hi"}], row["chat"]]

    colsnap.write("text", [{"j": "[1]"}])
    with pytest.raises(colsnap.SpecError, match="str so far, and now JSON"):
        colsnap.convert(theirs, "text", mode="append", columns=["j"])
    assert colsnap.convert(theirs, "text", mode="append", spec={"j": "json"})[:]["j"] == [
        "[1]",
        [1],
    ]


def test_splits_are_never_mixed(hf):
    parts = {name: hf.Dataset.from_dict({"n": [n]}) for n, name in enumerate(["train", "test"])}
    streams = hf.IterableDatasetDict({k: v.to_iterable_dataset() for k, v in parts.items()})
    for source in (hf.DatasetDict(parts), streams, saved(hf.DatasetDict(parts))):
        refused(source, colsnap.UsageError, r"splits \['train', 'test'\]")
        refused(source, colsnap.UsageError, "no split 'extra'", split="extra")
        assert list(convert(source, split="test")) == [{"n": 1}]
        assert list(convert(source, split="all")) == [{"n": 0}, {"n": 1}]
    assert list(convert("saved/test")) == list(convert(hf.DatasetDict(only=parts["test"])))


def test_a_saved_folder_is_read_as_its_state_says(hf):
    features = hf.Features(
        label=hf.ClassLabel(names=["no", "yes"]), grid=hf.Array2D((1, 2), "int16")
    )
    rows = [{"label": i % 2, "grid": [[i, 0]]} for i in range(12)]
    shuffled = hf.Dataset.from_list(rows, features).shuffle(0, keep_in_memory=True)
    shuffled.save_to_disk("saved", num_shards=12)
    Path("saved/cache-0123.arrow").write_bytes(next(Path("saved").glob("data-*")).read_bytes())
    assert listed(ds := convert("saved")) == list(shuffled)
    assert str(ds.spec["grid"]) == "int16[1, 2]"
    assert ds.metadata["huggingface"]["info"]["features"]["label"]["names"] == ["no", "yes"]

    # Without the library, its extension types are only metadata.
    subprocess.run([sys.executable, "-m", "colsnap", "convert", "saved", "bare"], check=True)
    assert (colsnap.open("bare").spec, listed(colsnap.open("bare"))) == (ds.spec, listed(ds))

    state = json.loads(Path("saved/state.json").read_text())
    state["_data_files"].reverse()
    Path("saved/state.json").write_text(json.dumps(state))
    assert listed(convert("saved")) == list(hf.load_from_disk("saved")) == list(shuffled)[::-1]
    file = Path("saved", state["_data_files"][3]["filename"])
    file.write_bytes(file.read_bytes()[:-8])
    refused("saved", colsnap.CorruptError, "data-00008.* is cut short")
    file.unlink()
    refused("saved", colsnap.NotFoundError, "data-00008")
    Path("saved/state.json").write_text('{"_data_files": [{"filename": "../other"}]}')
    refused("saved", colsnap.CorruptError, "within its own folder")


@pytest.mark.parametrize("within_dicts", [False, True])
def test_cats_never_become_dogs(hf, within_dicts):
    def part(*names):
        if not within_dicts:
            return labelled(hf, list(names))
        features = hf.Features(objects=hf.List({"label": hf.ClassLabel(names=list(names))}))
        return hf.Dataset.from_dict({"objects": [[{"label": 1}]]}, features)

    parts = [part("cat", "dog"), part("dog", "fox"), part("cat", "dog", "fox")]
    files = [as_parquet(one, f"{number}.parquet") for number, one in enumerate(parts)]
    refused(files[:2], colsnap.SpecError, "'cat', 'dog'.*'dog', 'fox'")
    first, second, _ = (colsnap.convert(file, file[0]) for file in files)
    for join in (
        lambda: colsnap.convert(parts[1], "0", mode="append"),
        lambda: colsnap.convert(files[1], "0", mode="append", workers=1),
        lambda: colsnap.write("0", second, mode="append"),
        lambda: colsnap.concat([first, second]),
        lambda: colsnap.mix([first, second], [1, 1]),
    ):
        with pytest.raises(colsnap.Error, match="'dog', 'fox'"):
            join()
    assert colsnap.open("0").version == 1
    if within_dicts:
        refused(files[::2], colsnap.SpecError, "'cat', 'dog', 'fox'")
        return
    renumbered = colsnap.write("copy", second, spec=colsnap.open("2").spec)
    for ds in (convert(files[::2]), colsnap.convert(files[0], "2", mode="append"), renumbered):
        noted = ds.metadata["huggingface"]["info"]["features"]["label"]["names"]
        assert noted == list(ds.spec["label"].classes) == ["cat", "dog", "fox"]


def load(hf, file):
    format = Path(file).suffix[1:]
    return hf.load_dataset(format, data_files=file, split="train", cache_dir="cache")


def test_datasets_loads_an_export_with_its_features(hf):
    file, label = "out.parquet", hf.ClassLabel(names=["cat", "dog"])
    columns = {
        "image": (Column("image", optional=True), png(7), hf.Image()),
        "images": (Column("image", (None,)), [png(7)], hf.List(hf.Image())),
        "audio": (Column("audio"), b"RIFF", hf.Audio()),
        "video": (Column("video"), b"mp4", hf.Video()),
        "label": (Column("int8", classes=label.names), 1, label),
        "tags": (Column("int16", (None,), classes=label.names), [0, -1], hf.List(label)),
        "chat": (Column("json"), CHATS[1], hf.Json()),
        "word": (Column("json", optional=True), "5", hf.Json()),
        "vector": (
            Column("float32", (3,), optional=True),
            [1, 2, 3],
            hf.List(hf.Value("float32"), 3),
        ),
        "grid": (
            Column("uint8", (2, 1), optional=True),
            [[1], [2]],
            hf.List(hf.List(hf.Value("uint8"), 1), 2),
        ),
        "boxes": (Column("int8", (None, 2)), [[1, 2]], hf.List(hf.List(hf.Value("int8"), 2))),
        "any": (Column("int64", (None, None)), [[1, 2]], hf.List(hf.List(hf.Value("int64")))),
        "text": (Column("str"), "a", hf.Value("large_string")),
    }
    spec, row, features = ({key: c[at] for key, c in columns.items()} for at in range(3))
    for nested in (spec, row, features):
        nested["inner"] = {key: nested[key] for key in ("label", "grid", "text", "chat", "vector")}
    rows = [row, row | {"image": None, "word": None, "vector": None, "grid": None}]
    ds = colsnap.write("source", rows, spec=spec, metadata={"by": "me"})
    colsnap.export(ds, file)

    theirs = load(hf, file)
    assert theirs.features == hf.Features(features)
    assert theirs.with_format("arrow")[0]["audio"].to_pylist() == [{"bytes": b"RIFF", "path": None}]
    for found, given in zip(theirs.remove_columns(["audio", "video"]), rows, strict=True):
        images = [*found.pop("images"), *filter(None, [found.pop("image")])]
        assert [image.getpixel((0, 0)) for image in images] == [7] * (2 if given["image"] else 1)
        assert found == {key: given[key] for key in found}

    back = convert(file)
    assert (back.spec, back.metadata, exact(back[:])) == (ds.spec, ds.metadata, exact(ds[:]))
    assert listed(convert(theirs)) == listed(ds)


def test_datasets_loads_an_export_of_embeddings_alone(hf):
    vectors = np.random.default_rng(0).random((3, 768), "float32")
    colsnap.export(colsnap.write("source", [{"v": v} for v in vectors]), "out.parquet")
    theirs = load(hf, "out.parquet")
    assert theirs.features == hf.Features(v=hf.List(hf.Value("float32"), 768))
    assert theirs[:]["v"] == vectors.tolist()


def test_features_that_no_spec_can_name_survive_an_export(hf):
    label = hf.ClassLabel(names=["cat", "dog"])
    objects, grid = hf.List({"label": label}), hf.Array2D((None, 2), "int16")
    features = hf.Features(objects=objects, inner={"objects": objects, "grid": grid})
    row = {"objects": [{"label": 1}]}
    theirs = hf.Dataset.from_list([row | {"inner": row | {"grid": [[1, 2]]}}], features)
    colsnap.export(ds := convert(theirs), "out.parquet")
    again = load(hf, "out.parquet")
    assert (again.features, list(again)) == (features, list(theirs))
    back = convert("out.parquet")
    assert (back.spec, back.metadata, listed(back)) == (ds.spec, ds.metadata, listed(ds))


def test_pandas_and_arrow_read_exported_tensors_while_datasets_is_imported(hf):
    pandas = pytest.importorskip("pandas")
    grids = np.arange(12).reshape(3, 2, 2)
    ds = colsnap.write("source", [{"x": grid} for grid in grids])
    colsnap.export(ds, "out.parquet")
    assert np.array_equal(list(map(np.stack, pandas.read_parquet("out.parquet")["x"])), grids)
    colsnap.export(ds, "out.arrow")
    assert pa.ipc.open_file("out.arrow").read_all().equals(ds.to_arrow(), check_metadata=True)


def test_exported_tensors_come_back_through_polars(hf):
    polars = pytest.importorskip("polars")
    ds = colsnap.write("source", [{"x": np.full((2, 3), i)} for i in range(3)])
    colsnap.export(ds, "out.parquet")
    assert exact(convert(polars.read_parquet("out.parquet"))[:]) == exact(ds[:])


def test_a_shape_that_lists_cannot_tell_survives_an_export(hf):
    ds = colsnap.write("source", [{"x": np.ones((0, 5))}, {"x": np.ones((1, 2))}])
    colsnap.export(ds, "out.parquet")
    assert exact(convert("out.parquet")[:]) == exact(ds[:])
    assert load(hf, "out.parquet")[0] == {"x": {"data": [], "shape": [0, 5]}}
