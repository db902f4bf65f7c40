"""Whole jobs, from raw files to a resumed run: the programs in `examples/` beside other stacks."""
