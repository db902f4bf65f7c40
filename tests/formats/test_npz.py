"""NumPy's .npz files."""

from pathlib import Path

import numpy as np
import pytest
from converting import converted, put, refused

import colsnap
from colsnap.formats import npz

pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("workers", [None, 0])
def test_a_row_of_each_array(save, workers, monkeypatch):
    monkeypatch.setattr(npz, "BATCH_BYTES", 40)
    x = np.arange(60, dtype=">f4").reshape(10, 2, 3)
    arrays = {
        "x": x,
        "f": np.asfortranarray(x),
        "a/b": np.arange(10),
        "s": np.array([*"abcdefghij"]),
    }
    save("0.npz", **arrays), save("1.npz", **{k: v[:3] for k, v in reversed(arrays.items())})
    found = colsnap.convert("*.npz", "ds", workers=workers)[:]
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], np.concatenate([array, array[:3]]))
    assert found["x"].dtype == np.float32


def test_arrays_of_different_lengths_are_listed():
    np.savez("in.npz", x_train=[1, 2], y_train=[3, 4], x_test=[5], rate=8)
    refused("in.npz", colsnap.FormatError, "'y_train' has 2, 'x_test' has 1, 'rate' has no axis")
    assert converted("in.npz", columns=["y_train"]) == [{"y_train": 3}, {"y_train": 4}]


def test_pickles_damage_and_other_arrays_are_refused():
    np.savez("in.npz", x=np.array([{}]))
    refused("in.npz", colsnap.FormatError, "pickled")
    np.savez("in.npz", x=np.full(100_000, 7, "uint8")), np.savez("more.npz", y=[1])
    refused("*.npz", colsnap.SpecError, r"has the arrays \['x'\]")
    data = Path("in.npz").read_bytes()
    for bad in data[:-30], data[:9000] + b"!" + data[9001:]:
        put("in.npz", bad)
        refused("in.npz", colsnap.CorruptError, "damaged")
