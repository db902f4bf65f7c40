"""Elements into shards and commits, and the upkeep of what was written."""
