"""Datasets as each format version wrote them. Never write these again: add a new folder instead."""

import json
import math
import shutil
from pathlib import Path

import histories
import numpy as np
import pytest
from samples import KINDS, Box, assert_holds

import colsnap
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


def write(folder):
    """How the current format's folder was made."""
    for codec in CODECS:
        path, options = folder / str(codec).lower(), {"compression": codec}
        colsnap.write(path, [0])
        colsnap.write(path, map(element, range(4)), mode="overwrite", metadata={"é": 1}, **options)
        colsnap.write(path, map(element, range(4, 12)), mode="append", **options)
        colsnap.add_columns(path, {"added": np.arange(12)}, **options)
        colsnap.clean(path, keep=3, grace=0)
    colsnap.write(folder / "dictionary", lines(), compression="zstd")


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("codec", CODECS)
def test_format_1_opens_whole(codec, mmap):
    path = DATA / "format-1" / str(codec).lower()
    ds = colsnap.open(path, mmap=mmap)
    ds.verify()
    assert_holds(ds, [{**element(i), "added": np.int64(i)} for i in range(12)])
    assert ds.metadata == {"é": 1} and [v.version for v in colsnap.versions(path)] == [2, 3, 4]
    assert len(colsnap.open(path, version=2)) == 4


def test_format_1_with_a_dictionary_opens():
    ds = colsnap.open(DATA / "format-1" / "dictionary")
    assert source_of(ds).tables[0].shards.shard(0).parts[""]["dictionary"].size
    assert_holds(ds, lines())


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
