"""Compression is lossless, separate for each row, and skipped where it does not pay."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from samples import assert_holds

import colsnap
from colsnap.codecs.compression import Decompressor
from colsnap.dataset import source_of


def layouts(ds, shard=0):
    return source_of(ds).tables[0].shards.shard(shard).layouts


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    words = [rng.bytes(4).hex() for _ in range(50)]
    return [" ".join(rng.choice(words, 12)) for _ in range(count)]


@pytest.mark.parametrize("codec", ["zstd", "snappy"])
def test_only_what_shrinks_is_compressed(tmp_path, codec):
    rng = np.random.default_rng(0)
    elements = [
        {
            "noise": rng.bytes(500),
            "flat": bytes(500),
            "mixed": rng.bytes(500) if i % 2 else bytes(i),
        }
        for i in range(400)
    ]
    ds = colsnap.write(tmp_path, elements, compression=codec)
    assert [layout.codec for layout in layouts(ds).values()] == [None, codec, codec]
    assert_holds(ds, elements)


def test_compression_is_chosen_by_column_and_level(tmp_path):
    elements = [{"a": {"x": text}, "b": text, "c": text} for text in [" ".join(sentences(300))] * 3]
    sizes = []
    for level in (-7, 19):
        choice = {"a": f"zstd:{level}", "b": "snappy"}
        ds = colsnap.write(tmp_path, elements, mode="overwrite", compression=choice)
        assert [layout.codec for layout in layouts(ds).values()] == ["zstd", "snappy", None]
        assert list(ds) == elements
        sizes.append(source_of(ds).manifest.size)
    assert sizes[1] < sizes[0]


@given(
    arrays.arrays(
        arrays.integer_dtypes(endianness="=") | arrays.unsigned_integer_dtypes(endianness="="),
        (6, 2),
    )
)
def test_narrowing_keeps_every_integer(tmp_path_factory, table):
    ds = colsnap.write(tmp_path_factory.mktemp("narrow"), table, compression="zstd", shard_size=20)
    assert_holds(ds, list(table))


@pytest.mark.parametrize(
    ("low", "high", "stored"),
    [(0, 255, "uint8"), (-1, 127, "int8"), (-1, 128, "int16"), (0, 2**32, None)],
)
def test_integers_take_the_narrowest_type(tmp_path, low, high, stored):
    ds = colsnap.write(tmp_path, [low, high], compression="zstd")
    assert layouts(ds)[""].narrowed == stored and ds[:].dtype == np.int64


@pytest.mark.parametrize("mmap", [True, False])
def test_short_rows_use_a_dictionary_and_batches_may_mix_several(tmp_path, mmap):
    parts = [sentences(4000, seed) for seed in range(2)]
    for part in parts:
        ds = colsnap.write(tmp_path, part, mode="append", compression="zstd")
    assert source_of(ds).manifest.size < 0.7 * ds.nbytes
    assert_holds(colsnap.open(tmp_path, mmap=mmap), parts[0] + parts[1])


@pytest.mark.parametrize("codec", ["zstd", "snappy"])
@given(st.binary(max_size=40), st.integers(0, 2**40))
def test_any_frame_gives_the_stated_size_or_an_error(codec, frame, size):
    decompressor = Decompressor(codec, b"")
    for frame_of_codec in (frame, b"\x28\xb5\x2f\xfd" + frame):
        lengths, sizes = np.full(40, len(frame_of_codec)), np.full(40, size)
        try:
            found = [decompressor.row(frame_of_codec, size)]
            found += decompressor.rows([frame_of_codec] * 40, lengths, sizes)
        except ValueError:
            continue
        assert {len(row) for row in found} == {size}
