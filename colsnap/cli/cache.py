"""The commands that list and remove the entries of a pipeline cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

import colsnap
from colsnap.cli.group import examples, json_option, main, say, say_json

if TYPE_CHECKING:
    from colsnap.jobs.cache.entries import Entry


def _say_json(entries: list[Entry]) -> None:
    say_json({"entries": [e._asdict() | {"time": e.time.isoformat()} for e in entries]})


@main.group(epilog=examples("cache list cache/", "cache remove cache/ tokenized"))
def cache() -> None:
    """List and remove the entries of a pipeline cache."""


@cache.command("list", epilog=examples("cache list cache/ --keys"))
@click.argument("root")
@click.option("--keys", is_flag=True, help="Also show what each entry's key covers.")
@json_option
def list_entries(root: str, keys: bool, as_json: bool) -> None:
    """List the entries in the folder ROOT, oldest first."""
    from colsnap.show.display import counted, size

    entries = colsnap.list_cache(root)
    if as_json:
        _say_json(entries)
        return
    for entry in entries:
        held = f"{counted(entry.elements, 'element')}, {size(entry.nbytes)}"
        say(f"{entry.name}  {entry.time:%Y-%m-%d %H:%M:%S} UTC  {entry.state:<9}  {held}")
        for name, value in entry.description.items() if keys else ():
            say(f"  {name}: {value}")
    if not entries:
        say(f"{root} has no cache entries")


@cache.command(epilog=examples("cache remove cache/ tokenized", "cache remove cache/ --all"))
@click.argument("root")
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@json_option
def remove(root: str, names: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Remove entries from the folder ROOT. NAMES are those of entries, or of functions."""
    from colsnap.show.display import size

    if bool(names) == everything:
        raise click.UsageError("give either the names of entries or functions, or --all")
    removed = colsnap.remove_cache(root, names or colsnap.list_cache(root))
    if as_json:
        _say_json(removed)
        return
    for entry in removed:
        say(f"removed {entry.name}, {size(entry.nbytes)}")
