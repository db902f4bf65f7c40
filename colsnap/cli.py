"""The `colsnap` command. Each subcommand imports what it needs, so that the others start fast."""

from __future__ import annotations

import json
import re
from typing import Any

import click

import colsnap

_COLUMN = re.compile(
    r"(?P<optional>optional )?(?:(?P<kind>ragged|sparse) )?(?P<dtype>\w+)"
    r"(?:\[(?P<shape>\.\.\.|(?:\d+|\?)(?:, ?(?:\d+|\?))*)\])?"
    r"(?: of ragged rank (?P<rank>\d+))?(?: with (?P<splits>int32) splits)?"
)


def _text(text: str) -> str:
    """Text that is safe to print: one line, with control characters as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except colsnap.Error as error:
            raise click.ClickException(_text(str(error))) from None
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except click.UsageError as error:
            raise click.UsageError(_text(" ".join(error.format_message().split()))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="colsnap")
def main() -> None:
    """A memory-mapped columnar store for machine-learning datasets."""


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


def _spec_option(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return _parse_spec(json.loads(text) if text.lstrip()[:1] in "{[" else text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(str(error)) from None


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("path")
@click.option(
    "--spec",
    callback=_spec_option,
    help='Column types, nested as JSON: {"image": "uint8[28, 28]", "label": "int64"}. '
    "Just bytes keeps records unparsed.",
)
@click.option(
    "--mode",
    type=click.Choice(["create", "overwrite", "append"]),
    default="create",
    help="What to do with a dataset that is at PATH already. By default it is an error.",
)
@click.option("--compression", help="How to compress the dataset: zstd, zstd:LEVEL or snappy.")
@click.option("--shard-size", type=int, metavar="BYTES", help="About how large each shard is.")
def convert(sources: tuple[str, ...], path: str, **options: Any) -> None:
    """Copy a tf.data snapshot, or TFRecord or BlockFormat files, to a dataset at PATH."""
    given = {name: value for name, value in options.items() if value is not None}
    click.echo(_text(f"{path}: {_elements(len(colsnap.convert(sources, path, **given)))}"))


@main.command()
@click.argument("path")
@click.argument("target")
@click.option("--format", required=True, help="tf-v2, tf-v1, tfrecord or blockformat.")
@click.option("--compression", help="gzip; also snappy for snapshots, and zlib for tfrecord.")
@click.option("--shards", type=int, default=1, help="How many data files to write.")
@click.option("--overwrite", is_flag=True, help="Replace a file or an earlier export at TARGET.")
@click.option("--float32", is_flag=True, help="For tfrecord: round floats to float32.")
def export(path: str, target: str, **options: Any) -> None:
    """Write the dataset at PATH to TARGET in another format."""
    ds = colsnap.open(path)
    colsnap.export(ds, target, **options)
    click.echo(_text(f"{target}: {_elements(len(ds))}"))


@main.command()
@click.argument("path")
def info(path: str) -> None:
    """Show the size, columns and metadata of the dataset at PATH."""
    from colsnap.codecs import nest

    ds = colsnap.open(path)
    click.echo(f"{_elements(len(ds))}, {ds.nbytes:,} bytes, version {ds.version}")
    _table("columns", {name: _describe(column) for name, column in nest.flatten(ds.spec).items()})
    _table("metadata", {key: json.dumps(v, ensure_ascii=False) for key, v in ds.metadata.items()})


def _elements(count: int) -> str:
    return f"{count:,} element{'' if count == 1 else 's'}"


def _describe(column: colsnap.Column) -> str:
    causes = {"variable": column.variable_since, "optional": column.optional_since}
    notes = [f"{what} since element {at}" for what, at in causes.items() if at is not None]
    return f"{column}  ({', '.join(notes)})" if notes else str(column)


def _table(title: str, rows: dict[str, str]) -> None:
    if rows:
        click.echo(f"{title}:")
    names = [_text(name) or "(element)" for name in rows]
    width = min(40, max(map(len, names), default=0))
    for name, value in zip(names, rows.values(), strict=True):
        click.echo(f"  {name:{width}}  {_text(value[:200])}{'...' if len(value) > 200 else ''}")
