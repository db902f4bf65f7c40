"""Datasets as each format version wrote them. Never write these again: add a new folder instead."""

import math
from pathlib import Path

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


def squares(count, word):
    return ({"n": n * n, "word": word} for n in range(count))


def test_a_cache_entry_without_a_run_record_is_served_under_its_key():
    cached = colsnap.cache(DATA / "cache-1", key="v1", mode="read", compression="zstd")(squares)
    assert cached(5, "a")[:]["n"].tolist() == [0, 1, 4, 9, 16]
    assert [(e.state, e.elements) for e in colsnap.list_cache(DATA / "cache-1")] == [
        ("finished", 5)
    ]
