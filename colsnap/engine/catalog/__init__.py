"""What is stored: shard files, manifests and versions."""
