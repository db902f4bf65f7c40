"""The command's top level, and how every subcommand reports and fails."""

from __future__ import annotations

import gc
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

import colsnap
from colsnap.formats import table
from colsnap.show.display import printable

_INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
_MAX_WIDTH = 40  # to which a table's cells are padded
MAX_CELL = 200


def say(text: str = "") -> None:
    """Print one line, in which stored text can do nothing to a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def say_json(value: Any) -> None:
    """Print one line of JSON, in ASCII."""
    click.echo(json.dumps(value))


def say_table(title: str, rows: list[list[str]]) -> None:
    """Print rows in aligned columns under a title, or nothing if there are none."""
    cells = [[printable(cell, MAX_CELL) for cell in row] for row in rows]
    widths = [min(_MAX_WIDTH, max(map(len, column))) for column in zip(*cells, strict=True)]
    if rows:
        say(f"{title}:")
    for row in cells:
        say(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())


def report(as_json: bool, facts: Any, *lines: str) -> None:
    """Print a command's outcome for a script, or else for a person."""
    if as_json:
        say_json(facts)
    for line in () if as_json else lines:
        say(line)


@contextmanager
def _plain_failures() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(printable(" ".join(error.format_message().split()))) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED)
    except MemoryError:
        raise click.ClickException("out of memory") from None
    except colsnap.Error as error:
        raise click.ClickException(printable(str(error).strip())) from None
    except OSError as error:  # from printing, since the engine raises its own
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(_CLOSED_PIPE)
        raise click.ClickException(printable(str(error))) from None


class _Commands(click.Group):
    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run as the whole process, most of whose time may go to starting and ending."""
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no command multiplies matrices
        gc.set_threshold(100_000)  # imports make no garbage
        try:
            return super().__call__(*args, **options)
        finally:
            gc.freeze()  # or Python would search every object for garbage on its way out

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        with _plain_failures():
            return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _plain_failures():
            return super().invoke(ctx)


def examples(*commands: str) -> str:
    """The end of a help text. click leaves the lines after a backspace unwrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  colsnap {command}" for command in commands)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
    epilog=examples("convert 'train-*.parquet' train", "info train", "head train -n 3"),
)
@click.version_option(package_name="colsnap", prog_name="colsnap")
def main() -> None:
    """A memory-mapped columnar store for machine-learning datasets."""


def command(
    *shown: str, name: str | None = None, help: str | None = None, **settings: Any
) -> Callable[[Any], click.Command]:
    """Adds a subcommand with these examples. Its `help` is by default its docstring."""
    return main.command(name, help=help, epilog=examples(*shown), context_settings=settings)


def version_type(text: str) -> int | str:
    """A version's number, or else the name of a tag."""
    if not text.isdecimal():
        return text
    if not int(text):
        raise ValueError("versions are numbered from 1")
    return int(text)


Option = Callable[[Any], Any]

json_option: Option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
version_option: Option = click.option(
    "--version", type=version_type, metavar="N|TAG", help="An earlier version to read."
)
columns_option: Option = click.option(
    "--columns",
    "-c",
    multiple=True,
    metavar="A,B/C",
    callback=lambda _, __, given: _names(given),
    help=r"Only these columns. Write a comma within a name as \,",
)


_SOURCE_OPTIONS: list[Option] = [
    click.option("--split", metavar="NAME", help="Which split of the source to read, or all."),
    click.option(
        "--format",
        metavar="NAME",
        help=f"One of {', '.join(table.named())}. By default it is told from the contents.",
    ),
    click.option("--encoding", metavar="NAME", help="Of text files. By default UTF-8."),
    click.option(
        "--delimiter",
        metavar="CHAR",
        help=r"Between the fields of CSV. Write a tab as \t.",
    ),
    click.option("--decimal", metavar="CHAR", help="The decimal mark of CSV."),
    click.option("--header-row", type=int, metavar="N", help="The line of CSV with the names."),
    click.option("--date-format", metavar="FORMAT", help="Of dates in CSV, such as %d/%m/%Y."),
    click.option("--quotes/--no-quotes", default=None, help="Whether quotes enclose cells of CSV."),
]


def source_options(function: Any) -> Any:
    """The options that say how to read data in another format."""
    for option in reversed(_SOURCE_OPTIONS):
        function = option(function)
    return function


def size_option(help: str) -> Option:
    """`--shard-size`, in bytes."""
    return click.option("--shard-size", type=_size, default="128MiB", metavar="SIZE", help=help)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,18}) ?(?:([KMG])(I?))?B?", text.upper())):
        raise ValueError(f"{text!r} is not a size such as 64MiB or 500MB")
    return int(int(match[1]) * (1024 if match[3] else 1000) ** " KMG".index(match[2] or " "))


def _names(given: tuple[str, ...]) -> list[str] | None:
    names = [name for text in given for name in re.split(r"(?<!\\),", text)]
    return [name.replace("\\,", ",") for name in names] or None
