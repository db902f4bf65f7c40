"""The pipeline cache: a function's elements are computed once, and opened afterwards."""
