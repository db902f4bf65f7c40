"""The commands that copy data in and out."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

import click

import colsnap
from colsnap.cli.group import (
    columns_option,
    command,
    json_option,
    report,
    size_option,
    source_options,
    version_option,
)
from colsnap.formats import table
from colsnap.show.display import counted

if TYPE_CHECKING:
    from colsnap.codecs.aliases import ColumnNames

_COLUMN = re.compile(
    r"(?P<optional>optional )?(?:(?P<kind>ragged|sparse) )?(?P<dtype>\w+)"
    r"(?:\[(?P<shape>\.\.\.|(?:\d+|\?)(?:, ?(?:\d+|\?))*)\])?"
    r"(?: of ragged rank (?P<rank>\d+))?(?: with (?P<splits>int32) splits)?"
)


def _parse_spec(node: Any) -> Any:
    """A spec from JSON whose leaves are column types as `info` prints them."""
    if isinstance(node, dict):
        return {key: _parse_spec(item) for key, item in node.items()}
    if isinstance(node, list):
        return tuple(map(_parse_spec, node))
    if node is None or node == "None":
        return None
    if not isinstance(node, str) or not (match := _COLUMN.fullmatch(node.strip())):
        raise ValueError(f"{node!r} is not a column type such as 'optional float32[?, 3]'")
    sizes = [
        None if size == "?" else int(size) for size in re.findall(r"\d+|\?", match["shape"] or "")
    ]
    kind: Any = match["kind"] or "dense"
    return colsnap.Column(
        match["dtype"],
        None if match["shape"] == "..." else tuple(sizes),
        optional=bool(match["optional"]),
        kind=kind,
        ragged_rank=int(match["rank"] or 0),
        splits_dtype=match["splits"] or "int64",
    )


def _spec(text: str) -> Any:
    try:
        return _parse_spec(json.loads(text) if text.lstrip()[:1] in "{[" else text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _report(path: str, count: int, as_json: bool) -> None:
    report(as_json, {"path": path, "elements": count}, f"{path}: {counted(count, 'element')}")


@command(
    "convert 'train-*.parquet' train --columns image,label",
    "convert saved_snapshot train --compression zstd",
    "convert more.tfrecord train --mode append",
    help=f"""Copy data in another format to a dataset.

    SOURCES are files, folders or patterns. colsnap reads {table.summary()}.
    """,
)
@click.argument("sources", nargs=-1, required=True)
@click.argument("path")
@source_options
@columns_option
@click.option(
    "--spec",
    type=_spec,
    metavar="JSON",
    help='Column types, nested as JSON: {"image": "uint8[28, 28]", "label": "int64"}. '
    "Just bytes keeps records unparsed.",
)
@click.option(
    "--mode",
    type=click.Choice(["create", "overwrite", "append"]),
    help="What to do with a dataset that is at PATH already. By default it is an error.",
)
@click.option("--overwrite", is_flag=True, help="The same as --mode overwrite.")
@click.option("--compression", help="How to compress the dataset: zstd, zstd:LEVEL or snappy.")
@size_option("About how large each shard is.")
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Convert N files at a time. After a failure, the same command goes on from there.",
)
@json_option
def convert(
    sources: tuple[str, ...], path: str, overwrite: bool, as_json: bool, **options: Any
) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    if overwrite and given.setdefault("mode", "overwrite") != "overwrite":
        raise click.UsageError(f"--overwrite contradicts --mode {given['mode']}")
    _report(path, len(colsnap.convert(sources, path, **given)), as_json)


@command(
    "export train train.parquet --compression zstd",
    "export train parts --format arrow --shards 8",
    "export train snapshot --format tf-v2",
)
@click.argument("path")
@click.argument("target")
@click.option(
    "--format",
    help=f"One of {', '.join(table.writers())}. By default, TARGET's suffix.",
)
@columns_option
@version_option
@click.option(
    "--compression",
    help=" ".join(
        f"{format.title}: {', '.join(format.compressions)}."
        for format in table.FORMATS
        if format.compressions
    )
    + " By default none, but snappy for Parquet.",
)
@click.option("--shards", type=int, default=1, help="How many data files to write.")
@click.option("--overwrite", is_flag=True, help="Replace a file or an earlier export at TARGET.")
@click.option("--float32", is_flag=True, help="For tfrecord: round floats to float32.")
@json_option
def export(
    path: str,
    target: str,
    columns: ColumnNames | None,
    version: int | str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Write a dataset in another format."""
    ds = colsnap.open(path, columns, version)
    colsnap.export(ds, target, **options)
    _report(target, len(ds), as_json)
