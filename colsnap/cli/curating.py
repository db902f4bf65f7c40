"""The commands that find bad elements and leave them out."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import click

import colsnap
from colsnap.cli.group import (
    columns_option,
    command,
    json_option,
    report,
    say,
    say_json,
    say_table,
    size_option,
    version_option,
    version_type,
)
from colsnap.show.display import column_name, counted, figure, printable, share, size

if TYPE_CHECKING:
    from colsnap.codecs.aliases import ColumnNames
    from colsnap.engine.read.source import Source
    from colsnap.show.stats import Summary

# Each pass opens every shard anew, and more columns would leave few rows in each chunk.
_COLUMNS_A_PASS = 32

_CONDITIONS = """\b
A condition is spelled as in Python. It is parsed, and never run:
  score >= 0.5 and not (lang == "en" or meta.year in [2020, 2021])
  label is None, isnan(score), 10 <= len(text) < 5000, column("my name") != "x"
  "spam" in text, url.startswith("https:"), text.matches("[0-9]{16}")"""

_where_option = click.option(
    "--where", "-w", multiple=True, metavar="CONDITION", help="Only elements that meet this."
)


def _meeting(ds: colsnap.Dataset, where: tuple[str, ...]) -> colsnap.Dataset:
    """The elements that meet every condition."""
    from colsnap.cli.conditions import parse

    for test in [parse(text, ds.spec) for text in where]:
        ds = ds.filter(test)
    return ds


def _chosen(ds: colsnap.Dataset, where: tuple[str, ...], columns: ColumnNames | None) -> Source:
    """Some columns of those elements. A condition may use the other columns too."""
    from colsnap.dataset import source_of
    from colsnap.views.arrow import narrowed

    narrowed(source_of(ds), columns)  # so that a wrong name does not wait for the conditions
    return narrowed(source_of(_meeting(ds, where)), columns)


@command(
    "stats train",
    "stats train -c label --top 100",
    """stats train --where 'lang == "de"' --json""",
    help=f"Show each column's Nones, range, lengths and commonest values.\n\n{_CONDITIONS}",
)
@click.argument("path")
@columns_option
@_where_option
@version_option
@click.option(
    "--top",
    type=click.IntRange(0),
    default=10,
    metavar="N",
    help="How many of a column's values to list. With --json, all are.",
)
@json_option
def stats(
    path: str,
    columns: ColumnNames | None,
    where: tuple[str, ...],
    version: int | str | None,
    top: int,
    as_json: bool,
) -> None:
    from colsnap.jobs.convert import progress_bar
    from colsnap.show.stats import Summary, summarise

    ds = colsnap.open(path, version=version)
    source, found = _chosen(ds, where, columns), dict[str, Summary]()
    names = list(source.columns)
    for start in range(0, len(names), _COLUMNS_A_PASS):
        some = names[start : start + _COLUMNS_A_PASS]
        title = column_name(some[0]) + " and others" * (len(some) > 1)
        with progress_bar(title, source.count, True) as bar:
            found |= summarise(source, some, advance=bar.update)
    if as_json:
        figures = {name: _figures(summary) for name, summary in found.items()}
        say_json({"version": ds.version, "elements": source.count, "columns": figures})
        return
    elements = _part(source.count, len(ds)) if where else counted(len(ds), "element")
    say(f"{elements}, version {ds.version}")
    for name, summary in found.items():
        say_table(f"{column_name(name)} ({summary.column})", _lines(summary, top))


def _part(count: int, total: int) -> str:
    return f"{count:,} of {counted(total, 'element')}"


def _figures(summary: Summary) -> dict[str, Any]:
    from colsnap.show.overview import to_json

    least, greatest = summary.range or (None, None)
    lengths = summary.quantiles()
    return {
        "type": str(summary.column),
        "nulls": summary.nulls,
        "nan": summary.not_finite["NaN"],
        "infinite": summary.not_finite["infinite"],
        "min": least,
        "max": greatest,
        "mean": summary.mean,
        "lengths": {**lengths, "total": summary.total_length()} if lengths else None,
        "counts": to_json(summary.classes()) or None,
    }


def _lines(summary: Summary, top: int) -> list[list[str]]:
    nulls = f"{summary.nulls:,}" + f" ({share(summary.nulls, summary.rows)})" * bool(summary.nulls)
    lines = [["nulls", nulls]]
    lines += [[what, f"{count:,}"] for what, count in summary.not_finite.items() if count]
    if summary.range:
        mean = "" if summary.mean is None else f", mean {figure(summary.mean)}"
        lines.append(["range", " to ".join(map(figure, summary.range)) + mean])
    if quantiles := summary.quantiles():
        total, in_bytes = summary.total_length(), summary.unit == "byte"
        listed = ", ".join(f"{name} {length:,}" for name, length in quantiles.items())
        whole = size(total) if in_bytes else f"{total:,}"
        lines.append(["bytes" if in_bytes else "length", f"{listed}; {whole} in all"])
    if classes := summary.classes():
        total, width = sum(count for _, count in classes), len(f"{classes[0][1]:,}")
        distinct = sum(count > 0 for _, count in classes)
        lines.append(["values", f"{distinct:,} different"])
        if classes[0][1] > 1 or summary.column.classes:  # or they are ids, and all alike in that
            lines += [
                ["", f"{count:>{width},}  {share(count, total):>6}  {printable(repr(value), 100)}"]
                for value, count in classes[:top]
            ]
            lines += [["", f"and {len(classes) - top:,} more"]] * (0 < top < len(classes))
    return lines


@command(
    "filter train good --where 'score > 0.5 and len(text) >= 100'",
    """filter train cats --where 'label == "cat"' --columns image""",
    help=f"Copy the elements that meet a condition to a new dataset.\n\n{_CONDITIONS}",
    name="filter",
)
@click.argument("path")
@click.argument("target")
@_where_option
@columns_option
@version_option
@click.option("--overwrite", is_flag=True, help="Make a new version of a dataset at TARGET.")
@click.option("--compression", help="How to compress the dataset: zstd, zstd:LEVEL or snappy.")
@size_option("About how large each shard is.")
@json_option
def filter_to(
    path: str,
    target: str,
    where: tuple[str, ...],
    columns: ColumnNames | None,
    version: int | str | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    if not where and version is None and columns is None:
        raise click.UsageError("say which elements to copy, with --where or --version")
    ds = colsnap.open(path, version=version)
    kept = colsnap.Dataset(_chosen(ds, where, columns))
    colsnap.write(target, kept, mode="overwrite" if overwrite else "create", **options)
    facts = {"path": target, "elements": len(kept), "left_out": len(ds) - len(kept)}
    report(as_json, facts, f"{target}: {_part(len(kept), len(ds))}")


@command(
    "delete train 17 2040",
    "delete train --where 'label is None' --dry-run",
    help="Delete elements, by their numbers or by a condition.\n\n"
    "That makes a new version, in which later elements move up. Earlier versions keep everything "
    f"until compact and clean erase it.\n\n{_CONDITIONS}",
    ignore_unknown_options=True,  # such as -1
)
@click.argument("path")
@click.argument("indices", metavar="[INDEX...]", nargs=-1, type=int)
@_where_option
@click.option(
    "--version",
    type=version_type,
    metavar="N|TAG",
    help="The version that the numbers are from. It fails if elements have moved since.",
)
@click.option("--dry-run", is_flag=True, help="Only say how many would go.")
@json_option
def delete(
    path: str,
    indices: tuple[int, ...],
    where: tuple[str, ...],
    version: int | str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    if bool(indices) == bool(where):
        raise click.UsageError("say which elements to delete, either by INDEX or with --where")
    ds = colsnap.open(path, version=version)
    ds.select(list(indices))  # refuses any that is out of range
    doomed = _meeting(ds, where) if where else ds.select(sorted({i % len(ds) for i in indices}))
    facts: dict[str, Any] = {"deleted": len(doomed), "dry_run": dry_run}
    if dry_run or not len(doomed):
        colsnap.delete(ds, [])  # commits nothing, but fails where the real one would
        line = f"{'would delete' if dry_run else 'deleted'} {_part(len(doomed), len(ds))}"
        facts |= {"version": ds.version, "elements": len(ds)}
        report(as_json, facts, f"{path}: {line}")
        return
    left = colsnap.delete(doomed)
    before, gone = (left.version or 0) - 1, counted(len(doomed), "element")
    place = shlex.quote(f"./{path}" if path.startswith("-") else path)
    report(
        as_json,
        facts | {"version": left.version, "elements": len(left)},
        f"{path}: deleted {gone}; version {left.version} has {len(left):,}",
        f"version {before} has them, until compact and clean erase them. To go back to it:",
        f"  colsnap filter {place} {place} --version {before} --overwrite",
    )
