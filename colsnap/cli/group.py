"""The command's top level, and how every subcommand reports and fails."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

import colsnap

_INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _line(text: str) -> str:
    from colsnap.display import printable

    return printable(text)


def say(text: str = "") -> None:
    """Print one line, in which stored text can do nothing to a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(_line(text).encode(encoding, "backslashreplace").decode(encoding))


def say_json(value: Any) -> None:
    """Print one line of JSON, in ASCII."""
    click.echo(json.dumps(value))


@contextmanager
def _plain_failures() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(_line(" ".join(error.format_message().split()))) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED)
    except MemoryError:
        raise click.ClickException("out of memory") from None
    except colsnap.Error as error:
        raise click.ClickException(_line(str(error).strip())) from None
    except OSError as error:  # from printing, since the engine raises its own
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(_CLOSED_PIPE)
        raise click.ClickException(_line(str(error))) from None


class _Commands(click.Group):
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
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples("convert 'train-*.parquet' train", "info train", "head train -n 3"),
)
@click.version_option(package_name="colsnap", prog_name="colsnap")
def main() -> None:
    """A memory-mapped columnar store for machine-learning datasets."""


Option = Callable[[Any], Any]

json_option: Option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
version_option: Option = click.option(
    "--version", type=click.IntRange(1), metavar="N", help="An earlier version to read."
)
columns_option: Option = click.option(
    "--columns",
    "-c",
    multiple=True,
    metavar="A,B/C",
    callback=lambda _, __, given: _names(given),
    help=r"Only these columns. Write a comma within a name as \,",
)


def _names(given: tuple[str, ...]) -> list[str] | None:
    names = [name for text in given for name in re.split(r"(?<!\\),", text)]
    return [name.replace("\\,", ",") for name in names] or None
