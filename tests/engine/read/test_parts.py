"""`read`, `open_file` and `lengths` give what the whole values would."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import ROOT
from samples import every_kind, exact, random_bits

import colsnap
from colsnap import Column
from colsnap.codecs import nest
from colsnap.codecs.compression import Cut
from colsnap.dataset import source_of
from colsnap.engine.read.source import Source

CODECS = [None, "zstd", "snappy"]
COUNT = 9


def element(i):
    rng = np.random.default_rng(i)
    length = (700, 0, 3, 9000)[i % 4]
    return {
        "fixed": rng.integers(0, 3, (90, 11, 3)).astype("f4"),
        "noise": random_bits(rng, "f2", (1001,)),
        "pcm": rng.integers(-3, 3, length),
        "frames": np.arange(length * 5, dtype="c8").reshape(-1, 5) if i % 3 else None,
        "late": np.full((40 if i < 5 else i, 50), i, "M8[s]"),
        "hollow": np.zeros((i, 0), "i2"),
        "file": rng.bytes(length // 2) + bytes(length * (i % 3)),
        "text": "é€ a" * (length // 4),
    }


ELEMENTS = list(map(element, range(COUNT)))


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Each codec and way of opening, with pieces so small that short rows have many."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAW_CUT", "COMPRESSED_CUT"):
            patch.setattr(f"colsnap.codecs.forms.layout.{name}", Cut(1000, 448))
        for codec in CODECS:
            path = tmp_path_factory.mktemp("parts")
            for some in (ELEMENTS[:5], ELEMENTS[5:]):
                colsnap.write(path, some, mode="append", compression=codec)
            found += [colsnap.open(path, **options) for options in ({}, {"mmap": False})]
    return found


def keys_for(length):
    bound = st.none() | st.integers(-length - 2, length + 2)
    step = st.none() | st.sampled_from([1, -1, 2, -3, 60, -500, 2000, 10**30])
    options = [st.builds(slice, bound, bound, step), st.just([])]
    if length:
        row = st.integers(-length, length - 1)
        options += [row, st.lists(row, min_size=1, max_size=9)]
        options.append(st.integers(1, 99).map(lambda n: np.arange(length) % n == 0))
    return st.one_of(options)


def sliced(value, key):
    if isinstance(value, bytes | str) and not isinstance(key, int | slice):
        picked = np.array(list(value), object)[key].tolist()
        return bytes(picked) if isinstance(value, bytes) else "".join(picked)
    return None if value is None else value[key]


@settings(max_examples=600)
@given(st.data(), st.integers(-COUNT, COUNT - 1), st.sampled_from(list(ELEMENTS[0])))
def test_a_part_is_what_numpy_would_slice(datasets, data, index, name):
    value = ELEMENTS[index][name]
    key = data.draw(keys_for(0 if value is None else len(value)))
    for ds in datasets:
        found = ds.read(index, name, key)
        assert exact(found) == exact(sliced(value, key))
        if isinstance(found, np.ndarray):
            assert found.flags.writeable and found.flags.c_contiguous and found.flags.aligned


def length(value):
    if value is None:
        return 0
    if hasattr(value, "shape"):
        return value.shape[0]
    return len(value.encode() if isinstance(value, str) else value)


def assert_parts_agree(ds):
    for name in source_of(ds).columns:
        values = [ds[i][name] for i in range(len(ds))]
        assert exact(ds.lengths(name)) == exact(np.array(list(map(length, values)), np.int64))
        for i, value in enumerate(values):
            assert exact(ds.read(i, name)) == exact(value)
            for key in (slice(2, -1), slice(None, None, -70)):
                assert exact(ds.read(i, name, key)) == exact(sliced(value, key))


def test_views_of_any_depth(datasets):
    raw, _, zstd, unmapped, *_ = datasets
    joined = colsnap.concat([raw, zstd.select([8, 0, 3]), unmapped.select(slice(None, None, -2))])
    views = [raw, unmapped, joined, joined.select([13, 2, 9, 9]), raw.select([])]
    for ds in (raw, zstd, unmapped, joined):
        views += [ds.windows("pcm", 7000, 1500), ds.windows("noise", 2500)]
    views += [views[-2].select([3, 0]).windows("pcm", 5000), pickle.loads(pickle.dumps(joined))]
    for view in views:
        assert_parts_agree(view)
    assert joined.open_file(9, "file").read() == ELEMENTS[8]["file"]


def test_a_source_that_knows_only_whole_elements_has_parts_too(datasets):
    class Plain(Source):
        def __init__(self, source):
            super().__init__(source.spec, source.count, "", source.nbytes)
            self.source = source

        def take(self, indices, copy):
            return self.source.take(indices, copy)

        def origins(self):
            return []

        def _without_others(self, names):
            return Plain(self.source.only(names))

    ds = colsnap.Dataset(Plain(source_of(datasets[0])))
    assert_parts_agree(ds)
    assert ds.open_file(0, "text").read().decode() == ELEMENTS[0]["text"]


def test_columns_that_came_later_or_were_typed_later(tmp_path):
    early = colsnap.write(tmp_path / "a", [{"x": None}, {"x": []}])
    ds = colsnap.write(tmp_path / "a", [{"x": np.ones((4, 2))}], mode="append")
    assert_parts_agree(ds)
    for number in range(40):  # until the reader that an append returns has lists left to read
        appended = colsnap.write(tmp_path / "b", [np.arange(number)], mode="append")
    assert appended.read(39, None, -1) == 38
    assert_parts_agree(colsnap.concat([early, ds]))
    assert early.lengths("x").tolist() == [0, 0]
    colsnap.add_columns(tmp_path / "a", {"y": [np.arange(n) for n in (5, 0, 9)]})
    assert_parts_agree(colsnap.open(tmp_path / "a"))


def test_nested_and_unnamed_columns(tmp_path):
    ds = colsnap.write(tmp_path / "a", [(b"ab", {"x": np.arange(5)}, b"cde")])
    assert ds.read(0, "1/x", 3) == ds.read(0, (1, "x"), 3) == ds.read(0, 1, 3) == 3
    assert colsnap.open(tmp_path / "a", columns=[0, 2]).read(0, 1, slice(1, None)) == b"de"
    assert colsnap.write(tmp_path / "b", [b"abc", b""]).lengths(None).tolist() == [3, 0]


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_every_kind_of_value(tmp_path, codec):
    elements = every_kind(9)
    ds = colsnap.write(tmp_path, elements, compression=codec, shard_size=80_000)
    flat = ("scalar", "wide", "time", "variant", "decimal", "zoned")
    for name in elements[0]:
        values = [one[name] for one in elements]
        assert [exact(ds.read(i, name)) for i in range(9)] == list(map(exact, values))
        if name.rstrip("?") in flat:
            for call in (lambda: ds.lengths(name), lambda: ds.read(8, name, 0)):  # noqa: B023
                with pytest.raises(colsnap.UsageError, match="no first dimension"):
                    call()
        else:
            assert ds.lengths(name).tolist() == list(map(length, values))
            if name.rstrip("?") not in ("ragged", "sparse"):
                assert exact(ds.read(8, name, slice(1, 3))) == exact(sliced(values[8], slice(1, 3)))


@given(keys_for(4))
def test_parts_of_ragged_and_sparse_tensors(tmp_path_factory, key):
    ragged = colsnap.Ragged(colsnap.Ragged(np.arange(6), [0, 1, 1, 4, 6]), [0, 2, 2, 3, 4])
    sparse = colsnap.Sparse([[3, 0], [0, 1], [3, 2], [1, 1]], [1, 2, 3, 4], [4, 3])
    path = tmp_path_factory.getbasetemp() / "complex"
    ds = colsnap.open(path) if path.exists() else colsnap.write(path, [(ragged, sparse)])

    def dense(tensor):
        array = np.zeros(tensor.shape, int)
        array[tuple(tensor.indices.T)] = tensor.values
        return array

    rows = np.fromiter(ragged.tolist(), object)[key]
    assert ds.read(0, 0, key).tolist() == list(rows)
    assert exact(dense(ds.read(0, 1, key))) == exact(dense(sparse)[key])


def test_declared_shapes_and_indices_in_two_dimensions(tmp_path):
    array = np.arange(24.0).reshape(6, 4)
    for number, shape in enumerate([(6, 4), (None, 4), (6, None), None]):
        ds = colsnap.write(tmp_path / str(number), [array], spec=Column("float64", shape))
        assert exact(ds.read(0, None, [[0, 5], [2, 2]])) == exact(array[[[0, 5], [2, 2]]])
        assert ds.lengths(None).tolist() == [6]


def test_a_row_that_stayed_raw_among_compressed_ones_is_aligned(tmp_path):
    noise = random_bits(np.random.default_rng(0), "f8", (9000,))
    colsnap.write(tmp_path, [np.zeros(9001), noise], compression="zstd")
    for options in ({"mmap": False}, {"copy": False}):
        found = colsnap.open(tmp_path, **options).read(1, None)
        assert found.flags.aligned and exact(found) == exact(noise)


def test_parts_of_what_the_release_stored():
    for path in (ROOT / "tests/released/format-1").iterdir():
        ds = colsnap.open(path)
        for i in (0, len(ds) // 2, -1):
            values = nest.match(ds.spec, ds[i])
            found = [ds.read(i, name) for name in source_of(ds).columns]
            assert exact(found) == exact(list(values))


def test_only_copy_false_gives_views(tmp_path):
    ds = colsnap.write(tmp_path, [np.arange(9)])
    ds.read(0, None, slice(2, 5))[:] = 0
    ds.read(0, None)[:] = 0
    view = colsnap.open(tmp_path, copy=False).read(0, None, slice(2, 5))
    assert view.tolist() == [2, 3, 4] and not view.flags.writeable


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda ds: ds.read(COUNT, "pcm"), IndexError, "out of range"),
        (lambda ds: ds.read([0], "pcm"), IndexError, "one element"),
        (lambda ds: ds.read(0, "pcn"), ValueError, "no column 'pcn'"),
        (lambda ds: ds.lengths(None), ValueError, "one column"),
        (lambda ds: ds.read(0, "pcm", 700), IndexError, "length 700"),
        (lambda ds: ds.read(0, "pcm", [0, -701]), IndexError, "length 700"),
        (lambda ds: ds.read(0, "pcm", 1.5), IndexError, "give a slice"),
        (lambda ds: ds.read(0, "pcm", slice(0.5, 2)), IndexError, "integers"),
        (lambda ds: ds.read(0, "pcm", slice(0, 2, 0)), IndexError, "zero"),
        (lambda ds: ds.read(0, "fixed", (0, 1)), IndexError, "first dimension alone"),
        (lambda ds: ds.open_file(0, "pcm"), ValueError, "bytes or str"),
        (lambda ds: ds.open_file(0, "file").seek(-1), ValueError, "before the start"),
    ],
)
def test_a_bad_argument_is_named(datasets, call, error, words):
    with pytest.raises(error, match=words) as raised:
        call(datasets[0])
    assert isinstance(raised.value, colsnap.Error)


def test_none_is_no_file(tmp_path):
    with pytest.raises(colsnap.UsageError, match="is None"):
        colsnap.write(tmp_path, [b"", None]).open_file(1, None)


# Files

SIZES = st.integers(0, 9) | st.integers(0, 200_000)
MOVES = st.one_of(
    st.tuples(st.sampled_from(["read", "readline"]), SIZES | st.just(-1)),
    st.tuples(st.just("seek"), SIZES, st.sampled_from([0, 1, 2])),
    st.tuples(st.just("seek"), SIZES.map(int.__neg__), st.sampled_from([1, 2])),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    content = np.random.default_rng(0).integers(0, 11, 300_001, np.uint8).repeat(2)[1:].tobytes()
    paths = {codec: tmp_path_factory.mktemp("files") for codec in (None, "zstd")}
    for codec, path in paths.items():
        colsnap.write(path, [b"before", content, b"after"], compression=codec)
    return [colsnap.open(p, mmap=m) for p in paths.values() for m in (True, False)]


@given(st.lists(MOVES, max_size=12))
def test_a_file_behaves_as_one_in_memory(files, moves):
    content = files[0][1]
    for ds in files:
        model, file = io.BytesIO(content), ds.open_file(1, None)
        for verb, *args in moves:
            assert getattr(file, verb)(*args) == getattr(model, verb)(*args)
            assert file.tell() == model.tell()


def stored(path, buffer, **options):
    with colsnap.write(path, [b"other", buffer.getvalue()], **options) as ds:
        return ds.open_file(1, None)  # which outlives the dataset


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_soundfile_seeks(tmp_path, kind):
    soundfile = pytest.importorskip("soundfile")
    pcm = np.random.default_rng(0).integers(-99, 99, 400_000, np.int16)
    soundfile.write(buffer := io.BytesIO(), pcm, 16_000, format=kind)
    with soundfile.SoundFile(stored(tmp_path, buffer, compression="zstd")) as sound:
        for start in (300_000, 17):
            sound.seek(start)
            assert exact(sound.read(32_000, "int16")) == exact(pcm[start : start + 32_000])


def test_pyav_seeks(tmp_path):
    av = pytest.importorskip("av")
    rng = np.random.default_rng(0)
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as video:
        stream = video.add_stream("mpeg4", rate=10, width=128, height=128, gop_size=10)
        for _ in range(100):
            image = rng.integers(0, 256, (128, 128, 3), np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        video.mux(stream.encode())

    def frame_at_seven_seconds(file):
        with av.open(file, "r") as video:
            video.seek(7 * av.time_base)
            frame = next(video.decode(video=0))
            return frame.time, frame.to_ndarray().tobytes()

    found = frame_at_seven_seconds(stored(tmp_path, buffer))
    assert found[0] > 5 and found == frame_at_seven_seconds(io.BytesIO(buffer.getvalue()))


def test_zipfile_and_pillow_read(tmp_path):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    Image.fromarray(pixels).save(image := io.BytesIO(), "TIFF")
    assert exact(np.array(Image.open(stored(tmp_path / "a", image)))) == exact(pixels)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("image", image.getvalue())
        archive.writestr("note", "hello")
    assert zipfile.ZipFile(stored(tmp_path / "b", buffer)).read("note") == b"hello"


# Damage


def damage_the_middle(path):
    (shard,) = path.glob("shards/*.shard")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", [np.array, bytes])
def test_damage_matters_only_inside_the_part(tmp_path, kind, codec, mmap):
    value = kind(np.random.default_rng(0).integers(0, 4, 1 << 20, np.uint8).repeat(2))
    colsnap.write(tmp_path, [value], compression=codec)
    damage_the_middle(tmp_path)
    ds = colsnap.open(tmp_path, mmap=mmap)
    for key in (slice(900_000), slice(1_200_000, None), [0, -1]):
        assert exact(ds.read(0, None, key)) == exact(sliced(value, key))
    for _ in range(2):
        with pytest.raises(colsnap.CorruptError, match="damaged in the values"):
            ds.read(0, None, slice(900_000, 1_200_000))
    if kind is bytes:
        file = ds.open_file(0, None)
        assert b"".join(file.read(100_000) for _ in range(9)) == value[:900_000]
        with pytest.raises(colsnap.CorruptError):
            file.read(300_000)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["WAV", "FLAC", "AIFF", "OGG"])
def test_no_decoder_takes_damage_for_the_end_of_a_recording(tmp_path, kind):
    av, soundfile = pytest.importorskip("av"), pytest.importorskip("soundfile")
    pcm = np.random.default_rng(0).integers(-9999, 9999, 400_000, np.int16)
    soundfile.write(buffer := io.BytesIO(), pcm, 16_000, format=kind)
    colsnap.write(tmp_path, [buffer.getvalue()])
    damage_the_middle(tmp_path)
    ds = colsnap.open(tmp_path)
    for dtype in ("int16", "float32"):
        with pytest.raises(ValueError if kind == "OGG" else soundfile.LibsndfileError):
            soundfile.read(ds.open_file(0, None), dtype=dtype)
    with pytest.raises(colsnap.CorruptError), av.open(ds.open_file(0, None)) as recording:
        list(recording.decode(audio=0))
