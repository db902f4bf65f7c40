"""Small datasets of each format, and every operation on them, for the proofs."""

import shutil
from pathlib import Path

import colsnap
from colsnap.engine.catalog import lists, numbering, tags
from colsnap.engine.storage import locate

RELEASED = Path(__file__).parents[1] / "released"


def list_early(patch, inline=2):
    """Have a few shards and versions do what otherwise takes dozens."""
    patch.setattr(lists, "INLINE", inline)
    patch.setattr(numbering, "HINTED", 2)


def elements(start, stop):
    return [{"id": i, "name": f"n{i}"} for i in range(start, stop)]


def content(path):
    """The elements, with every version that is listed checked whole. None if there are none."""
    try:
        listed = colsnap.versions(path)
    except colsnap.NotFoundError:
        return None
    for entry in listed:
        colsnap.open(path, version=entry.version).verify()
    for name, version in tags.read_all(locate(path)).items():
        assert colsnap.open(path, version=name).version == version
    return list(colsnap.open(path))


def prepare(path, kind):
    """Small shards, an overwritten version, and what a dead writer left. Returns the elements."""
    if kind in ("format 1", "mixed"):
        shutil.copytree(RELEASED / "format-1" / "small", path)
    else:
        colsnap.write(path, elements(50, 52))
        colsnap.write(path, elements(0, 4), mode="overwrite", shard_size=40)
    if kind in ("lists", "mixed", "edited"):  # this leaves a list that only an old version needs
        colsnap.write(path, elements(4, 6), mode="append", shard_size=20)
    if kind == "edited":  # the next delete or update merges its list of rows with these
        colsnap.tag(path, "first", 1)
        colsnap.update(path, [1, 4], {"name": ["one", "four"]})
        colsnap.delete(path, [2])
    (path / "shards" / f"{'d' * 20}-0.shard").write_bytes(b"half a shard")
    (path / "shards" / f"{'d' * 20}-{'e' * 20}.list").write_bytes(b"half a list")
    return list(colsnap.open(path))


def upload(folder, root):
    for path, entry in sorted(locate(folder).contents().items()):
        if entry.kind == "file":
            (root / path).parent.make_folder()
            (root / path).write([(folder / path).read_bytes()])
    return root


NEW = elements(10, 14)
OPERATIONS = {  # what to do, and the elements afterwards from those before
    "create": (lambda path: colsnap.write(path, NEW, shard_size=40), lambda old: NEW),
    "append": (
        lambda path: colsnap.write(path, NEW, mode="append", shard_size=40),
        lambda old: old + NEW,
    ),
    "overwrite": (lambda path: colsnap.write(path, NEW, mode="overwrite"), lambda old: NEW),
    "add_columns": (
        lambda path: colsnap.add_columns(path, lambda row: {"twice": 2 * row["id"]}, shard_size=24),
        lambda old: [{**row, "twice": 2 * row["id"]} for row in old],
    ),
    "delete": (lambda path: colsnap.delete(path, [3, 0]), lambda old: old[1:3] + old[4:]),
    "update": (
        lambda path: colsnap.update(path, [1, 0], {"id": [-1, -2], "name": ["b", "a"]}),
        lambda old: [{"id": -2, "name": "a"}, {"id": -1, "name": "b"}, *old[2:]],
    ),
    "drop_columns": (
        lambda path: colsnap.drop_columns(path, "id"),
        lambda old: [{"name": row["name"]} for row in old],
    ),
    "rename_columns": (
        lambda path: colsnap.rename_columns(path, {"id": "name", "name": "id"}),
        lambda old: [{"name": row["id"], "id": row["name"]} for row in old],
    ),
    "tag": (lambda path: colsnap.tag(path, "run"), lambda old: old),
    "untag": (lambda path: colsnap.untag(path, "first"), lambda old: old),
    "compact": (lambda path: colsnap.compact(path, shard_size=1 << 20), lambda old: old),
    "clean": (lambda path: colsnap.clean(path, grace=0), lambda old: old),
}
CASES = [
    *[("inline", name) for name in ("create", "append", "clean")],
    *[
        ("lists", name)
        for name in ("create", "append", "overwrite", "add_columns", "compact", "clean")
    ],
    *[("format 1", name) for name in ("append", "delete", "rename_columns", "clean")],
    *[("mixed", name) for name in ("append", "add_columns", "update", "compact", "clean")],
    *[("edited", name) for name in OPERATIONS if name not in ("create", "overwrite")],
]


def start(path, kind, name, patch):
    """Set a case up. Returns its operation, and the elements before and after it."""
    if kind != "inline":
        list_early(patch)
    old = None if name == "create" else prepare(path, kind)
    operation, after = OPERATIONS[name]
    return operation, old, after(old)
