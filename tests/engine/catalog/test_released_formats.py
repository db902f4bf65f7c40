"""Datasets as each format version wrote them. Never write these again: add a new folder instead."""

import json
import math
import shutil
from itertools import islice
from pathlib import Path

import histories
import numpy as np
import pytest
import second_reader
from samples import KINDS, Box, assert_holds

import colsnap
from colsnap import Column
from colsnap.dataset import source_of

DATA = Path(__file__).parents[2] / "released"
CODECS = [None, "zstd", "snappy"]


class Counting:
    """Stands in for a NumPy generator, whose numbers may change between releases."""

    def integers(self, low, high, size, dtype):
        count = math.prod(np.atleast_1d(size))
        return (np.arange(count) ** 2 % (high - low) + low).astype(dtype).reshape(size)


def element(i):
    plain = {kind: make(Counting(), i) for kind, make in KINDS.items() if kind != "large"}
    optional = {kind: None if i < 4 or i % 3 == 0 else value for kind, value in plain.items()}
    return {"plain": plain, "optional": optional, "nest": Box((np.int8(i),), {7: np.True_})}


def lines():
    return [
        f"{i % 97} bottles of the same old thing stand on wall {i % 13}. " * 6 for i in range(900)
    ]


def pet(i):
    """An element whose columns say what they mean. Each tenth has a row that is cut into pieces."""
    file = bytes([i]) * (160_000 if i % 10 == 3 else i)
    extra = [{"tags": ["é", i]}, None, i / 2][i % 3]
    tokens = np.arange(i % 5, dtype="i4")
    return {"id": np.int64(i), "label": np.int8(i % 2), "extra": extra, "tokens": tokens} | {
        "media": {"image": file, "audio": b"a" * i, "video": b"v"}
    }


PET = {
    "id": Column("int64"),
    "label": Column("int8", classes=["cat", "dog"]),
    "extra": Column("json"),
    "tokens": Column("int32", (None,)),
    "media": {kind: Column(kind) for kind in ("image", "audio", "video")},
}


def edited_pets():
    rows = [pet(i) for i in range(18) if i not in (0, 5, 6, 15)]
    rows[1] |= {"tokens": np.int32([7]), "extra": "new"}
    rows[9] |= {"tokens": np.int32([8, 9]), "label": np.int8(0)}
    return [
        {"label": row["id"], "id": row["label"], "extra": row["extra"], "words": row["tokens"]}
        | {"media": {"photo": row["media"]["image"], "audio": row["media"]["audio"]}}
        for row in rows
    ]


def edited_elements():
    rows = [{**element(i), "added": np.int64(i)} for i in range(12)]
    rows[2], rows[7] = rows[10], rows[3]
    return rows[1:8] + rows[9:]


RUNS = {  # the pets' version, the columns that are read, a view, and how it is iterated
    "shuffled": ("run-1", None, lambda ds: ds, {"shuffle": True, "seed": 3}),
    "blocks": ("run-1", None, lambda ds: ds, {"shuffle": "blocks", "seed": 3}),
    "updated": ("updated", ["id", "label"], lambda ds: ds, {"shuffle": True}),
    "edited": (None, None, lambda ds: ds, {"shuffle": True, "seed": 1, "epochs": 2}),
    "curated": (None, None, lambda ds: ds.unique("words").sort("id"), {}),
    "split": (None, None, lambda ds: ds.train_test_split(0.3, by="label")[0], {"shuffle": True}),
}


def run_over(path, name):
    version, columns, view, options = RUNS[name]
    return view(colsnap.open(path, columns, version=version)).iterate(2, **options)


def rest_of(steps):
    return [[step[name].tolist() for name in ("id", "label")] for step in steps]


PLANS = {  # iterators whose states record more than a shuffle
    "lanes": lambda ds: ds.iterate(3, "lanes", lanes=4, epochs=2),
    "budget": lambda ds: ds.iterate(shuffle=True, budget=8, by="tokens"),
    "weights": lambda ds: ds.iterate(3, weights="id"),
    "packs": lambda ds: ds.pack(6).iterate(1, "lanes"),
    "windows": lambda ds: ds.windows(["tokens"], 2, cross=False).iterate(2, True),
    "mix": lambda ds: colsnap.mix([ds, ds.select([1, 4])], [3, 1]).iterate(3, "lanes"),
}


def planned(name):
    return PLANS[name](colsnap.open(DATA / "format-2/pets", ["id", "tokens"]))


def next_tokens(steps):
    return [[row.tolist() for row in step["tokens"]] for step in islice(steps, 8)]


def write_plans(folder):
    """How the states of `PLANS` were made."""
    runs = {name: planned(name).skip(2) for name in PLANS}
    saved = {n: {"state": run.state_dict(), "next": next_tokens(run)} for n, run in runs.items()}
    (folder / "format-2/states.json").write_text(json.dumps(saved) + "\n")


def write_kinds(path, codec):
    colsnap.write(path, [0])
    options = {"compression": codec}
    colsnap.write(path, map(element, range(4)), mode="overwrite", metadata={"é": 1}, **options)
    colsnap.write(path, map(element, range(4, 12)), mode="append", **options)
    colsnap.add_columns(path, {"added": np.arange(12)}, **options)
    colsnap.clean(path, keep=3, grace=0)


def write(folder):
    """How the folders of formats 2 and 3 were made."""
    two, three = folder / "format-2", folder / "format-3"
    with pytest.MonkeyPatch.context() as patch:
        histories.list_early(patch)
        for codec in CODECS:
            write_kinds(two / str(codec).lower(), codec)
        colsnap.write(two / "dictionary", lines(), compression="zstd")
        for start in range(0, 16, 4):
            rows = map(pet, range(start, start + 4))
            colsnap.write(two / "pets", rows, mode="append", spec=PET, compression="zstd")
        colsnap.tag(two / "pets", "run-1")

        ds = colsnap.open(shutil.copytree(two / "zstd", three / "kinds"))
        colsnap.delete(colsnap.update(ds, [2, 7], ds[[10, 3]]), [0, 8])
        path = shutil.copytree(two / "pets", three / "pets")
        colsnap.update(path, [2, 12], {"tokens": [[7], [0]], "extra": ["new", pet(12)["extra"]]})
        colsnap.tag(path, "updated")
        colsnap.delete(path, [0, 5, 6])
        colsnap.update(path, [9], {"tokens": [[8, 9]], "label": ["cat"]})
        colsnap.delete(path, [-1])
        names = {"id": "label", "label": "id", "tokens": "words", "media/image": "photo"}
        colsnap.rename_columns(path, names)
        colsnap.drop_columns(path, "media/video")
        colsnap.write(path, edited_pets()[-2:], mode="append")
    runs = {name: run_over(path, name).skip(1) for name in RUNS}
    saved = {name: {"state": run.state_dict(), "rest": rest_of(run)} for name, run in runs.items()}
    (three / "states.json").write_text(json.dumps(saved) + "\n")


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("format", ["format-1", "format-2"])
def test_every_kind_opens_whole(format, codec, mmap):
    path = DATA / format / str(codec).lower()
    ds = colsnap.open(path, mmap=mmap)
    ds.verify()
    assert_holds(ds, [{**element(i), "added": np.int64(i)} for i in range(12)])
    assert ds.metadata == {"é": 1} and [v.version for v in colsnap.versions(path)] == [2, 3, 4]
    assert len(colsnap.open(path, version=2)) == 4


@pytest.mark.parametrize("format", ["format-1", "format-2"])
def test_a_dataset_with_a_dictionary_opens(format):
    ds = colsnap.open(DATA / format / "dictionary")
    assert source_of(ds).tables[0].shards.shard(0).parts[""]["dictionary"].size
    assert_holds(ds, lines())


@pytest.mark.parametrize("format", ["format-2", "format-3"])
def test_a_tag_opens_columns_that_say_what_they_mean(format):
    ds = colsnap.open(DATA / format / "pets", version="run-1")
    assert (ds.version, ds.spec) == (4, PET) and source_of(ds).manifest.sections
    ds.verify()
    assert_holds(ds, [pet(i) for i in range(16)])


@pytest.mark.parametrize(("name", "expected"), [("kinds", edited_elements), ("pets", edited_pets)])
def test_format_3_opens_whole_and_takes_further_changes(tmp_path, name, expected):
    path, rows = shutil.copytree(DATA / "format-3" / name, tmp_path / "ds"), expected()
    assert second_reader.newest(path)["format"] == 3
    for mmap in (True, False):
        assert_holds(colsnap.open(path, mmap=mmap), rows)
    colsnap.open(path).verify()
    colsnap.delete(colsnap.write(path, rows[:1], mode="append"), [0])
    ds = colsnap.compact(path)
    held_by = colsnap.clean(path, grace=0).held_by
    assert held_by == (["run-1", "updated"] if name == "pets" else [])
    assert_holds(ds, rows[1:] + rows[:1])


@pytest.mark.parametrize("name", RUNS)
def test_states_that_were_saved_over_formats_2_and_3_go_on(name):
    saved = json.loads((DATA / "format-3/states.json").read_text())[name]
    steps = run_over(DATA / "format-3/pets", name)
    steps.load_state_dict(saved["state"])
    assert saved["rest"] and rest_of(steps) == saved["rest"]


@pytest.mark.parametrize("name", PLANS)
def test_states_of_lanes_budgets_packs_and_mixes_go_on(name):
    saved, steps = json.loads((DATA / "format-2/states.json").read_text())[name], planned(name)
    steps.load_state_dict(saved["state"])
    assert saved["next"] and next_tokens(steps) == saved["next"]


def test_saved_states_still_fit_their_views():
    ds = colsnap.open(DATA / "format-1" / "none")
    views = [ds, ds.select([3, 1]), colsnap.concat([ds, ds]), ds.windows("plain/tokens", 8)]
    states = [
        view.iterate(shuffle=True).state_dict() for view in [*views, colsnap.mix([ds, ds], [1, 2])]
    ]
    assert [state["data"] for state in states] == [
        "fc5dd2dfa6a8bf85361eeb7d00c5e8a5",
        "0561de6d682b3a47ae821eb3444e1360",
        "343a271453a803326e1e2da1b41c02f9",
        "a9210a65ffd1ca567e3fa0496140a270",
        "343a271453a803326e1e2da1b41c02f9",
    ]


@pytest.mark.parametrize("inline", [2, 48])
@pytest.mark.parametrize("codec", CODECS)
def test_format_1_takes_appends_with_no_shard_rewritten(tmp_path, monkeypatch, codec, inline):
    histories.list_early(monkeypatch, inline)
    path = shutil.copytree(DATA / "format-1" / str(codec).lower(), tmp_path / "ds")
    before = {file: file.read_bytes() for file in path.glob("*/*")}
    elements = [{**element(i), "added": np.int64(i)} for i in range(16)]
    colsnap.write(path, elements[12:], mode="append", compression=codec)
    assert all(file.read_bytes() == data for file, data in before.items())
    assert len(list(path.glob("shards/*.shard"))) == 4
    # By this number, a release that reads only format 1 knows to leave the dataset alone.
    assert json.loads((path / "versions/00000005.json").read_bytes())["format"] == 2
    for change in (colsnap.open, colsnap.compact):
        ds = change(path)
        colsnap.clean(path, grace=0)
        ds.verify()
        assert_holds(ds, elements)


def test_a_state_that_was_saved_over_format_1_loads_after_upkeep_and_appends(tmp_path):
    def rest(ds):
        iterator = ds.iterate(shuffle=True, seed=3)
        iterator.load_state_dict(state)
        return [row["id"] for row in iterator]

    state = {"data": "fb3042443407eacc9e646c8dc64d278e", "shuffle": True, "seed": 3, "position": 1}
    path = shutil.copytree(DATA / "format-1" / "small", tmp_path / "ds")
    assert rest(colsnap.open(path)) == rest(colsnap.compact(path)) == [3, 0, 1]
    longer = colsnap.write(path, histories.NEW, mode="append")
    assert rest(colsnap.open(path, version=2)) == [3, 0, 1]
    with pytest.raises(colsnap.Error, match="data"):
        rest(longer)


def test_a_build_goes_on_from_receipts_of_format_1(tmp_path):
    def make(split):
        made.append(split)
        return histories.elements(10 * split, 10 * split + 2)

    path, made = shutil.copytree(DATA / "build-1", tmp_path / "ds"), []
    ds = colsnap.build(path, make, [0, 1, 2], workers=0, key="v1")
    assert made == [2] and ds[:]["id"].tolist() == [0, 1, 10, 11, 20, 21]


def squares(count, word):
    return ({"n": n * n, "word": word} for n in range(count))


def test_a_cache_entry_without_a_run_record_is_served_under_its_key():
    cached = colsnap.cache(DATA / "cache-1", key="v1", mode="read", compression="zstd")(squares)
    assert cached(5, "a")[:]["n"].tolist() == [0, 1, 4, 9, 16]
    assert [(e.state, e.elements) for e in colsnap.list_cache(DATA / "cache-1")] == [
        ("finished", 5)
    ]
