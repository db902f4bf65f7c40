"""The `colsnap` command. Each subcommand imports what it needs, so that the others start fast."""

from colsnap.cli import cache, copying, curating, looking, upkeep  # noqa: F401  (they add commands)
from colsnap.cli.group import main

__all__ = ["main"]
