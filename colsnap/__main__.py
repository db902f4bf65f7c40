"""`python -m colsnap` is the `colsnap` command."""

from colsnap.cli import main

main(prog_name="colsnap")
