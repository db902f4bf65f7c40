"""Checked byte ranges, and on them one element, a range and a gather."""
