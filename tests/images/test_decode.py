"""Decoding agrees with Pillow, whatever the file, and names a file that it refuses."""

import io
import multiprocessing
import struct
import subprocess
import sys
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import colsnap
from colsnap.images import crops, decode, pixels
from colsnap.images.threads import call_each


def picture(width=97, height=61, seed=0):
    """Smooth colours with some noise, so that a shift by one pixel shows."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(20, 236, (height // 16 + 2, width // 16 + 2, 3), "u1"))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 12, smooth.shape, "u1"))


def saved(image, format="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def by_pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA").convert("RGB")


def gap(ours, theirs):
    assert ours.shape == np.shape(theirs) and ours.dtype == np.uint8
    return np.abs(ours.astype(int) - np.asarray(theirs))


def png(width, height, depth, colour, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def with_alpha(image):
    image.putalpha(picture(seed=1).convert("L"))
    return image


DEEP = (np.asarray(picture()).astype(int) * 256 + 77).astype(">u2")
JPEG = saved(picture())
KINDS = {
    **{f"JPEG, subsampling {n}": saved(picture(), subsampling=n) for n in range(3)},
    "grey JPEG": saved(picture().convert("L")),
    "CMYK JPEG": saved(picture().convert("CMYK")),
    "JPEG stored as RGB": saved(picture(), keep_rgb=True),
    "progressive JPEG": saved(picture(), progressive=True),
    "JPEG with restarts": saved(picture(), restart_marker_rows=1),
    "JPEG with a trailer": JPEG + b"more",
    "JPEG with stray bytes": JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "JPEG of two frames": saved(picture(), "MPO", save_all=True, append_images=[picture(9, 9)]),
    "JPEG of one pixel": saved(picture(1, 1)),
    **{f"JPEG, orientation {n}": saved(picture(), "JPEG", n) for n in range(10)},
    **{f"turned {format}": saved(picture(), format, 6) for format in ("PNG", "WEBP", "TIFF")},
    **{f"PNG {mode}": saved(picture().convert(mode), "PNG") for mode in ("1", "L", "P", "LA")},
    **{f"TIFF {mode}": saved(picture().convert(mode), "TIFF") for mode in ("CMYK", "LAB", "F")},
    "PNG with alpha": saved(with_alpha(picture()), "PNG"),
    "PNG palette with alpha": saved(picture().convert("P"), "PNG", transparency=bytes(range(99))),
    "PNG of 16 bits": png(97, 61, 16, 2, DEEP),
    "WebP with alpha": saved(with_alpha(picture()), "WEBP", lossless=True),
    **{
        format: saved(picture(), format)
        for format in ("PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
    },
}


@pytest.fixture(params=["simd", "pillow"])
def resizer(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(pixels, "simd", None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_agrees_with_pillow(kind, resizer):
    expected = by_pillow(KINDS[kind])
    (whole,) = decode([KINDS[kind]])
    assert gap(whole, expected).max() == 0 and whole.flags.writeable and whole.flags.c_contiguous
    for height, width in ((20, 31), (130, 100)):
        (ours,) = decode([KINDS[kind]], (height, width))
        assert gap(ours, expected.resize((width, height), Image.Resampling.BILINEAR)).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_greys_of_16_bits_are_scaled_as_colours_are(format):
    grey = Image.fromarray(DEEP[..., 0].astype("<u2"))
    assert gap(decode([saved(grey, format)])[0], np.asarray(picture())[..., [0] * 3]).max() == 0


def test_a_png_named_jpeg_comes_out_of_a_converted_folder(tmp_path):
    (folder := tmp_path / "photos" / "cat").mkdir(parents=True)
    (folder / "a.JPEG").write_bytes(KINDS["PNG"])
    (folder / "b.JPEG").write_bytes(JPEG)
    batch = colsnap.convert(tmp_path / "photos", tmp_path / "ds", progress=False)[:]
    first, second = colsnap.images.decode(batch["image"])
    assert gap(first, picture()).max() == gap(second, by_pillow(JPEG)).max() == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("stored", "mean", "most"), [((70, 53), 0.3, 2), ((803, 597), 1.25, 14)])
def test_random_crops_and_flips_are_pillows_of_the_upright_image(
    orientation, stored, mean, most, resizer
):
    """The larger file is decoded at each reduced scale, by the size of the crop."""
    data = saved(picture(*stored), "JPEG", orientation, quality=90)
    upright, size = by_pillow(data), (30, 26) if orientation % 2 else (40, 56)
    ours = decode([data] * 8, size, "random", True, seed=orientation)
    all_draws = np.random.default_rng(orientation).random((8, crops.DRAWS + 1))
    for image, (flip, *draws) in zip(ours, all_draws, strict=True):
        left, top, width, height = crops.random_box(*upright.size, (0.08, 1), draws)
        part = upright.crop((left, top, left + width, top + height))
        expected = np.asarray(part.resize(size[::-1], Image.Resampling.BILINEAR))
        found = gap(image, expected[:, ::-1] if flip < 0.5 else expected)
        assert found.mean() <= mean and found.max() <= most


def test_a_jpeg_is_reduced_only_while_twice_the_pixels_are_left(monkeypatch):
    shapes, real = [], colsnap.images.batches.resized
    monkeypatch.setattr(
        "colsnap.images.batches.resized", lambda p, *rest: shapes.append(len(p)) or real(p, *rest)
    )
    for side in (10, 40, 41, 80, 81, 160, 161):
        decode([saved(Image.new("RGB", (640, 640)))], side)
    assert shapes == [80, 80, 160, 160, 320, 320, 640]


def test_shrinking_is_antialiased_as_torch_does_it(resizer):
    torch = pytest.importorskip("torch")
    noise = np.random.default_rng(0).integers(0, 256, (150, 200, 3), "u1")
    expected = torch.nn.functional.interpolate(
        torch.tensor(noise).permute(2, 0, 1)[None], (37, 41), mode="bilinear", antialias=True
    )
    ours = decode([saved(Image.fromarray(noise), "PNG")], (37, 41))[0]
    assert gap(ours, expected[0].permute(1, 2, 0).numpy()).max() <= 1


def test_a_center_crop_is_the_middle_in_the_shape_of_the_size(resizer):
    image = picture(120, 64)
    files, array = [saved(image, "PNG")], np.asarray(image)
    assert gap(decode(files, 64, "center")[0], array[:, 28:92]).max() == 0
    assert gap(decode(files, (30, 120), "center")[0], array[17:47]).max() == 0
    assert gap(decode(files, 56, "center", area=0.875**2)[0], array[4:60, 32:88]).max() == 0


def test_random_boxes_lie_inside_and_cover_the_stated_areas_and_shapes():
    rng = np.random.default_rng(0)
    draws = rng.random((2000, crops.DRAWS))
    left, top, width, height = np.array(
        [crops.random_box(500, 500, (0.2, 0.6), d) for d in draws]
    ).T
    assert np.allclose(
        np.quantile(width * height / 500**2, [0, 0.5, 1]), [0.2, 0.4, 0.6], atol=0.02
    )
    assert np.allclose(np.quantile(width / height, [0, 0.5, 1]), [3 / 4, 1, 4 / 3], atol=0.02)
    assert left.min() == top.min() == 0 and (left + width).max() == (top + height).max() == 500
    assert crops.random_box(900, 3, (0.08, 1), draws[0]) == (448, 0, 4, 3)


@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_any_shape_comes_to_any_size(crop, resizer):
    rng = np.random.default_rng(0)
    for sides in (2 ** rng.uniform(0, 8, (60, 4))).astype(int).tolist():
        data = saved(Image.new("L", sides[:2], 90), "JPEG", int(rng.integers(1, 9)), quality=100)
        ours = decode([data], sides[2:], crop, seed=rng)
        assert ours.shape == (1, *sides[2:], 3) and (ours == 90).all(), sides


def test_crops_follow_the_seed_and_not_the_threads():
    def crop(**options):
        return decode([JPEG] * 9, 16, "random", True, **options).tobytes()

    assert crop(seed=1, threads=1) == crop(seed=1, threads=4) != crop(seed=2)
    np.random.seed(0)
    first, second = crop(), crop()
    np.random.seed(0)
    assert crop() == first != second


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_side_by_side_in_a_forked_child_too():
    def meet():
        barrier = threading.Barrier(3, timeout=30)
        call_each(lambda _: barrier.wait(), 3, 3)

    meet()
    child = multiprocessing.get_context("fork").Process(target=meet)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_about_half_are_flipped_with_no_size_too():
    upright = np.asarray(by_pillow(JPEG))
    ours = decode([JPEG] * 60, flip=True, seed=0)
    flipped = sum(np.array_equal(one, upright[:, ::-1]) for one in ours)
    assert 18 < flipped < 42 and flipped + sum(np.array_equal(one, upright) for one in ours) == 60


def test_no_files_and_other_kinds_of_bytes():
    assert decode([]) == [] and decode([], (2, 3)).shape == (0, 2, 3, 3)
    same = decode(iter([JPEG, bytearray(JPEG), memoryview(JPEG)]), 8)
    assert (same == same[0]).all()


BAD = {
    "half a JPEG": (JPEG[:-300], colsnap.CorruptError, "truncated"),
    "a JPEG that lost a part": (JPEG[:-300] + JPEG[-2:], colsnap.CorruptError, "premature end"),
    "half a CMYK JPEG": (KINDS["CMYK JPEG"][:-300], colsnap.CorruptError, "truncated"),
    "a CMYK JPEG that lost a part": (
        KINDS["CMYK JPEG"][:-300] + JPEG[-2:],
        colsnap.CorruptError,
        "premature end",
    ),
    "half a header": (JPEG[:100], colsnap.CorruptError, "damaged"),
    "half a PNG": (KINDS["PNG"][:999], colsnap.CorruptError, "truncated"),
    "half a WebP": (KINDS["WEBP"][:300], colsnap.CorruptError, "damaged"),
    "a web page": (b"<html>Not found", colsnap.FormatError, "<html>"),
    "no bytes": (b"", colsnap.FormatError, "0 bytes"),
    "too many pixels": (png(20_000, 20_000, 8, 2, []), colsnap.FormatError, "89,478,485 pixels"),
    "a missing value": (None, colsnap.SpecError, "is None"),
    "a path": ("cat.jpg", colsnap.SpecError, "a str"),
}


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("kind", BAD)
def test_the_first_bad_file_is_named(kind, size):
    data, error, cause = BAD[kind]
    with pytest.raises(error, match=rf"^file 2 of the batch \('c'\) .*{cause}"):
        decode([JPEG, JPEG, data, b"", JPEG], size, names=np.array([*"abcde"]), threads=3)


@pytest.mark.parametrize("warnings", ["ignore", "error"])
def test_the_limit_of_pixels_is_pillows(monkeypatch, warnings):
    import warnings as filters

    filters.simplefilter(warnings)
    for limit in (97 * 61, None):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert len(decode([JPEG])) == 1
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 97 * 61 - 1)
    with pytest.raises(colsnap.FormatError, match="file 0 of the batch has more than 5,916 pixels"):
        decode([JPEG])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"files": JPEG}, "a list"),
        ({"files": {"image": [JPEG]}}, "found a dict"),
        ({"size": 0}, "at least 1"),
        ({"size": (8, 8, 3)}, "size"),
        ({"crop": "center"}, "needs a size"),
        ({"size": 8, "crop": "centre"}, "'center'"),
        ({"size": 8, "area": 0.5}, "needs a crop"),
        ({"size": 8, "crop": "center", "area": (0.1, 1)}, "area must"),
        ({"size": 8, "crop": "random", "area": (1, 0.1)}, "rising"),
        ({"names": ["a", "b"]}, "2 names for 1 files"),
        ({"flip": 0.2}, "True or False"),
        ({"threads": 0}, "threads"),
        ({"flip": True, "seed": 0.5}, "seed"),
    ],
)
def test_a_wrong_call_is_explained(options, cause):
    with pytest.raises(colsnap.UsageError, match=cause):
        decode(**{"files": [JPEG], **options})


def test_without_the_extra_the_error_names_it():
    program = "import sys, colsnap; sys.modules['simplejpeg'] = None; colsnap.images"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'colsnap[images]'" in done.stderr
