"""No checksum block and no frame grows with its row, and every way of reading takes cut rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_holds

import colsnap
from colsnap.codecs import compression
from colsnap.codecs.compression import Cut
from colsnap.codecs.forms import layout
from colsnap.dataset import source_of

CODECS = [None, "zstd", "snappy"]


def segments(ds):
    return source_of(ds).tables[0].shards.open(0).segments


def episode(i):
    rng = np.random.default_rng(i)
    size = (200_001, 7, 0, 330_000)[i % 4]
    return {
        "fixed": rng.integers(0, 4, (101, 500)).astype(np.float32),
        "narrowed": rng.integers(0, 3, 170_001),
        "variable": rng.integers(0, 4, (size // 6, 3)).astype(np.float16),
        "optional": None if i % 3 == 1 else np.full(50_000, i, np.float32),
        "half_noise": rng.bytes(size // 2) + bytes(size // 2),
        "some_noise": rng.bytes(size) if i < 4 else bytes(size),
        "text": "é€ " * (size // 5),
        "ragged": colsnap.Ragged(np.zeros(size), [0, size // 2, size]),
        "records": [{"a": "x" * size}],
    }


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("codec", CODECS)
def test_large_rows_read_back_in_every_way(tmp_path, codec, mmap):
    elements = list(map(episode, range(8)))
    written = colsnap.write(tmp_path, elements, compression=codec, shard_size=20 << 20)
    for segment in segments(written).values():
        assert segment.parts["values"].block <= layout.RAW_CUT.piece
        assert segment.layout.codec == codec
        assert segment.layout.cut == layout.COMPRESSED_CUT or not codec
    ds = colsnap.open(tmp_path, mmap=mmap)
    assert_holds(ds, elements)
    ds.verify()
    assert ds.to_arrow()["half_noise"].to_pylist() == [e["half_noise"] for e in elements]
    items = np.concatenate([element["narrowed"] for element in elements])
    windows = colsnap.open(tmp_path, mmap=mmap).windows("narrowed", 200_000, 90_001)
    expected = [items[at * 90_001 :][:200_000] for at in range(len(windows))]
    np.testing.assert_array_equal(windows[:]["narrowed"], expected)


@pytest.mark.parametrize("codec", CODECS)
def test_usual_rows_stay_whole(tmp_path, codec):
    elements = [{"image": np.zeros((224, 224, 3), np.uint8), "file": bytes(35_000)}] * 3
    found = segments(colsnap.write(tmp_path, elements, compression=codec))
    assert [segment.layout.cut for segment in found.values()] == [None, None]


@pytest.mark.parametrize("codec", CODECS)
def test_shards_that_are_cut_differently_share_a_dataset(tmp_path, codec, monkeypatch):
    elements = list(map(episode, range(4)))
    for cut in (Cut(1 << 30, 1 << 30), Cut(1000, 640), layout.COMPRESSED_CUT):
        monkeypatch.setattr(layout, "RAW_CUT", cut)
        monkeypatch.setattr(layout, "COMPRESSED_CUT", cut)
        ds = colsnap.write(tmp_path, elements, mode="append", compression=codec)
    assert_holds(ds, elements * 3)
    colsnap.compact(tmp_path)
    assert_holds(colsnap.open(tmp_path), elements * 3)


def test_one_element_checks_all_the_blocks_of_its_row(tmp_path):
    colsnap.write(tmp_path, np.ones((3, 200_000), np.uint8))
    (shard,) = tmp_path.glob("shards/*.shard")
    with shard.open("r+b") as file:
        file.seek(350_000)
        file.write(b"\2")
    for key in (1, [1], slice(1, 2)):
        with pytest.raises(colsnap.CorruptError):
            colsnap.open(tmp_path)[key]
    assert colsnap.open(tmp_path)[[0, 2]].all()


@pytest.mark.parametrize("codec", ["zstd", "snappy"])
@given(st.lists(st.integers(-1, 70), max_size=5), st.binary(max_size=40), st.integers(0, 200))
def test_any_cut_frame_gives_the_stated_size_or_an_error(codec, positions, rest, size):
    decompressor = compression.decompressor(codec, b"", Cut(64, 64))
    try:
        row = decompressor.row(np.array(positions, np.int64).tobytes() + rest, size)
    except ValueError:
        return
    assert len(row) == size
