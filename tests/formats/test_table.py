"""A format is one module and one row of the table."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import colsnap
from colsnap.formats import table
from colsnap.formats.base.foreign import Foreign
from colsnap.formats.base.target import Target, part_names


@pytest.mark.parametrize("format", table.FORMATS, ids=lambda format: format.title)
def test_a_module_has_what_its_row_promises(format):
    promised = {
        "recognises": format.reads == "files" and not format.magic,
        "read": format.reads == "files",
        "open_folder": format.reads == "folder",
        "open_tree": format.reads == "tree",
        "target": bool(format.writes),
    }
    assert {name: hasattr(format.module, name) for name in promised} == promised


def read(request):
    def batches():
        for file in request.files:
            if words := file.read().decode().split()[2:]:
                yield {"word": words, "length": list(map(len, words))}

    return Foreign("words", batches)


def target(source, settings):
    def contents(rows, advance):
        yield b"x words"  # which starts as a zlib stream does
        yield from (f" {source[row]['word']}".encode() for row in rows)

    return Target(contents, part_names(settings.shards, ".words"))


def test_a_new_format_needs_nothing_else(in_a_folder, monkeypatch):
    row = table.Format("words", "words", "files", (b"x words",), ("words",), (".words",))
    module = SimpleNamespace(read=read, target=target)
    monkeypatch.setitem(sys.modules, "colsnap.formats.words", module)
    monkeypatch.setattr(table, "FORMATS", (*table.FORMATS, row))
    ds = colsnap.write("ds", [{"word": "a"}, {"word": "bc"}])
    colsnap.export(ds, "out.words")
    assert Path("out.words").read_text() == "x words a bc"
    colsnap.export(ds, "out.words", shards=2, overwrite=True)
    assert list(colsnap.convert("out.words", "back", columns="length")) == [
        {"length": 1},
        {"length": 2},
    ]
