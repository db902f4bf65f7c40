"""Helpers for the tests of JSON Lines, CSV and text."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import colsnap
from colsnap.formats.text import blocks


@contextmanager
def small_blocks(size=64, first=None):
    """Files are cut as huge ones are: into many blocks, of which the first is all that is seen."""
    with mock.patch.multiple(blocks, FIRST_BYTES=first or size, BLOCK_BYTES=size):
        yield


def plain(value):
    """An element with lists for its arrays."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def converted(name, contents, **options):
    """The spec in words and the elements, of a file of this name. A dict gives several files."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, name)
        files = contents if isinstance(contents, dict) else {"": contents}
        for below, data in files.items():
            (source / below).parent.mkdir(parents=True, exist_ok=True)
            (source / below).write_bytes(data.encode() if isinstance(data, str) else data)
        try:
            ds = colsnap.convert(source, Path(folder, "out"), **options)
        except colsnap.Error:
            assert not _is_dataset(Path(folder, "out"))
            raise
        return in_words(ds.spec), [plain(element) for element in ds]


def _is_dataset(path):
    try:
        colsnap.open(path)
    except colsnap.NotFoundError:
        return False
    return True


def in_words(spec):
    return {k: in_words(v) for k, v in spec.items()} if isinstance(spec, dict) else str(spec)


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def exactly(value):
    """Text that tells 1 from 1.0 and from True, and in which NaN equals itself."""
    return json.dumps(value, sort_keys=True)
