"""Chunks to Arrow and back."""
