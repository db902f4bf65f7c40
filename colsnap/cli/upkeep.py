"""The commands that list, tag, compact and clean a dataset's versions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

import colsnap
from colsnap.cli.group import command, json_option, report, size_option, version_type
from colsnap.show.display import column_name, counted, size

_MAX_NAMES = 5  # of columns, in one line
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,9})([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a time such as 0, 30m, 12h or 7d")
    return int(match[1]) * _SECONDS[match[2]]


@command("versions train")
@click.argument("path")
@json_option
def versions(path: str, as_json: bool) -> None:
    """List the versions of a dataset, oldest first, with their tags and what each changed."""
    found = colsnap.versions(path)
    width = max((len(v.operation) for v in found), default=0)
    lines = (
        f"{v.version:>6}  {v.time:%Y-%m-%d %H:%M:%S} UTC  {v.operation:<{width}}  "
        + "; ".join([f"{counted(v.elements, 'element')}, {size(v.nbytes)}", *_changes(v.changes)])
        + f"  [{_tags(v.tags)}]" * bool(v.tags)
        for v in found
    )
    report(
        as_json, {"versions": [v._asdict() | {"time": v.time.isoformat()} for v in found]}, *lines
    )


def _changes(changes: Mapping[str, Any]) -> Iterator[str]:
    """Such as "deleted 3" and "added column y"."""
    for key, changed in changes.items():
        verb = key.removesuffix("_columns")
        if verb == key:
            yield f"{verb} {changed:,}"
            continue
        names = [column_name(name) for name in changed]
        if isinstance(changed, dict):
            names = [f"{column_name(old)} to {column_name(new)}" for old, new in changed.items()]
        rest = f" and {len(names) - _MAX_NAMES:,} more" * (len(names) > _MAX_NAMES)
        yield f"{verb} column{'s' * (len(names) > 1)} {', '.join(names[:_MAX_NAMES])}{rest}"


def _tags(names: Sequence[str]) -> str:
    return f"tag{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"


@command("tag train run-1", "tag train baseline --version 3", "tag train run-1 --remove")
@click.argument("path")
@click.argument("name")
@click.option("--version", type=version_type, metavar="N|TAG", help="By default the newest.")
@click.option("--remove", is_flag=True, help="Take the name away, so that clean may go ahead.")
@json_option
def tag(path: str, name: str, version: int | str | None, remove: bool, as_json: bool) -> None:
    """Name a version. Then --version takes the name, and clean spares the version."""
    if remove and version is not None:
        raise click.UsageError("--remove takes no --version")
    if remove:
        colsnap.untag(path, name)
    number = None if remove else colsnap.tag(path, name, version)
    line = f"removed the tag {name!r}" if remove else f"version {number} has the tag {name!r}"
    report(as_json, {"tag": name, "version": number}, f"{path}: {line}")


@command("compact train", "compact train --shard-size 512MiB --compression zstd")
@click.argument("path")
@size_option("Shards under half of this are merged.")
@click.option("--compression", help="For the merged shards. By default, what they have.")
@json_option
def compact(path: str, as_json: bool, **options: Any) -> None:
    """Merge small shards, and leave out deleted and replaced values.

    That makes a new version, and clean frees the old.
    """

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
    """Remove old, untagged versions and what dead writers left. Readers of those will fail."""
    from colsnap.engine.catalog import cleaning, versions
    from colsnap.engine.storage import locate

    gone = cleaning.clean(root := locate(path), keep, grace, dry_run)
    what = f"{counted(len(gone.versions), 'version')} and {counted(gone.files, 'file')}"
    lines = [f"{path}: {'would remove' if dry_run else 'removed'} {what}, {size(gone.nbytes)}"]
    if grace and not as_json:
        most = cleaning.clean(root, keep, grace=0, dry_run=True).nbytes
        if (waiting := most - (gone.nbytes if dry_run else 0)) > 0:
            lines.append(
                f"{size(waiting)} more is within the grace period; --grace 0 frees that too"
            )
    if (newest := versions.latest(root, whole=False)) and newest.row_lists:
        lines.append("deleted or replaced values are still on the disk; compact, and clean again")
    lines += (
        f"the tag {name!r} may still hold deleted or replaced values; "
        "tag --remove lets clean erase them"
        for name in gone.held_by
    )
    report(as_json, {**gone._asdict(), "dry_run": dry_run}, *lines)
