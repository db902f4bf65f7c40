"""Shards, manifests and the code that reads and writes them."""
