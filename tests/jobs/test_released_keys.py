"""What version 0.2.0 stored under `key=` is still found. The names are those that it gave."""

import os
from pathlib import Path

import numpy as np
import pytest

import colsnap
from colsnap.jobs.fingerprint import origins


@pytest.fixture(autouse=True)
def data(in_a_folder):
    Path("data").mkdir()
    Path("data/a.txt").write_text("a")
    os.utime("data/a.txt", (1, 1))


def one(value):
    yield 1


@pytest.mark.parametrize("inputs", [None, []])
@pytest.mark.parametrize(
    ("argument", "key"),
    [
        ({"a": [1, 2.5, None], "b": {"x"}}, "dd98d0ed6c8146c577364cc23a3d8383"),
        (np.arange(3), "36bd58c04d4e17d983dd93106e14d7e0"),
        (["."], "e899e696cf51bafa9d844fa70e5b9f0a"),
        ({"dir": "./"}, "24330515af24c2e532dd04115b9332e3"),
        ("data/a.txt", "c86f5e8ef0136e77e51b0b8b053e3561"),
        ([Path("data")], "5b420f4847d5f50616483795e9c2df42"),
        ("data/*.txt", "7bb8fc7b2f181f6feed5c4eeedbc2587"),
    ],
)
def test_an_entry_keeps_its_name(argument, key, inputs):
    colsnap.cache("cache", key="v1", inputs=inputs)(one)(argument)
    assert [entry.name for entry in colsnap.list_cache("cache")] == [f"one-{key}"]


def test_an_upgrade_of_colsnap_keeps_an_entry_with_a_dataset_as_its_argument(monkeypatch):
    ds = colsnap.write("stored", [1])
    for version in "0.2.0", "0.3.0":
        installed = origins.Library("colsnap", version)
        monkeypatch.setattr(origins, "library_of", lambda _, installed=installed: installed)
        colsnap.cache("cache", key="v1")(one)(ds)
    (entry,) = colsnap.list_cache("cache")
    assert entry.description["library colsnap"] == "0.2.0"


def test_a_receipt_keeps_its_name():
    with pytest.raises(colsnap.SplitError):
        colsnap.build("built", lambda s: [1 // len(s)], ["data/a.txt", ""], key="v1", workers=0)
    assert os.listdir("built/builds") == ["af4dee02cde4e77ee1942ad8f69e8d8c.receipt"]
