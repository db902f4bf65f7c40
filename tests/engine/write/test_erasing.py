"""A compaction and a clean leave no trace of deleted, replaced and dropped values."""

import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from xxhash import xxh3_64_hexdigest

import colsnap
from colsnap.codecs.column import Column
from colsnap.engine.catalog.group import ShardEntry
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.segment import Segment
from colsnap.engine.storage import locate

SECRET = "my-card-is-4929-7731-0042-9918"
PIECES = [SECRET[at : at + 10].encode() for at in range(0, len(SECRET) - 9, 5)]


def decoded(file):
    """A file's bytes, and for a shard each of its dictionaries and columns, used or not."""
    yield "bytes", (data := file.read())
    if file.name.endswith(".shard"):
        tail = data[-16 - struct.unpack("<Q", data[-16:-8])[0] :]
        footer = json.loads(tail[:-16])
        columns = {n: Column.from_json(one["column"]) for n, one in footer["layouts"].items()}
        entry = ShardEntry("", footer["rows"], len(data), 0, xxh3_64_hexdigest(tail))
        shard = Shard(file, entry, columns, {}, mapped=False)
        for name in columns:
            yield "rows", repr(Segment(shard, name, {}).batch(0, shard.rows, True)).encode()
            if part := shard.parts[name].get("dictionary"):
                yield "dictionary", data[part.offset : part.offset + part.size]


def traces(path):
    """Each file with a piece of the secret, and where in it."""
    root = locate(path)
    return {
        (name, where)
        for name, entry in root.contents().items()
        if entry.kind == "file"
        for where, data in decoded(root / name)
        if any(piece in data for piece in PIECES)
    }


def erase(path):
    assert traces(path)
    expected = colsnap.open(path).to_arrow()
    colsnap.compact(path, shard_size=500)  # under which no shard is small
    cleaned = colsnap.clean(path, grace=0)
    assert colsnap.open(path).to_arrow().equals(expected)
    return cleaned


def rows(secret):
    texts = [SECRET * 3 if i == secret else f"plain text {i} " * 6 for i in range(30)]
    return [{"id": i, "text": text, "chat": [{"says": text}]} for i, text in enumerate(texts)]


PLAIN = {"text": ["plain"], "chat": [[{"says": "plain"}]]}
LOSSES = {
    "delete": lambda p: colsnap.delete(p, [13]),
    "update": lambda p: colsnap.update(p, [13], PLAIN),
    "update twice": lambda p: [
        colsnap.update(p, [13, 2], {"text": [SECRET] * 2}),
        colsnap.update(p, [13], PLAIN),
        colsnap.delete(p, [2]),
    ],
    "drop": lambda p: colsnap.drop_columns(p, ["text", "chat"]),
    "replace": lambda p: colsnap.add_columns(
        p, {k: v * 30 for k, v in PLAIN.items()}, replace=True
    ),
    "overwrite": lambda p: colsnap.write(p, rows(None), mode="overwrite"),
}


@pytest.mark.parametrize("compression", [None, "zstd", "snappy"])
@pytest.mark.parametrize("loss", LOSSES)
def test_no_file_has_a_value_that_is_gone(tmp_path, loss, compression):
    colsnap.write(tmp_path, rows(13), shard_size=2000, compression=compression)
    LOSSES[loss](tmp_path)
    assert erase(tmp_path).held_by == [] and not traces(tmp_path)


def test_nor_has_a_bucket(bucket):
    colsnap.write(bucket.url, rows(13), shard_size=2000, compression="zstd")
    LOSSES["update twice"](bucket.url)
    erase(bucket.url)
    assert not traces(bucket.url)


@pytest.mark.parametrize("type", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_nor_have_arrow_buffers_that_rows_share(tmp_path, type):
    texts = pa.array([SECRET, "plain, and too long to lie in a view", None]).cast(type)
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch(pa.table({"x": pa.ListArray.from_arrays([0, 1, 3], texts)}))
    colsnap.delete(tmp_path, [0])
    erase(tmp_path)
    assert not traces(tmp_path)


@pytest.mark.parametrize("loss", ["delete", "update"])
def test_nor_has_a_dictionary_that_other_shards_share(tmp_path, loss):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"word{n}" for n in rng.integers(0, 50, 40)) for _ in range(9000)]
    texts[:300] = [f"{SECRET} {text}" for text in texts[:300]]
    colsnap.write(tmp_path, texts, shard_size=1 << 20, compression="zstd")
    assert len({name for name, where in traces(tmp_path) if where == "dictionary"}) > 2
    if loss == "delete":
        colsnap.delete(tmp_path, range(300))
    else:
        colsnap.update(tmp_path, range(300), [""] * 300)
    colsnap.compact(tmp_path, shard_size=1 << 19)
    colsnap.clean(tmp_path, grace=0)
    assert not traces(tmp_path)


def test_nor_has_a_shard_that_another_group_shares(tmp_path):
    colsnap.write(tmp_path, rows(None))
    colsnap.add_columns(tmp_path, {"note": [""] * 30})
    colsnap.write(
        tmp_path, [row | {"note": SECRET * (row["id"] == 3)} for row in rows(None)], mode="append"
    )
    colsnap.update(tmp_path, [33], {"note": [""]})
    erase(tmp_path)
    assert not traces(tmp_path)


def test_shards_without_edits_are_not_written_again(tmp_path):
    colsnap.write(tmp_path, rows(13), shard_size=2000)
    before = set(tmp_path.glob("shards/*"))
    colsnap.delete(tmp_path, [13])
    erase(tmp_path)
    assert len(before - set(tmp_path.glob("shards/*"))) == 1
    assert colsnap.compact(tmp_path, shard_size=500).version == 3


@pytest.mark.parametrize("loss", LOSSES)
def test_a_clean_names_the_tags_that_still_hold_such_values(tmp_path, caplog, loss):
    colsnap.write(tmp_path, rows(13), shard_size=2000)
    colsnap.tag(tmp_path, "before")
    LOSSES[loss](tmp_path)
    colsnap.tag(tmp_path, "after")
    colsnap.compact(tmp_path)
    colsnap.tag(tmp_path, "compacted")
    colsnap.write(tmp_path, colsnap.open(tmp_path), mode="append")
    colsnap.compact(tmp_path)
    holders = ["before"] if loss == "overwrite" else ["after", "before"]
    assert colsnap.clean(tmp_path, grace=0).held_by == holders and str(holders) in caplog.text
    for name in holders:
        assert traces(tmp_path)
        colsnap.untag(tmp_path, name)
        cleaned = colsnap.clean(tmp_path, grace=0)
    assert not cleaned.held_by and not traces(tmp_path)
