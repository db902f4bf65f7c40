"""Fingerprints of code and values: the same in every process, and different after any edit."""
