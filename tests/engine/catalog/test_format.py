"""The format's page is enough to read what colsnap writes, and what it once wrote."""

import shutil

import histories
import numpy as np
import pytest
import second_reader
from samples import exact, rows

import colsnap

KINDS = ["scalar", "fixed", "smooth", "tokens", "boxes", "late_variable", "bytes", "text"]


def assert_read_alike(path, elements):
    found = second_reader.columns(path)
    assert exact(found) == exact({name: [row[name] for row in elements] for name in elements[0]})


@pytest.mark.parametrize("compression", [None, "zstd", "snappy"])
def test_a_second_reader_follows_lists_through_every_operation(tmp_path, monkeypatch, compression):
    histories.list_early(monkeypatch)
    columns = {kind: rows(kind, 40) for kind in KINDS}
    columns["maybe"] = [None if i % 3 == 1 else np.float32(i) for i in range(40)]
    columns["large"] = [np.arange(25_000) * i for i in range(40)]
    columns["long"] = [bytes([i]) * (200_000 if i % 9 == 0 else i) for i in range(40)]
    elements = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for stop in range(2, 41, 2):
        colsnap.write(tmp_path, elements[stop - 2 : stop], mode="append", compression=compression)
    assert_read_alike(tmp_path, elements)
    colsnap.add_columns(tmp_path, {"more": np.arange(40)}, shard_size=80)
    elements = [{**row, "more": np.int64(i)} for i, row in enumerate(elements)]
    assert_read_alike(tmp_path, elements)
    for row in elements[:3]:
        colsnap.write(tmp_path, [row], mode="append", compression=compression)
    colsnap.compact(tmp_path, shard_size=600_000)
    assert_read_alike(tmp_path, elements + elements[:3])


def test_a_second_reader_reads_format_1_and_what_is_appended_to_it(tmp_path, monkeypatch):
    path = shutil.copytree(histories.RELEASED / "format-1" / "small", tmp_path / "ds")
    histories.list_early(monkeypatch)
    for format in (1, 2):
        assert second_reader.newest(path)["format"] == format
        assert_read_alike(path, list(colsnap.open(path)))
        colsnap.write(path, histories.NEW, mode="append")
