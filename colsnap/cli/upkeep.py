"""The commands that list, compact and clean a dataset's versions."""

from __future__ import annotations

import re

import click

import colsnap
from colsnap.cli.copying import size_option
from colsnap.cli.group import examples, json_option, main, say, say_json

_DURATION = re.compile(r"([0-9]{1,9})([smhd]?)")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(_: click.Context, __: click.Parameter, text: str) -> int:
    if not (match := _DURATION.fullmatch(text)):
        raise click.BadParameter(f"{text!r} is not a time such as 0, 30m, 12h or 7d")
    return int(match[1]) * _SECONDS[match[2]]


@main.command(short_help="List the versions of a dataset.", epilog=examples("versions train"))
@click.argument("path")
@json_option
def versions(path: str, as_json: bool) -> None:
    """List every version of the dataset at PATH that can be opened, oldest first."""
    from colsnap.display import counted, size

    found = colsnap.versions(path)
    if as_json:
        say_json({"versions": [v._asdict() | {"time": v.time.isoformat()} for v in found]})
        return
    for v in found:
        when = f"{v.time:%Y-%m-%d %H:%M:%S} UTC"
        held = f"{counted(v.elements, 'element')}, {size(v.nbytes)}"
        say(f"{v.version:>6}  {when}  {v.operation:<11}  {held}")


@main.command(
    short_help="Merge the small shards of a dataset.",
    epilog=examples("compact train", "compact train --shard-size 512MiB --compression zstd"),
)
@click.argument("path")
@click.option(
    "--shard-size",
    default="128MiB",
    show_default=True,
    callback=size_option,
    metavar="SIZE",
    help="Shards under half of this are merged.",
)
@click.option("--compression", help="For the merged shards. By default, what they have.")
@json_option
def compact(path: str, shard_size: int, compression: str | None, as_json: bool) -> None:
    """Merge the small shards of the dataset at PATH, as a new version. clean then frees them."""
    from colsnap.display import counted

    def shards(ds: colsnap.Dataset) -> int:
        return len(ds.source.readers()[0].manifest.shard_names)

    before = shards(colsnap.open(path))
    ds = colsnap.compact(path, shard_size=shard_size, compression=compression)
    if as_json:
        say_json({"version": ds.version, "shards_before": before, "shards": shards(ds)})
    else:
        say(f"{path}: version {ds.version} has {counted(shards(ds), 'shard')}, from {before:,}")


@main.command(
    short_help="Remove old versions, and what dead writers left.",
    epilog=examples("clean train --dry-run", "clean train --keep 3 --grace 12h"),
)
@click.argument("path")
@click.option(
    "--keep",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="How many of the newest versions stay.",
)
@click.option(
    "--grace",
    default="7d",
    show_default=True,
    callback=_duration,
    metavar="TIME",
    help="How long a version stays after the next one, and a dead writer's files.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def clean(path: str, keep: int, grace: int, dry_run: bool, as_json: bool) -> None:
    """Free the space of old versions of the dataset at PATH. Readers of those will fail."""
    from colsnap.display import counted, size

    gone = colsnap.clean(path, keep=keep, grace=grace, dry_run=dry_run)
    if as_json:
        say_json({**gone._asdict(), "dry_run": dry_run})
        return
    what = f"{counted(len(gone.versions), 'version')} and {counted(gone.files, 'file')}"
    say(f"{path}: {'would remove' if dry_run else 'removed'} {what}, {size(gone.nbytes)}")
    most = colsnap.clean(path, keep=keep, grace=0, dry_run=True).nbytes if grace else 0
    if (waiting := most - (gone.nbytes if dry_run else 0)) > 0:
        say(f"{size(waiting)} more is within the grace period; --grace 0 frees that too")
