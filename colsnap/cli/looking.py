"""The commands that look into data."""

from __future__ import annotations

import json
import shutil
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

import colsnap
from colsnap.cli.group import (
    columns_option,
    examples,
    json_option,
    main,
    say,
    say_json,
    version_option,
)

if TYPE_CHECKING:
    from colsnap.engine.manifest import Manifest
    from colsnap.engine.storage import Location
    from colsnap.overview import Element

_RECENT = 5  # versions; each costs a manifest to read
_MAX_WIDTH = 40  # to which a table's cells are padded
_MAX_CELL = 200


def _table(title: str, rows: list[list[str]]) -> None:
    from colsnap.display import printable

    cells = [[printable(cell, _MAX_CELL) for cell in row] for row in rows]
    widths = [min(_MAX_WIDTH, max(map(len, column))) for column in zip(*cells, strict=True)]
    if rows:
        say(f"{title}:")
    for row in cells:
        say(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())


@main.command(
    short_help="Show the columns, sizes and versions of a dataset.",
    epilog=examples("info train", "info train --json", "info 'train-*.tfrecord' --count"),
)
@click.argument("path")
@version_option
@click.option("--count", is_flag=True, help="Read data in another format to its end, to count it.")
@json_option
def info(path: str, version: int | None, count: bool, as_json: bool) -> None:
    """Show the size, columns, versions and metadata of the dataset at PATH.

    PATH may also be anything that convert reads, which is looked into where it is.
    """
    from colsnap import display, overview

    root, manifest = overview.stored(path, version)
    facts: dict[str, Any]
    if manifest is None:
        found = overview.of_foreign(root, 1, scan=count)
        facts = {"format": found.kind, "elements": found.total, "guessed_from": found.guessed_from}
        columns, metadata, sizes = found.columns, found.metadata, {}
    else:
        facts, columns, metadata = _facts(root, manifest), manifest.columns, manifest.metadata
        sizes = {
            name: {"bytes": size, "raw_bytes": group.raw_sizes[name]}
            for group in manifest.groups
            for name, size in group.sizes.items()
        }
    if as_json:
        described = {name: _described(c) | sizes.get(name, {}) for name, c in columns.items()}
        say_json({**facts, "columns": described, "metadata": metadata})
        return
    say(_headline(facts))
    guessed = facts.get("guessed_from")
    _table(
        f"columns, as of the first {display.counted(guessed, 'element')}" if guessed else "columns",
        [
            [display.column_name(name), *_size(sizes.get(name)), _type(c)]
            for name, c in columns.items()
        ],
    )
    recent, total = facts.get("recent_versions", []), facts.get("versions", 0)
    title = "versions" if total == len(recent) else f"versions, the last {len(recent)} of {total:,}"
    _table(title, list(map(_version_row, recent)))
    _table("metadata", [[key, json.dumps(v, ensure_ascii=False)] for key, v in metadata.items()])


def _facts(root: Location, manifest: Manifest) -> dict[str, Any]:
    from colsnap import overview
    from colsnap.engine import versions

    def describe(number: int) -> dict[str, Any]:
        try:
            found = manifest if number == manifest.version else versions.read(root, number)
        except (colsnap.CorruptError, colsnap.FormatError):
            return {"version": number, "state": "unreadable"}
        if found is None:
            return {"version": number, "state": "cleaned"}
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.time))
        made = {"time": when, "operation": found.operation, "elements": found.count}
        return {"version": number, "state": "readable", **made}

    numbers = versions.numbers(root)
    return {
        "format": overview.KIND,
        "version": manifest.version,
        "elements": manifest.count,
        "shards": len(manifest.shard_names),
        "bytes": manifest.size,
        "versions": len(numbers),
        "recent_versions": list(map(describe, numbers[-_RECENT:])),
    }


def _headline(facts: dict[str, Any]) -> str:
    from colsnap.display import counted, size

    if facts["elements"] is None:
        return f"{facts['format']}: the number of elements is not recorded; --count finds it"
    elements = counted(facts["elements"], "element")
    if "shards" not in facts:
        return f"{facts['format']}: {elements}"
    stored = f"{size(facts['bytes'])} in {counted(facts['shards'], 'shard')}"
    return f"{elements}, {stored}, version {facts['version']}"


def _described(column: colsnap.Column) -> dict[str, Any]:
    details = ("kind", "shape", "optional", "variable_since", "optional_since")
    dtype = None if column.dtype is None else str(column.dtype)
    return {"type": str(column), "dtype": dtype, **{key: getattr(column, key) for key in details}}


def _type(column: colsnap.Column) -> str:
    from colsnap.display import causes

    return f"{column}  ({causes(column)})" if causes(column) else str(column)


def _size(sizes: dict[str, int] | None) -> list[str]:
    from colsnap.display import size

    if sizes is None:
        return []
    shrunk = sizes["bytes"] < 0.95 * sizes["raw_bytes"]
    raw = f" of {size(sizes['raw_bytes'])}" if shrunk else ""
    return [f"{size(sizes['bytes']):>8}{raw}"]


def _version_row(version: dict[str, Any]) -> list[str]:
    from colsnap.display import counted

    if version["state"] != "readable":
        return [str(version["version"]), version["state"], "", ""]
    elements = counted(version["elements"], "element")
    return [str(version["version"]), version["time"], version["operation"], elements]


def _show(elements: Iterable[tuple[int, Element]], as_json: bool) -> None:
    from colsnap import display

    width = shutil.get_terminal_size((120, 0)).columns if sys.stdout.isatty() else 120
    for index, element in elements:
        if as_json:
            say_json(display.to_json(element.value))
            continue
        leaves = [(display.column_name(name), value) for name, value in element.leaves().items()]
        room = min(max(width - max(len(name) for name, _ in leaves) - 36, 24), _MAX_CELL - 50)
        _table(f"element {index}", [[name, display.brief(value, room)] for name, value in leaves])


@main.command(
    short_help="Show the first elements.",
    epilog=examples("head train", "head train.tfrecord -n 2", "head train -c label --json"),
)
@click.argument("path")
@click.option(
    "-n", "count", type=click.IntRange(0), default=5, metavar="N", help="How many; by default 5."
)
@columns_option
@version_option
@json_option
def head(path: str, count: int, columns: Any, version: int | None, as_json: bool) -> None:
    """Show the first elements of the dataset at PATH, or of anything that convert reads.

    Long values are cut short. With --json, each line is one whole element.
    """
    from colsnap import overview

    root, manifest = overview.stored(path, version)
    if manifest is None:
        _show(enumerate(overview.of_foreign(root, count, columns).elements), as_json)
    else:
        ds = colsnap.open(root, columns, manifest.version)
        _show_stored(ds, range(min(count, len(ds))), as_json)


def _show_stored(ds: colsnap.Dataset, indices: Iterable[int], as_json: bool) -> None:
    from colsnap.overview import Element

    spec = ds.spec
    _show(((index, Element(ds[index], spec)) for index in indices), as_json)


@main.command(
    short_help="Show elements by their numbers.",
    epilog=examples("get train 1000000", "get train 0 -1 --json"),
    context_settings={"ignore_unknown_options": True},  # so that -1 is an index
)
@click.argument("path")
@click.argument("indices", metavar="INDEX...", nargs=-1, required=True, type=int)
@columns_option
@version_option
@json_option
def get(
    path: str, indices: tuple[int, ...], columns: Any, version: int | None, as_json: bool
) -> None:
    """Show elements of the dataset at PATH. They count from 0, or from -1 at the end.

    Long values are cut short. With --json, each line is one whole element.
    """
    from colsnap.index.keys import out_of_range

    ds = colsnap.open(path, columns, version)
    for index in indices:
        if not -len(ds) <= index < len(ds):
            raise out_of_range(index, len(ds))
    _show_stored(ds, [index % len(ds) for index in indices], as_json)


@main.command(short_help="Check every byte of a dataset.", epilog=examples("verify train --json"))
@click.argument("path")
@columns_option
@version_option
@json_option
def verify(path: str, columns: Any, version: int | None, as_json: bool) -> None:
    """Check every byte of the dataset at PATH, and list the elements that any damage touches."""
    from colsnap.display import counted

    ds, damage = colsnap.open(path, columns, version), []
    try:
        ds.verify()
    except colsnap.CorruptError as error:
        if not (damage := list(error.damage)):
            raise
    if as_json:
        found = [entry._asdict() for entry in damage]
        say_json({"ok": not damage, "version": ds.version, "elements": len(ds), "damage": found})
    else:
        for line in damage or [f"{path}: {counted(len(ds), 'element')}, no damage"]:
            say(str(line))
    if damage:
        raise colsnap.CorruptError(f"{path} is damaged in {counted(len(damage), 'place')}")


@main.command(
    short_help="Write a web page with the spec and the first elements.",
    epilog=examples("preview train -o page.html", "preview train.parquet -o page.html -n 20"),
)
@click.argument("path")
@click.option(
    "--output", "-o", required=True, metavar="FILE", help="The page to write, or - for stdout."
)
@click.option(
    "-n",
    "count",
    type=click.IntRange(0, 1000),
    default=8,
    metavar="N",
    help="How many elements; by default 8.",
)
@columns_option
@version_option
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is no earlier preview.")
def preview(
    path: str, output: str, count: int, columns: Any, version: int | None, overwrite: bool
) -> None:
    """Write one self-contained page about the dataset at PATH, or anything that convert reads."""
    from colsnap import overview
    from colsnap.engine.storage import locate
    from colsnap.exporting import check_replaceable
    from colsnap.preview import GENERATOR, page

    text = page(overview.of_path(path, count, columns, version), path).encode()
    if output == "-":
        click.echo(text, nl=False)
        return
    if (file := locate(output)).is_folder():
        raise colsnap.UsageError(f"{file} is a folder; name a file for the page")
    check_replaceable(file)
    ours = file.exists() and GENERATOR.encode() in file.read(0, 200)
    with file.staged(overwrite=overwrite or ours) as draft:
        draft.write([text])
    say(f"wrote {output}")
