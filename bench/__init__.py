"""Benchmarks of colsnap against its peers. Run `python -m bench --help`."""
