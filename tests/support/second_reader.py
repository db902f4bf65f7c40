"""A reader written from docs/format.md alone, for columns of numbers, bytes and text."""

import json
import re
import struct

import cramjam
import numpy as np
import zstandard
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest


def newest(path):
    names = [re.fullmatch(r"(\d{8,})\.json", file.name) for file in (path / "versions").iterdir()]
    data = (path / f"versions/{max(int(name[1]) for name in names if name):08d}.json").read_bytes()
    manifest = json.loads(data)
    assert manifest["format"] <= 3 and manifest["checksum"] == xxh3_64_hexdigest(data[31:])
    return manifest


def entries(run):
    return [dict(zip(run, fields, strict=True)) for fields in zip(*run.values(), strict=True)]


def shards(path, group):
    """Each shard's entry, with the `items` that it has of the counted columns."""
    runs = []
    for section in group.get("lists", []):
        data = (path / f"shards/{section['name']}.list").read_bytes()
        text = data[section["offset"] :][: section["size"]]
        assert xxh3_64_hexdigest(text) == section["checksum"]
        runs.append((json.loads(text), section["shards"], section.get("names", {})))
    for run, used, names in [*runs, (group, len(group["shards"]["name"]), {})]:
        for at, entry in enumerate(entries(run["shards"])[:used]):
            entry["items"] = {
                name: run["items"][names.get(name, name)][at]
                if names.get(name, name) in run["items"]
                else group["row_items"][name] * entry["rows"]
                for name in group["items"]
            }
            yield entry


def opened(path, entry):
    """A shard's bytes, and its footer."""
    data = (path / f"shards/{entry['name']}.shard").read_bytes()
    length, magic = struct.unpack("<Q8s", data[-16:])
    assert magic == b"colsnap1" and len(data) == entry["size"]
    assert xxh3_64_hexdigest(data[-16 - length :]) == entry["checksum"]
    return data, json.loads(data[-16 - length : -16])


def numbers(path, listed):
    return [row for entry in entries(listed) for row in segment(*opened(path, entry), "")]


def rows_of(path, group):
    """Every row of each column of a group or a patch."""
    found = {name: [] for name in group["sizes"]}
    aliases = [run["names"] for run in group.get("aliases", []) for _ in range(run["shards"])]
    for number, entry in enumerate(shards(path, group)):
        data, footer = opened(path, entry)
        names = aliases[number] if number < len(aliases) else {}
        for name in group["sizes"]:
            rows = segment(data, footer, names.get(name, name))
            if name in entry["items"] and all(row is not None for row in rows):
                assert entry["items"][name] == sum(map(len, rows))
            found[name] += rows
    return found


def columns(path):
    """Every element's value in every column, by the column's name."""
    found = {}
    for group in newest(path)["groups"]:
        stored, deleted = rows_of(path, group), set(numbers(path, group.get("deleted", {})))
        for patch in group.get("patches", []):
            replaced = numbers(path, patch["replaced"])
            for name, values in rows_of(path, patch).items():
                for row, value in zip(replaced, values, strict=True):
                    stored[name][row] = value
        for name, rows in stored.items():
            found[name] = [value for row, value in enumerate(rows) if row not in deleted]
    return found


def segment(data, footer, name):
    layout, count = footer["layouts"][name], footer["rows"]
    column, codec, cut = layout["column"], layout.get("codec"), layout.get("cut")
    shape, is_string = column.get("shape", []), column["dtype"] in ("bytes", "str")
    item = np.dtype("u1" if is_string else layout.get("narrowed") or column["dtype"])
    is_fixed = not is_string and None not in shape
    table = np.frombuffer(data, "<u8", footer["checksums"][1], footer["checksums"][0])

    def part(role, stride):
        offset, size, first = footer["parts"][name][role]
        block = stride
        while 2 * block <= 8192:
            block *= 2
        if role == "values" and cut and stride > cut[0]:
            block = cut[1]
        stored = data[offset : offset + size]
        for number, at in enumerate(range(0, size, block)):
            assert xxh3_64_intdigest(stored[at : at + block]) == table[first + number]
        return stored

    def decoded(frame, size):
        if len(frame) == size:
            return frame
        if codec == "snappy":
            return bytes(cramjam.snappy.decompress_raw(frame))
        words = part("dictionary", 1)
        words = zstandard.ZstdCompressionDict(words) if words else None
        return zstandard.ZstdDecompressor(dict_data=words).decompress(frame)

    def unframed(frame, size):
        if not cut or size <= cut[0] or len(frame) == size:
            return decoded(frame, size)
        sizes = [min(cut[1], size - at) for at in range(0, size, cut[1])]
        at = np.frombuffer(frame, "<i8", len(sizes) + 1)
        return b"".join(decoded(frame[at[n] : at[n + 1]], one) for n, one in enumerate(sizes))

    row_size = int(np.prod(shape)) * item.itemsize if is_fixed else 0
    values = part("values", row_size if row_size and not codec else 1)
    if is_fixed:
        ends = np.arange(count + 1) * row_size
    else:
        ends = np.frombuffer(part("offsets", 8), "<i8") * item.itemsize
    places = np.frombuffer(part("frames", 8), "<i8") if codec else ends
    shapes = [[-1] if None in shape else shape] * count
    if None in shape and len(shape) > 1:
        shapes = np.frombuffer(part("shapes", 8 * len(shape)), "<i8").reshape(count, -1)
    valid = part("valid", 1) if column.get("optional") else b"\xff" * count

    def row(i):
        stored = unframed(values[places[i] : places[i + 1]], ends[i + 1] - ends[i])
        if is_string:
            return stored.decode() if column["dtype"] == "str" else stored
        return np.frombuffer(stored, item).astype(column["dtype"]).reshape(shapes[i])[()]

    return [row(i) if valid[i // 8] >> i % 8 & 1 else None for i in range(count)]
