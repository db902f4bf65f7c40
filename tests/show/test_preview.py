"""The HTML view of a dataset."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import samples
from click.testing import CliRunner

import colsnap
from colsnap.cli import main

Image = pytest.importorskip("PIL.Image")


class View(HTMLParser):
    """What a notebook gets for these elements."""

    def __init__(self, path, elements, **options):
        super().__init__()
        self.tags, self.attributes, self.images, self.text = set(), set(), [], ""
        self.html = colsnap.write(path, elements, **options)._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(";base64,")[2])
            self.images.append(Image.open(io.BytesIO(data)))

    def handle_data(self, data):
        self.text += "" if self.lasttag == "style" else data


def encoded(format, side):
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_stored_text_stays_text(tmp_path):
    text = '</td></style><script>alert(1)</script><img src=x onerror="a">&amp;\u202e\x1b'
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
    element = {text: text, "svg": svg, "records": [{text: text}], "list": [text]}
    view = View(tmp_path, [element], metadata={text: text})
    assert (view.attributes, view.tags & {"script", "svg", "img"}) == ({"class"}, set())
    assert r'<script>alert(1)</script><img src=x onerror="a">&amp;\u202e\x1b' in view.text
    assert view.text.isprintable()


def test_arrays_of_pixels_become_thumbnails(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    pixels[0, :2] = [[0], [255]]
    element = {
        "colour": pixels,
        "planes": pixels.transpose(2, 0, 1).astype("f4") - 3,
        "grey": pixels[..., 0],
        "nan": np.full((8, 8), np.nan),
        "boxes": np.zeros((20, 4), "f4"),
    }
    colour, planes, grey, _ = map(np.asarray, View(tmp_path, [element]).images)
    assert colour.tolist() == planes.tolist() == pixels.tolist()
    assert grey.tolist() == pixels[..., 0].tolist()


@pytest.mark.parametrize("pillow", [True, False])
def test_image_files_become_thumbnails(tmp_path, pillow, monkeypatch):
    monkeypatch.setattr("colsnap.show.thumbnails.find_spec", lambda _: pillow)
    files = [encoded(format, 16) for format in ("PNG", "JPEG", "GIF", "WEBP", "BMP")]
    view = View(tmp_path, [*files, encoded("PNG", 400)])
    assert [image.width for image in view.images] == [16] * 5 + [128] * pillow
    assert ("install Pillow" in view.text) != pillow


def test_columns_show_what_they_say_they_are(tmp_path):
    wave = b"RIFF\0\0\0\0WAVE" + bytes(2 << 20)
    spec = {
        "label": colsnap.Column("int8", classes=["<b>cat", "dog"]),
        "tags": colsnap.Column("int8", (None,), classes=["O", "PER"]),
        "images": colsnap.Column("image", (None,)),
        "audio": "audio",
        "video": "video",
        "turns": "json",
    }
    images = [Image.new("CMYK", (9, 9))] * 5
    turns = [{"role": "<i>", "ok": True}]
    element = dict(zip(spec, [0, [1, -1], images, wave, b"unknown", turns], strict=True))
    view = View(tmp_path, [element], spec=spec)
    assert view.tags & {"audio", "video", "b", "i"} == {"audio", "b"}  # the title is bold
    assert (len(view.images), view.html.count("<b>")) == (4, 1)
    assert 'src="data:audio/wav;base64,UklGR' in view.html and len(view.html) < 1.5e6
    for text in ("0 (<b>cat)", "[1 (PER), -1 (no class)]", '[{"role": "<i>", "ok": true}]'):
        assert text in view.text
    assert "and 1 more" in view.text and "WAV audio, 2.1 MB; the first 1.0 MB" in view.text


def test_a_damaged_image_is_only_named(tmp_path):
    view = View(tmp_path, [encoded("PNG", 16)[:60]])
    assert (view.images, "damaged" in view.text) == ([], True)


def test_the_view_stays_small(tmp_path):
    large = {"image": np.ones((2000, 3000), "u1"), "text": "<" * 10**6, "list": np.arange(10**6)}
    view = View(tmp_path, [large | dict.fromkeys(range(700), 0)], metadata={"m": "x" * 10**6})
    assert len(view.html) < 100_000
    assert "and 203 more" in view.text


def test_every_kind_no_elements_and_a_closed_dataset(tmp_path):
    assert "14 elements, 44 columns" in View(tmp_path / "all", samples.every_kind(14)).text
    assert "0 elements" in View(tmp_path / "none", []).text
    with colsnap.open(tmp_path / "none") as ds:
        pass
    assert ds._repr_html_() is None


def test_a_page_never_replaces_a_file_of_a_dataset(tmp_path):
    colsnap.write(tmp_path, [1])
    (manifest,) = tmp_path.glob("versions/0*.json")
    result = CliRunner().invoke(main, ["preview", str(tmp_path), f"-o{manifest}", "--overwrite"])
    assert (result.exit_code, colsnap.open(tmp_path)[0]) == (1, 1)
    assert "part of a dataset" in result.output
