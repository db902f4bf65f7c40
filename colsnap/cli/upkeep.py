"""The commands that list, compact and clean a dataset's versions."""

from __future__ import annotations

import re
from typing import Any

import click

import colsnap
from colsnap.cli.group import command, json_option, report, size_option
from colsnap.show.display import counted, size

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,9})([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a time such as 0, 30m, 12h or 7d")
    return int(match[1]) * _SECONDS[match[2]]


@command("versions train")
@click.argument("path")
@json_option
def versions(path: str, as_json: bool) -> None:
    """List the versions of a dataset, oldest first."""
    found = colsnap.versions(path)
    lines = (
        f"{v.version:>6}  {v.time:%Y-%m-%d %H:%M:%S} UTC  {v.operation:<11}  "
        f"{counted(v.elements, 'element')}, {size(v.nbytes)}"
        for v in found
    )
    report(
        as_json, {"versions": [v._asdict() | {"time": v.time.isoformat()} for v in found]}, *lines
    )


@command("compact train", "compact train --shard-size 512MiB --compression zstd")
@click.argument("path")
@size_option("Shards under half of this are merged.")
@click.option("--compression", help="For the merged shards. By default, what they have.")
@json_option
def compact(path: str, as_json: bool, **options: Any) -> None:
    """Merge the small shards of a dataset. That makes a new version, and clean frees the old."""

    def shards(ds: colsnap.Dataset) -> int:
        from colsnap.dataset import source_of

        return len(source_of(ds).origins()[0].manifest.shard_names)

    before = shards(colsnap.open(path))
    after = shards(ds := colsnap.compact(path, **options))
    line = f"{path}: version {ds.version} has {counted(after, 'shard')}, from {before:,}"
    report(as_json, {"version": ds.version, "shards_before": before, "shards": after}, line)


@command("clean train --dry-run", "clean train --keep 3 --grace 12h")
@click.argument("path")
@click.option(
    "--keep", type=click.IntRange(1), default=1, help="How many of the newest versions stay."
)
@click.option(
    "--grace",
    type=_duration,
    default="7d",
    metavar="TIME",
    help="How long a version stays after the next one, and a dead writer's files.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def clean(path: str, keep: int, grace: int, dry_run: bool, as_json: bool) -> None:
    """Remove old versions, and what dead writers left. Readers of those versions will fail."""
    gone = colsnap.clean(path, keep=keep, grace=grace, dry_run=dry_run)
    what = f"{counted(len(gone.versions), 'version')} and {counted(gone.files, 'file')}"
    lines = [f"{path}: {'would remove' if dry_run else 'removed'} {what}, {size(gone.nbytes)}"]
    if grace and not as_json:
        most = colsnap.clean(path, keep=keep, grace=0, dry_run=True).nbytes
        if (waiting := most - (gone.nbytes if dry_run else 0)) > 0:
            lines.append(
                f"{size(waiting)} more is within the grace period; --grace 0 frees that too"
            )
    report(as_json, {**gone._asdict(), "dry_run": dry_run}, *lines)
