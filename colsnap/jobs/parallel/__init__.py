"""What `build`, `map` and the other parallel writes run on. It does not know `Dataset`."""
