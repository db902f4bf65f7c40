"""Sources over other sources, and the iterator that goes through any of them."""
