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
    MAX_CELL,
    columns_option,
    command,
    json_option,
    report,
    say,
    say_json,
    say_table,
    source_options,
    version_option,
)
from colsnap.show.display import column_name, column_type, counted, size

if TYPE_CHECKING:
    from colsnap.codecs.aliases import Spec
    from colsnap.engine.catalog.manifest import Manifest
    from colsnap.engine.storage import Location

_RECENT = 5  # versions; each costs a manifest to read


@command("info train", "info train --json", "info 'train-*.tfrecord' --count")
@click.argument("path")
@version_option
@click.option("--count", is_flag=True, help="Read data in another format to its end, to count it.")
@source_options
@json_option
def info(path: str, version: int | str | None, count: bool, as_json: bool, **reading: Any) -> None:
    """Show the columns, sizes and versions of a dataset.

    PATH may also be anything that convert reads, which is looked into where it is.
    """
    from colsnap.codecs import nest
    from colsnap.show import overview

    root, manifest = overview.stored(path, version, **reading)
    facts: dict[str, Any]
    if manifest is None:
        found = overview.of_foreign(root, 1, scan=count, **reading)
        facts = {"format": found.kind, "elements": found.total, "guessed_from": found.guessed_from}
        columns, metadata, sizes = nest.flatten(found.spec), found.metadata, {}
    else:
        facts = {"format": overview.KIND, **_facts(root, manifest)}
        columns, metadata = manifest.columns, manifest.metadata
        sizes = {
            name: {"bytes": stored, "raw_bytes": group.raw_sizes[name]}
            for group in manifest.groups
            for name, stored in group.sizes.items()
        }
    if as_json:
        described = {name: _described(c) | sizes.get(name, {}) for name, c in columns.items()}
        say_json({**facts, "columns": described, "metadata": metadata})
        return
    say(_headline(facts))
    guessed = facts.get("guessed_from")
    say_table(
        f"columns, as of the first {counted(guessed, 'element')}" if guessed else "columns",
        [[column_name(n), *_size(sizes.get(n)), column_type(c)] for n, c in columns.items()],
    )
    recent, total = facts.get("recent_versions", []), facts.get("versions", 0)
    title = "versions" if total == len(recent) else f"versions, the last {len(recent)} of {total:,}"
    say_table(title, list(map(_version_row, recent)))
    say_table("metadata", [[key, json.dumps(v, ensure_ascii=False)] for key, v in metadata.items()])


def _facts(root: Location, manifest: Manifest) -> dict[str, Any]:
    from colsnap.engine.catalog import versions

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
        "version": manifest.version,
        "elements": manifest.count,
        "shards": len(manifest.shard_names),
        "bytes": manifest.size,
        "versions": len(numbers),
        "recent_versions": list(map(describe, numbers[-_RECENT:])),
    }


def _headline(facts: dict[str, Any]) -> str:
    if facts["elements"] is None:
        return f"{facts['format']}: the number of elements is not recorded; --count finds it"
    elements = counted(facts["elements"], "element")
    if "shards" not in facts:
        return f"{facts['format']}: {elements}"
    stored = f"{size(facts['bytes'])} in {counted(facts['shards'], 'shard')}"
    return f"{elements}, {stored}, version {facts['version']}"


def _described(column: colsnap.Column) -> dict[str, Any]:
    details = ("kind", "shape", "optional", "classes", "variable_since", "optional_since")
    dtype = None if column.dtype is None else str(column.dtype)
    return {"type": str(column), "dtype": dtype, **{key: getattr(column, key) for key in details}}


def _size(sizes: dict[str, int] | None) -> list[str]:
    if sizes is None:
        return []
    shrunk = sizes["bytes"] < 0.95 * sizes["raw_bytes"]
    raw = f" of {size(sizes['raw_bytes'])}" if shrunk else ""
    return [f"{size(sizes['bytes']):>8}{raw}"]


def _version_row(version: dict[str, Any]) -> list[str]:
    if version["state"] != "readable":
        return [str(version["version"]), version["state"], "", ""]
    elements = counted(version["elements"], "element")
    return [str(version["version"]), version["time"], version["operation"], elements]


def _show(spec: Spec | None, elements: Iterable[tuple[int, Any]], as_json: bool) -> None:
    from colsnap.codecs import nest
    from colsnap.show import overview

    names, columns = list(map(column_name, nest.flatten(spec))), nest.flatten(spec).values()
    width = shutil.get_terminal_size((120, 0)).columns if sys.stdout.isatty() else 120
    room = min(max(width - max(map(len, names), default=0) - 36, 24), MAX_CELL - 50)
    for index, element in elements:
        if as_json:
            say_json(overview.to_json(element))
        else:
            leaves = zip(names, columns, nest.match(spec, element), strict=True)
            say_table(
                f"element {index}", [[n, overview.brief_as(c, v, room)] for n, c, v in leaves]
            )


@command("head train", "head train.tfrecord -n 2", "head train -c label --json")
@click.argument("path")
@click.option("-n", "count", type=click.IntRange(0), default=5, metavar="N", help="How many.")
@columns_option
@version_option
@source_options
@json_option
def head(path: str, as_json: bool, **options: Any) -> None:
    """Show the first elements. PATH is a dataset, or anything that convert reads.

    Long values are cut short. With --json, each line is one whole element.
    """
    from colsnap.show import overview

    found = overview.of_path(path, **options)
    _show(found.spec, enumerate(found.elements), as_json)


@command("get train 1000000", "get train 0 -1 --json", ignore_unknown_options=True)  # such as -1
@click.argument("path")
@click.argument("indices", metavar="INDEX...", nargs=-1, required=True, type=int)
@columns_option
@version_option
@json_option
def get(indices: tuple[int, ...], as_json: bool, **options: Any) -> None:
    """Show elements by their numbers. They count from 0, or from -1 at the end.

    Long values are cut short. With --json, each line is one whole element.
    """
    ds = colsnap.open(**options)
    elements = [ds[index] for index in indices]  # all before any is shown, as one may be no index
    _show(ds.spec, zip((index % len(ds) for index in indices), elements, strict=True), as_json)


@command("verify train --json")
@click.argument("path")
@columns_option
@version_option
@json_option
def verify(path: str, as_json: bool, **options: Any) -> None:
    """Check every byte of a dataset. Any damage is listed with the elements that it touches."""
    from colsnap.engine.storage import unsigned

    ds, damage, path = colsnap.open(path, **options), [], unsigned(path)
    try:
        ds.verify()
    except colsnap.CorruptError as error:
        if not (damage := list(error.damage)):
            raise
    found = [entry._asdict() for entry in damage]
    facts = {"ok": not damage, "version": ds.version, "elements": len(ds), "damage": found}
    lines = list(map(str, damage)) or [f"{path}: {counted(len(ds), 'element')}, no damage"]
    report(as_json, facts, *lines)
    if damage:
        raise colsnap.CorruptError(f"{path} is damaged in {counted(len(damage), 'place')}")


@command("preview train -o page.html", "preview train.parquet -o page.html -n 20")
@click.argument("path")
@click.option("--output", "-o", required=True, metavar="FILE", help="The page, or - for stdout.")
@click.option("-n", "count", type=click.IntRange(0, 1000), default=8, help="How many elements.")
@columns_option
@version_option
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is no earlier preview.")
@source_options
def preview(path: str, output: str, overwrite: bool, **options: Any) -> None:
    """Write a web page with the spec, histograms and the first elements.

    PATH is a dataset, or anything that convert reads. The page loads nothing from elsewhere.
    """
    from colsnap.engine.storage import locate, unsigned
    from colsnap.jobs.overwriting import Output, write_file
    from colsnap.show import overview
    from colsnap.show.preview import PAGE_START, page

    found = overview.of_path(path, **options)
    text, start = page(found, unsigned(path)).encode(), PAGE_START.encode()
    if output == "-":
        click.echo(text, nl=False)
        return
    file = locate(output)
    entry = file.entry()
    if entry and entry.kind == "folder":
        raise colsnap.UsageError(f"{file} is a folder; name a file for the page")
    if entry and entry.kind == "file" and file.read(0, len(start)) == start:
        write_file(Output(file, overwrite=True), [text])
    else:
        write_file(Output(file, overwrite, found.places), [text])
    say(f"wrote {output}")
